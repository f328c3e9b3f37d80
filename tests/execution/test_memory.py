"""Nothing grows without bound, and finalizers cannot deadlock."""

import re
from pathlib import Path

import numpy as np
import psutil
import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import W0, W1
from tests.support.waiting import Background, eventually

MB = 1 << 20


@pytest.fixture(scope="module")
def own_cluster():
    with eg.LocalCluster({"worker": 1}) as started:
        yield started


def resident(cluster):
    return psutil.Process(cluster.pid(W0)).memory_info().rss


def peak(cluster):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{cluster.pid(W0)}/status").read_text())[1]) * 1024


def test_dropped_tensors_mirrors_and_variables_are_freed(ctx):
    x = xp.ones(10, device=W0)
    held = [x + 1, x.to_device(W1), eg.Variable(x)]
    assert [ctx.stats()[task].tensors for task in (W0, W1)] == [3, 1]
    del x, held
    assert [(ctx.stats()[task].tensors, ctx.stats()[task].bytes) for task in (W0, W1)] == [(0, 0), (0, 0)]


def test_an_idle_client_still_delivers_its_releases(own_cluster):
    with eg.connect(own_cluster) as ctx:
        large = xp.ones(200 * MB, dtype=xp.int8, device=W0)
        ctx.sync()
        full = resident(own_cluster)
        del large
        eventually(lambda: resident(own_cluster) < full - 150 * MB)


def test_the_memory_of_a_received_tensor_is_reused_only_after_its_last_view_and_then_freed(own_cluster):
    def receive(value):
        return xp.asarray(np.full(40 * MB, value, np.int8), device=W0)

    with eg.connect(own_cluster) as ctx:
        view = xp.reshape(receive(1), (2, -1))[1]
        for value in (2, 3, 4):
            total = receive(value) + 10
            assert int(xp.min(total)) == int(xp.max(total)) == value + 10
            del total
            ctx.sync()
        assert int(xp.min(view)) == int(xp.max(view)) == 1
        last = receive(5)
        ctx.sync()
        full = resident(own_cluster)
        del view, last
        eventually(lambda: resident(own_cluster) < full - 60 * MB)


def test_an_op_does_not_overwrite_a_received_tensor_that_has_a_view(own_cluster):
    with eg.connect(own_cluster) as ctx:
        x = xp.asarray(np.ones(40 * MB, np.int8), device=W0)
        view = xp.reshape(x, (2, -1))
        assert ctx.stats()[W0].bytes == 40 * MB
        x = x + 1
        assert (int(xp.max(view)), int(xp.min(x))) == (1, 2)


def test_a_killed_clients_context_is_freed(own_cluster, processes):
    client = processes.script(
        f"""
        ctx = eg.connect({own_cluster.spec.as_dict()}, keep_alive=0.5)
        large = eg.xp.ones(200 << 20, dtype=eg.xp.int8, device="{W0}")
        ctx.sync()
        print("holding")
        time.sleep(600)
        """,
        EAGERLY_TOKEN=own_cluster.token,
    )
    client.expect("holding")
    full = resident(own_cluster)
    client.kill()
    eventually(lambda: resident(own_cluster) < full - 150 * MB)


@pytest.mark.parametrize("is_parked", [False, True])
def test_a_chain_of_ops_over_large_arrays_keeps_only_a_few_in_memory(is_parked):
    with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster) as ctx:
        before, source = resident(cluster), W1 if is_parked else W0
        cluster.pause(source)
        x = xp.ones(40 * MB, dtype=xp.int8, device=source).to_device(W0)
        for _ in range(30):
            x = x + 1
        assert int(xp.asarray(1, device=W1 if source == W0 else W0)) == 1
        cluster.resume(source)
        ctx.sync()
        assert peak(cluster) - before < 4 * 40 * MB


def test_a_chain_of_200_ops_on_100_mb_peaks_under_400_mb():
    with eg.LocalCluster({"worker": 1}) as cluster, eg.connect(cluster):
        before = resident(cluster)
        x = start = xp.ones(25_000_000, dtype=xp.float32, device=W0)
        for _ in range(100):
            x = xp.abs(x) + start
        assert float(x[0]) == 101
        assert peak(cluster) - before < 400e6


def test_a_fast_client_blocks_until_a_slow_worker_catches_up(own_cluster):
    issued = [0]

    def issue(x):
        while issued[0] < 100_000:
            x = x + 1
            issued[0] += 1
        return int(x)

    with eg.connect(own_cluster):
        zero = xp.asarray(0, device=W0)
        own_cluster.pause(W0)
        client = Background(issue, zero)
        eventually(lambda: issued[0] > 15_000)
        with pytest.raises(TimeoutError):
            client.result(timeout=1)
        assert issued[0] < 25_000
        own_cluster.resume(W0)
        assert client.result() == 100_000


def test_a_million_ops_do_not_grow_memory(processes):
    output = processes.output_of(
        f"""
        import psutil
        with eg.LocalCluster({{"worker": 1}}) as cluster, eg.connect(cluster):
            x = one = eg.xp.ones((4, 4), device="{W0}")
            for _ in range(5):
                for step in range(100_000):
                    x = (x + one) - step * 1e-300  # Every scalar is new, and none may be kept.
                print(x.numpy()[0, 0], *[psutil.Process(pid).memory_info().rss for pid in (None, cluster.pid("{W0}"))])
        """
    )
    (_, *early), *_, (total, *late) = [list(map(float, line.split())) for line in output.splitlines()]
    assert total == 500_001
    assert all(after - before < 12 * MB for before, after in zip(early, late, strict=True)), output


def test_finalizers_are_safe_in_any_thread_at_any_moment_and_at_exit(cluster, processes):
    output = processes.output_of(
        f"""
        import gc, threading
        ctx = eg.connect({cluster.spec.as_dict()})
        survivor = eg.xp.ones(3, device="{W0}")

        def churn():
            for step in range(400):
                cycle = [(survivor + step).to_device("{W1}")]
                cycle.append(cycle)
            print(int(cycle[0][0]))

        gc.freeze()
        gc.set_threshold(1, 1, 1)
        threads = [threading.Thread(target=churn) for _ in range(4)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        gc.collect()
        print(ctx.stats()["{W0}"].tensors, ctx.stats()["{W1}"].tensors)
        still_queued = survivor @ survivor
        """,
        EAGERLY_TOKEN=cluster.token,
    )
    assert output.replace("\n", "") == "400" * 4 + "1 0"
