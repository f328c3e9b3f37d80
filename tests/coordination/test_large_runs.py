"""Runs with very many declared tasks."""

import pytest

from eagerly import errors
from tests.coordination.staging import task


def test_a_timeout_names_every_absent_task_in_a_short_message(deploy):
    deployment = deploy()
    agent = deployment.join(0, jobs={"worker": 9_998, "ps": 2})
    agent.members()
    deployment.join(7).members()
    with pytest.raises(errors.DeadlineExceededError) as caught:
        agent.barrier("b", timeout=0.01)
    assert str(caught.value) == (
        "The barrier 'b' timed out. Missing: /job:ps/task:0-1, /job:worker/task:1-6,8-9997 (never registered); "
        "/job:worker/task:7 (alive but late)."
    )
    assert (len(caught.value.missing), caught.value.missing[task(9_997)]) == (9_999, "never registered")
