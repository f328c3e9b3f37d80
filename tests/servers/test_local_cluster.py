import psutil
import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import W0, M, assert_equals


def test_tasks_can_be_restarted_and_added():
    with eg.LocalCluster({"worker": 1}) as cluster:
        first = cluster.pid(W0)
        cluster.restart(W0)
        assert cluster.pid(W0) != first and not psutil.pid_exists(first)
        assert cluster.add("ps") == "/job:ps/task:0"
        with eg.connect(cluster) as ctx:
            assert ctx.agent.members()[W0].incarnation == 2
            assert_equals(xp.asarray(M, device=W0).to_device("/job:ps"), M)
        with pytest.raises(ValueError, match="has not been started here"):
            cluster.kill("/job:worker/task:5")
        last = cluster.pid(W0)
    assert not psutil.pid_exists(last)


def test_a_worker_that_cannot_start_is_reported_with_its_output(coordinator):
    with pytest.raises(eg.errors.UnavailableError, match=rf"(?s){W0} exited with status 1.*already in use"):
        eg.LocalCluster(eg.ServerDef({"worker": [coordinator.address]}, "worker"))
