"""Workers that die, stall or stop, and connections that break."""

import ctypes
import signal
import time

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors, xp
from tests.support.arrays import MM, W0, W1, W2, M, assert_equals, check_product, cluster_of
from tests.support.relay import Relay
from tests.support.waiting import Background, eventually
from tests.support.wire import contexts_of


def test_a_restart_loses_only_that_workers_tensors():
    with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster):
        kept, lost = xp.asarray(M, device=W0), xp.asarray(M, device=W1)
        mirrored = kept.to_device(W1)
        assert_equals(mirrored @ lost, MM)
        cluster.restart(W1)
        with eg.device(W1):
            assert_equals(kept @ kept, MM)
        for use in (lost.numpy, lambda: lost + 1, lambda: lost.to_device(W0).numpy()):
            with pytest.raises(errors.AbortedError, match=f"lost when task {W1} restarted"):
                use()


@pytest.mark.parametrize(("fault", "cause"), [("kill", "refused|dead"), ("pause", "does not answer|dead")])
def test_the_loss_of_one_worker_is_reported_by_name_and_the_others_keep_working(fault, cause):
    with eg.LocalCluster({"worker": 3}) as cluster, eg.connect(cluster.spec, token=cluster.token, keep_alive=2) as ctx:
        x, address = xp.asarray(M, device=W2), cluster.spec.as_dict()["worker"][2]
        ctx.sync()
        getattr(cluster, fault)(W2)
        dependent = (x @ x).to_device(W0)
        check_product(W0)
        check_product(W1)
        with pytest.raises(errors.UnavailableError, match=f"{W2} at {address}.*({cause})"):
            dependent.numpy()
        assert not ctx.is_alive(W2)


def test_a_context_opens_without_a_worker_that_is_down_and_connects_to_it_later(serve, fixed_address):
    first, second = serve(0), serve(1, address=fixed_address)
    second.stop()
    with eg.connect(cluster_of(first, second), wait_for={"worker": 1}):
        check_product(W0)
        with pytest.raises(errors.UnavailableError, match=f"{W1} at {fixed_address}.*refused"):
            check_product(W1)
        second.start()
        check_product(W1)


def test_a_resumed_stream_runs_every_assignment_once(serve, keep):
    relay = keep(Relay(serve().address))
    with eg.connect(cluster_of(relay)), eg.device(W0):
        count = eg.Variable(0)
        for step in range(1, 11):
            before = relay.bytes
            relay.lose_replies()
            for _ in range(100):
                count.assign_add(1)
            answer = Background(int, count)
            eventually(lambda before=before: relay.bytes > before + 3000)
            relay.cut()
            assert answer.result() == 100 * step


def test_long_transfers_resume_on_every_kind_of_link(serve, keep):
    relays = [keep(Relay(serve(index).address)) for index in range(2)]
    data = np.random.default_rng(0).integers(0, 255, 40 << 20, np.uint8)
    with eg.connect(cluster_of(*relays)):
        transfer, cut_at = Background(lambda: xp.asarray(data, device=W0).to_device(W1).numpy()), 0
        while not transfer.done():
            if (carried := sum(relay.bytes for relay in relays)) > cut_at + (25 << 20):
                cut_at = carried
                for relay in relays:
                    relay.cut()
            time.sleep(0.001)
        assert cut_at and np.array_equal(transfer.result(), data)


def test_a_context_expires_without_its_client_but_not_when_it_is_idle(serve, keep):
    server = serve()
    relay = keep(Relay(server.address))
    with eg.connect(cluster_of(server), keep_alive=0.5):
        idle = xp.asarray(M, device=W0)
        with eg.connect(cluster_of(relay), keep_alive=1):
            cut_off = xp.asarray(M, device=W0)
            assert len(contexts_of(server)) == 2
            relay.cut(stay_down=True)
            eventually(lambda: len(contexts_of(server)) == 1)
            with pytest.raises(errors.UnavailableError, match=f"Lost {W0} .* out of reach for"):
                cut_off.numpy()
            relay.accept_new()
            check_product(W0)
        assert_equals(idle, M)


def test_a_suspended_client_learns_that_its_context_expired(serve, keep, processes):
    server = serve()
    relay = keep(Relay(server.address))
    client = processes.script(
        f"""
        eg.connect({cluster_of(relay)}, keep_alive=1)
        x = eg.xp.ones(1, device="{W0}")
        print(x.numpy())
        os.kill(os.getpid(), signal.SIGSTOP)
        x.numpy()
        """
    )
    client.expect(r"\[1")
    client.pause()
    relay.cut()
    eventually(lambda: not contexts_of(server))
    eventually(lambda: client.resume() or client.wait(0.1))
    assert f"AbortedError: Lost {W0}" in client.output and "the context expired, after 1 s" in client.output


def test_a_keep_alive_of_0_never_expires(serve, keep):
    relay = keep(Relay(serve().address))
    with eg.connect(cluster_of(relay), keep_alive=0):
        x = xp.asarray(M, device=W0)
        relay.cut(stay_down=True)
        with pytest.raises(errors.DeadlineExceededError, match=f"{W0} at {relay.address}"):
            x.numpy(timeout=0.5)
        relay.accept_new()
        assert_equals(x, M)


def test_a_link_between_two_workers_can_fail_while_other_links_work(serve, keep):
    relay = keep(Relay(serve(1).address))
    with eg.connect(cluster_of(serve(0), relay), keep_alive=1):
        x = xp.asarray(M, device=W0)
        relay.refuse_new()
        with pytest.raises(errors.UnavailableError, match=f"{W0} cannot send to {W1} at {relay.address}"):
            x.to_device(W1).numpy()
        relay.accept_new()
        assert_equals(x.to_device(W1), M)


def test_on_sigterm_a_worker_deregisters_and_finishes_its_pending_work(coordinator, join, processes, serve):
    worker = processes.server("worker", "--job", "worker", "--coordinator", coordinator.address)
    serve(1, coordinator=coordinator.address)
    with eg.connect(coordinator.address):
        with eg.device(W0):
            late = eg.keys.get("go", (), xp.uint8) + 1
        moved = late.to_device(W1)
        xp.ones(1, device=W0).numpy()
        worker.signal(signal.SIGTERM)
        eventually(lambda: join().members()[W0].state == "left")
        join().insert("go", b"\x06")
        assert int(moved) == 7
        assert worker.finish() == 0
        with pytest.raises(errors.UnavailableError, match="the worker was stopped"):
            late.numpy()


def test_on_a_slow_link_a_chain_needs_few_round_trips_and_a_copy_bypasses_the_client(serve, keep):
    relays = [keep(Relay(serve(index).address, delay_s=0.01)) for index in range(2)]
    with eg.connect(cluster_of(*relays)) as ctx:
        x = xp.zeros((), device=W0)
        ctx.sync()
        relays[0].lose_replies()  # With replies dropped, the whole chain must be sent without any answer.
        for _ in range(1000):
            x = x + 1
        eventually(lambda: relays[0].bytes > 1000 * 48)
        relays[0].cut()
        assert int(x) == 1000

        before = [relay.bytes for relay in relays]
        assert int(xp.sum(xp.ones(4 << 20, dtype=xp.int8, device=W0).to_device(W1))) == 4 << 20
        to_source, to_target = (
            relay.bytes - earlier_bytes for relay, earlier_bytes in zip(relays, before, strict=True)
        )
        assert to_source < 10_000 < 4 << 20 < to_target < 5 << 20


def test_a_worker_that_holds_the_gil_for_longer_than_the_keep_alive_is_not_lost(cluster):
    def hold_the_gil(x):
        ctypes.PyDLL(None).sleep(4)
        return x

    with eg.connect(cluster, keep_alive=2):
        assert int(eg.call(hold_the_gil, xp.asarray(7, device=W0))) == 7
