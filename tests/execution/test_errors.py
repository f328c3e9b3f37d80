"""An error names the user's line, propagates only to dependent values, and is never lost."""

import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import LOCAL, MM, W0, W1, M, assert_equals


def failing_op(task=W0):
    """Issue an op that passes the client's checks and fails when it runs."""
    with eg.device(task):
        return xp.take(xp.arange(3), xp.asarray([7]))


def test_mismatched_shapes_raise_at_once(either_mode):
    with (
        eg.device(W0),
        pytest.raises(ValueError, match=r"matmul\(float64\[2, 3\], float64\[2, 2\]\).*3 and 2") as caught,
    ):
        xp.ones((2, 3)) @ xp.ones((2, 2))
    assert caught.value.code.name == "INVALID_ARGUMENT"


@pytest.mark.parametrize("task", [W0, LOCAL])
def test_a_failure_names_the_op_the_task_and_the_line(ctx, task):
    with pytest.raises(eg.errors.OutOfRangeError) as caught:
        failing_op(task).numpy()
    text = str(caught.value)
    assert text.startswith(f"take failed on {W0 if task == W0 else 'the local task'}: index 7 is out of bounds")
    assert f'File "{__file__}"' in text and "in failing_op\n    return xp.take(xp.arange(3), xp.asarray([7]))" in text


def test_a_repeated_operator_names_its_own_line(ctx):
    base, good, bad = (xp.asarray([value], device=W0) for value in (2, 1, -1))
    results = [base**exponent for exponent in (good, good, bad)]
    with pytest.raises(eg.errors.InvalidArgumentError, match=r"(?s)pow failed.*base\*\*exponent"):
        results[2].numpy()


def test_a_failure_propagates_only_to_its_dependents_on_every_task(ctx):
    healthy = xp.asarray(M, device=W0)
    spread = (failing_op().to_device(W1) + 1).to_device(LOCAL)
    assert_equals(healthy @ healthy, MM)
    assert "<failed>" in repr(spread)
    for _ in range(2):
        with pytest.raises(IndexError, match="take failed"):
            spread.numpy()
    ctx.sync()


def test_an_assignment_of_a_failed_value_leaves_the_variable_unchanged(ctx):
    variable = eg.Variable([1]).assign_add(failing_op()).assign_add(1)
    assert_equals(variable, [2])
    with pytest.raises(IndexError):
        ctx.sync()


def test_an_unread_failure_surfaces_once_at_sync_or_close(cluster):
    ctx = eg.connect(cluster)
    failing_op(W0), failing_op(W1)
    with pytest.raises(eg.errors.OutOfRangeError) as caught:
        ctx.sync()
    assert "1 more failed" in caught.value.__notes__[0]
    ctx.sync()
    failing_op()
    with pytest.raises(eg.errors.OutOfRangeError):
        ctx.close()
    assert "closed" in repr(ctx)


def test_in_sync_mode_the_op_itself_raises(cluster):
    with eg.connect(cluster, sync=True):
        with pytest.raises(eg.errors.OutOfRangeError):
            failing_op()
        assert_equals(xp.asarray(M, device=W0), M)


def test_a_failed_allocation_is_an_error(ctx):
    with pytest.raises(eg.errors.ResourceExhaustedError, match="full failed"):
        xp.ones(1 << 57, device=W0).numpy()
    with pytest.raises(eg.errors.ResourceExhaustedError, match="A copy failed"):
        xp.broadcast_to(xp.ones(1, device=W0), (1 << 57,)).numpy()


def test_a_context_can_close_with_work_queued_and_its_tensors_then_raise(cluster, sync):
    with eg.connect(cluster, sync=sync) as ctx, eg.device(W0):
        square = xp.ones((100, 100))
        square @ square
    assert square.shape == (100, 100)
    for use in (square.numpy, lambda: square + 1, lambda: square.to_device(LOCAL), ctx.sync, lambda: ctx.agent):
        with pytest.raises(eg.errors.FailedPreconditionError, match="is closed"):
            use()


def test_a_killed_worker_fails_only_the_reads_that_depend_on_it():
    with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster) as ctx:
        survivor = xp.asarray(M, device=W1)
        cluster.pause(W0)
        never = xp.asarray(M, device=W0)
        dependents = [never, never.to_device(W1) + 1, never.to_device(LOCAL)]
        assert_equals(survivor @ survivor, MM)
        cluster.kill(W0)
        for tensor in dependents:
            with pytest.raises(eg.errors.UnavailableError, match=f"{W0} at 127.0.0.1"):
                tensor.numpy()
        assert_equals(survivor @ survivor, MM)
        assert list(ctx.stats()) == ["/job:localhost/task:0", W1]


def test_work_lost_with_a_worker_is_raised_once_by_sync():
    with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster) as ctx:
        cluster.pause(W0)
        xp.ones(1, device=W0)
        cluster.kill(W0), cluster.kill(W1)
        with pytest.raises(eg.errors.UnavailableError, match=W0):
            ctx.sync()
        ctx.sync()


def test_connect_names_every_task_that_does_not_answer(cluster):
    jobs = {"worker": [cluster.spec.as_dict()["worker"][0]], **eg.ClusterSpec.local({"ps": 2}).as_dict()}
    with pytest.raises(eg.errors.UnavailableError, match=f"/job:ps/task:1 .at {jobs['ps'][1]}.*refused") as caught:
        eg.connect(jobs, token=cluster.token, timeout=1)
    assert list(caught.value.missing) == ["/job:ps/task:0", "/job:ps/task:1"]


def test_connect_detects_the_wrong_server(cluster):
    with pytest.raises(eg.errors.InvalidArgumentError, match=f"the worker there is {W1}"):
        eg.connect({"worker": [cluster.spec.as_dict()["worker"][1]]}, token=cluster.token)
    with pytest.raises(eg.errors.InvalidArgumentError, match="not an eagerly worker"):
        eg.connect({"worker": [cluster.coordinator_address]}, token=cluster.token)
    with pytest.raises(eg.errors.InvalidArgumentError, match="not a coordinator"):
        eg.connect(cluster.spec.as_dict()["worker"][0], token=cluster.token)


def test_connect_finds_workers_in_the_registry_and_says_which_are_missing(cluster):
    with eg.connect(cluster.coordinator_address, token=cluster.token, wait_for={"worker": 3}) as ctx:
        assert len(ctx.devices()) == 4
    with pytest.raises(eg.errors.DeadlineExceededError, match=r"/job:worker/task:3-4 \(never registered\)"):
        eg.connect(cluster.coordinator_address, token=cluster.token, wait_for={"worker": 5}, timeout=1)
