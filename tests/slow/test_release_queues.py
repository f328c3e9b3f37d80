"""The released coordinator does not know work queues, and a current agent says so."""

import pytest

import eagerly as eg
from eagerly import errors
from tests.slow.test_release import TOKEN, Revision, released_tree  # noqa: F401


def test_the_released_coordinator_refuses_work_queues_and_stays_usable(released_tree, processes):  # noqa: F811
    flags = "--listen", "127.0.0.1:0", "--state", "memory"
    coordinator = Revision(released_tree, direct=True).server(processes, "coordinator", *flags)
    with eg.Agent(coordinator.address, token=TOKEN) as agent:
        queue = agent.queue("q")
        for call in [lambda: queue.put("a"), queue.take().__enter__, queue.length]:
            with pytest.raises(errors.UnimplementedError, match=r"does not support work queues.*Upgrade"):
                call()
        assert agent.list() == {}
