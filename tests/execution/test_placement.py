"""Which device runs an op, and how operands are copied to that device."""

import threading

import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import LOCAL, MM, W0, W1, W2, M, assert_equals, cpu


def test_with_no_context_ops_run_locally():
    x = xp.asarray(M)
    assert str(x.device) == cpu(LOCAL)
    assert_equals(x.to_device("CPU:0") @ x, MM)
    with pytest.raises(eg.errors.InvalidArgumentError, match=r"Unknown device.*call eagerly.connect"):
        x.to_device(W0)


def test_a_client_can_be_task_0_of_the_cluster(sync):
    spec = eg.ClusterSpec.local({"worker": 2})
    with eg.Server(eg.ServerDef(spec, "worker", 1)), eg.connect(eg.ServerDef(spec, "worker", 0), sync=sync) as ctx:
        assert ctx.devices() == [cpu(W0), cpu(W1)]
        x = xp.asarray(M)
        with eg.device(W1):
            product = x @ x
        assert (x.device, product.device) == (cpu(W0), cpu(W1))
        assert_equals(product.to_device(LOCAL), MM)
    assert_equals(x @ x, MM)


@pytest.mark.parametrize(
    "name",
    [
        "/job:worker/task:1",
        "job:worker/task:1/",
        "/task:1/job:worker",
        "/job:worker/replica:0/task:1/device:CPU:0",
        "/job:worker/task:1/cpu:0",
        "/job:worker/replica:*/task:1/device:CPU:*",
        "/task:1/device:cpu",
    ],
)
def test_every_spelling_of_a_device_is_accepted(ctx, name):
    assert xp.zeros(1, device=name).device == ctx.device(name) == cpu(W1)


def test_a_partial_name_is_completed_from_the_enclosing_scope(ctx):
    with eg.device("/job:worker"), eg.device("/task:2"), eg.device("CPU:0"):
        assert xp.zeros(1).device == cpu(W2)
        with eg.device(LOCAL):
            assert xp.zeros(1).device == cpu(LOCAL)
    assert xp.zeros(1).device == cpu(LOCAL)


def test_a_device_scope_is_thread_local(ctx):
    seen = []
    with eg.device(W0):
        thread = threading.Thread(target=lambda: seen.append(xp.zeros(1).device))
        thread.start()
        thread.join()
    assert seen == [cpu(LOCAL)]


def test_an_unplaced_op_is_colocated_with_its_variable_or_its_largest_input(ctx):
    small, large = xp.ones(1, device=W0), xp.ones(100, device=W1)
    with eg.device(W2):
        variable = eg.Variable(1.0)
    assert (small + large).device == (large + small).device == cpu(W1)
    assert (large + variable).device == cpu(W2)
    assert (large + variable.read()).device == cpu(W1)
    assert (small + np.ones(1000)).device == xp.zeros_like(small).device == cpu(W0)


def test_explicit_placement_accepts_explicit_copies_and_refuses_implicit_ones(cluster, sync):
    with eg.connect(cluster, placement="explicit", sync=sync) as ctx:
        x = xp.asarray(M)
        with eg.device(W1):
            assert_equals(x.to_device(W1) @ x.to_device(W1), MM)
            with pytest.raises(eg.errors.InvalidArgumentError, match=r"input is on /job:localhost.*to_device"):
                x @ x
        ctx.sync()


@pytest.mark.parametrize("where", [W1, LOCAL])
def test_silent_placement_copies_inputs_from_any_task(either_mode, where):
    local, remote = xp.asarray(M), xp.asarray(M, device=W2)
    with eg.device(where):
        product = local @ remote
    assert product.device == cpu(where)
    assert_equals(product, MM)


def test_a_copy_is_made_at_the_first_use_and_kept_as_a_mirror(either_mode):
    remote = xp.asarray(M, device=W1)
    assert either_mode.stats()[LOCAL].bytes_received == 0
    with eg.device(LOCAL):
        for _ in range(3):
            assert_equals(remote @ remote, MM)
    assert either_mode.stats()[LOCAL].bytes_received == M.nbytes
    assert remote.device == cpu(W1)


def test_a_copy_between_workers_does_not_pass_through_the_client(ctx):
    source = xp.arange(1_000_000, device=W0)
    assert int(xp.sum(source.to_device(W1))) == 499_999_500_000
    stats = ctx.stats()
    assert stats[W0].bytes_sent == stats[W1].bytes_received == 8_000_000
    assert (stats[LOCAL].bytes_sent, stats[LOCAL].bytes_received) == (0, 8)


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 1 << 17), (131_073,)])
def test_a_value_survives_every_direction_of_copy(ctx, shape):
    value = np.random.default_rng(0).random(shape).T
    tensor = xp.asarray(value, device=W0)
    for task in (W1, LOCAL, W2, W0):
        tensor = tensor.to_device(task)
    assert_equals(tensor, value)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("/job:worker/task:9", "/job:worker/task:0-2"),
        ("/job:wroker/task:0", "Did you mean 'worker'"),
        ("/job:worker/task:0/device:GPU:0", "The devices there are CPU:0"),
    ],
)
def test_an_unknown_device_is_refused_immediately_and_the_context_stays_usable(either_mode, name, advice):
    x = xp.asarray(M)
    with pytest.raises(eg.errors.InvalidArgumentError, match=f"Unknown device '{name}'.*{advice}"):
        x.to_device(name)
    assert_equals(x.to_device(W1), M)
    either_mode.sync()


def test_a_server_def_sets_devices_and_soft_placement(caplog):
    spec = eg.ClusterSpec.local({"client": 1, "worker": 1})
    config = """default_session_config {
        device_count { key: "CPU" value: 2 } allow_soft_placement: true log_device_placement: true }"""
    worker, client = (
        eg.ServerDef.from_bytes((eg.ServerDef(spec, job).to_text() + config).encode()) for job in ("worker", "client")
    )
    with eg.Server(worker), eg.connect(client) as ctx:
        assert len(ctx.devices()) == 4
        second = xp.asarray(M, device=f"{W0}/cpu:1")
        assert (second @ second).device == cpu(W0, 1)
        assert xp.ones(1, device=f"{W0}/gpu:0").device == cpu(W0, 0)
    assert f"matmul runs on {cpu(W0, 1)}" in caplog.text


def test_a_server_defs_port_overrides_the_one_in_its_address():
    free = eg.ClusterSpec.local({"worker": 1}).as_dict()["worker"][0]
    text = eg.ServerDef({"worker": ["127.0.0.1:1"]}, "worker").to_text() + f"port: {free.partition(':')[2]}"
    with eg.Server(eg.ServerDef.from_bytes(text.encode())), eg.connect({"worker": [free]}):
        assert_equals(xp.asarray(M, device=W0), M)


def test_a_tensor_can_move_between_two_contexts(cluster):
    with eg.connect(cluster):
        outer = xp.asarray(M, device=W0)
        with eg.connect(cluster), eg.device(W1):
            assert_equals(outer @ outer, MM)
        assert_equals(outer @ outer, MM)
