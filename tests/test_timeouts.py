"""Every argument that is a length of time takes any positive number, however large."""

import fractions

import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import W0, cluster_of


@pytest.mark.parametrize("seconds", [10**400, 1e300, 10**12, fractions.Fraction(10**400, 3)], ids=range(4))
def test_a_huge_timeout_means_no_limit(serve, keep, seconds):
    coordinator = keep(eg.Coordinator(run_ttl=None if isinstance(seconds, fractions.Fraction) else seconds))
    worker = serve(coordinator=coordinator.address)
    with eg.Agent(coordinator.address, task="/job:chief/task:0", timeout=seconds) as agent:
        agent.insert("key", b"\x07")
        assert agent.get("key", seconds) == b"\x07"
        agent.barrier("alone", tasks=[agent.task], timeout=seconds)
        with agent.lock("lock", seconds), agent.watch(timeout=seconds) as events:
            assert next(events).key == "key"
    with eg.connect(coordinator.address, timeout=seconds, operation_timeout=seconds) as ctx:
        with eg.device(W0):
            assert eg.keys.get("key", (), xp.uint8, timeout=seconds).numpy(seconds) == 7
        ctx.sync(seconds)
        ctx.update(cluster_of(worker), seconds)
    worker.stop()
    assert worker.join(seconds)


def test_a_runner_accepts_huge_limits():
    with eg.testing.MultiProcessRunner(lambda task: 1, {"worker": 1}, max_run_time=10**400) as runner:
        assert runner.join(10**400)[W0].value == 1


@pytest.mark.parametrize("seconds", [-(10**400), float("nan"), 0, "1"], ids=range(4))
def test_a_timeout_that_is_not_positive_is_refused(join, seconds):
    with pytest.raises(eg.errors.InvalidArgumentError, match="above 0"):
        join().get("key", seconds)
