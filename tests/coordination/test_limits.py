import pytest

import eagerly as eg
from eagerly import errors
from eagerly_coordination import limits
from tests.coordination.staging import await_waiters
from tests.support.waiting import Background


def test_the_largest_key_and_value_pass_and_one_byte_more_is_refused(join):
    agent, key, value = join(), "k" * limits.MAX_NAME_BYTES, bytes(limits.MAX_VALUE_BYTES)
    agent.insert(key, value)
    assert agent.get(key) == value
    with pytest.raises(errors.InvalidArgumentError, match="limit is 4,096"):
        agent.insert(key + "k", "")
    with pytest.raises(errors.ResourceExhaustedError, match="limit is 32 MiB"):
        agent.insert("a", value + b"!")
    with pytest.raises(errors.ResourceExhaustedError, match="together"):
        agent.compare_and_swap(key, value, value)
    assert agent.delete(key) == 1


def test_a_listing_larger_than_any_message_arrives_whole(join):
    agent, entries = join(), {f"d/{index}": bytes([index]) * (10 << 20) for index in range(7)}
    for key, value in entries.items():
        agent.insert(key, value)
    assert agent.list("d") == entries


@pytest.mark.parametrize(("limit", "value"), [("MAX_KEYS_PER_RUN", 2), ("MAX_BYTES_PER_RUN", 4)])
def test_a_full_run_takes_no_new_keys_until_some_are_deleted(join, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    agent = join()
    agent.increment("a"), agent.increment("b")
    with pytest.raises(errors.ResourceExhaustedError, match="Delete the keys"):
        agent.increment("c")
    assert agent.increment("a") == 2
    assert join(run="other").increment("c") == 1
    agent.delete("a")
    assert agent.increment("c") == 1


def test_too_many_waits_are_refused_for_that_agent_only(join, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITS_PER_AGENT", 2)
    agent, other = join(0), join(1)
    watch, call = agent.watch(), Background(agent.get, "a")
    await_waiters(other, "a")
    for wait in (lambda: agent.get("b"), lambda: agent.barrier("b"), lambda: next(agent.watch())):
        with pytest.raises(errors.ResourceExhaustedError, match="waits and watches"):
            wait()
    other.insert("a", "1")
    assert call.result() == next(watch).value == b"1"


@pytest.mark.parametrize("limit", ["MAX_AGENTS", "MAX_RUNS"])
def test_a_full_coordinator_refuses_new_agents(join, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 1)
    first = join()
    with pytest.raises(errors.ResourceExhaustedError, match="at its limit"):
        join(run="another")
    first.close()
    join(run="another")


def test_jobs_of_too_many_tasks_are_refused(join):
    with pytest.raises(errors.ResourceExhaustedError, match="100,000 tasks"):
        join(jobs={"worker": 2**40})


@pytest.mark.parametrize("option", [{"heartbeat_timeout": 0}, {"run_ttl": -1}, {"state": "ftp://x"}, {"state": ""}])
def test_a_bad_coordinator_option_is_named_in_the_error(option):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(option))):
        eg.Coordinator(**option).start()
