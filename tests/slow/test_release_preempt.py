"""Preemption and `eagerly stack` beside the released commit, which has neither."""

import pytest

import eagerly as eg
from eagerly import errors
from eagerly_coordination.agent import requests
from tests.coordination.staging import task
from tests.slow.test_release import TOKEN, Revision, released_tree  # noqa: F401


def test_a_released_coordinator_refuses_clearly_and_a_released_member_delays_nobody(released_tree, processes):  # noqa: F811
    released, stacks = Revision(released_tree, direct=True), lambda: requests.get_stacks(task(1), timeout=60)
    old = released.server(processes, "coordinator", "--listen", "127.0.0.1:0", "--state", "memory")
    with eg.Agent(old.address, task=task(0), token=TOKEN) as agent:
        for call in agent.preempt, lambda: agent.should_stop(0), lambda: agent.should_stop(1):
            with pytest.raises(errors.UnimplementedError, match=r"does not support preemption.*Upgrade"):
                call()
        with pytest.raises(errors.UnimplementedError, match="does not support `eagerly stack`"):
            agent._connection.ask(stacks())
        assert agent.members()[task(0)].pid is None

    with eg.Coordinator(token=TOKEN) as new, eg.Agent(new.address, task=task(0), token=TOKEN) as agent:
        released.worker(processes, 1, "--coordinator", new.address)
        with pytest.raises(errors.FailedPreconditionError, match=r"older release.*py-spy"):
            agent._connection.ask(stacks())
        agent.preempt()
        assert agent.should_stop(0)
        assert agent.members()[task(1)].state == "alive"
