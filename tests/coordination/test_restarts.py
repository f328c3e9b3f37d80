"""Agents recover from lost replies, and from coordinators that are killed or suspended."""

import time

import pytest

import eagerly as eg
from eagerly import errors
from tests.coordination.staging import arrive, await_waiters, coordinator_process, failure, task, together, waiters
from tests.support.relay import Relay
from tests.support.waiting import Background, eventually


@pytest.fixture(params=["reconnect", "restart"])
def lossy(request, durable):
    """Yield two members, and a function that makes a call of the first take effect while its reply is lost."""
    with Relay(durable.address) as relay:
        agent, other = durable.join(0, relay.address), durable.join(1)

        def lose_reply(call, has_taken_effect):
            relay.lose_replies()
            pending = Background(call)
            eventually(has_taken_effect)
            if request.param == "restart":
                durable.restart()
            assert not pending.done()
            relay.cut()
            return pending.result()

        yield agent, other, lose_reply
        agent.close()


def test_a_write_whose_reply_is_lost_takes_effect_once(lossy):
    agent, other, lose_reply = lossy
    assert lose_reply(lambda: agent.increment("n"), lambda: other.try_get("n") and other.increment("n", 10)) == 1
    lose_reply(lambda: agent.insert("a", "1"), lambda: other.try_get("a"))
    assert lose_reply(lambda: agent.compare_and_swap("a", "1", "2"), lambda: other.get("a") == b"2")
    assert lose_reply(lambda: agent.delete("a"), lambda: other.compare_and_swap("a", None, "new")) == 1
    assert other.list() == {"a": b"new", "n": b"11"}


def test_an_arrival_whose_reply_is_lost_gets_its_own_rounds_outcome(lossy):
    agent, other, lose_reply = lossy
    first, second = arrive(other, "b"), []

    def has_moved_on():
        first.result()
        second.append(arrive(other, "b"))
        return True

    lose_reply(lambda: agent.barrier("b"), has_moved_on)
    eventually(lambda: waiters(other, "b") == [task(1)])
    agent.barrier("b")
    second[0].result()


def test_a_lock_whose_grant_is_lost_is_held_once(lossy):
    agent, other, lose_reply = lossy
    lock = agent.lock("lock")

    def is_taken():
        try:
            with other.lock("lock", timeout=0.05):
                return False
        except errors.DeadlineExceededError:
            return True

    fence = lose_reply(lock.__enter__, is_taken)
    lock.__exit__(None, None, None)
    with other.lock("lock") as later:
        assert later > fence


def test_waits_survive_a_coordinator_kill_and_restart(processes, join, fixed_address):
    server = coordinator_process(processes, address=fixed_address)
    agents = [join(index, fixed_address, jobs={"worker": 3}) for index in range(3)]
    agents[0].insert("mine", "", ephemeral=True)
    calls = [arrive(agent, "b") for agent in agents[:2]]
    get = Background(agents[0].get, "later")
    server.kill()
    coordinator_process(processes, address=fixed_address)
    agents[2].barrier("b")
    agents[2].insert("later", "1")
    assert [call.result() for call in (*calls, get)] == [None, None, b"1"]
    assert agents[1].try_get("mine") == b""
    assert [(member.state, member.incarnation) for member in agents[0].members().values()] == [("alive", 1)] * 3
    together(agents, "close")


def test_a_resumed_wait_keeps_its_remaining_time(durable):
    agent = durable.join()
    call = Background(agent.get, "never", timeout=1)
    while not call.done():  # The wait would never end if each restart reset its timeout.
        durable.restart()
        agent.try_get("a")
    failure(call, errors.DeadlineExceededError)


def test_a_short_timeout_that_reconnects_first_after_a_restart_does_not_set_the_rounds_deadline(durable):
    with Relay(durable.address) as relay, durable.join(0, relay.address) as long_waiter:
        short_waiter, late = durable.join(1), durable.join(2)
        first = arrive(long_waiter, "b", timeout=600)
        second = arrive(short_waiter, "b", timeout=5)
        relay.cut(stay_down=True)
        durable.restart()
        eventually(lambda: waiters(late, "b") == [task(1)])
        relay.accept_new()
        failure(second, errors.DeadlineExceededError)
        together([short_waiter, late], "barrier", "b")
        first.result()


def test_a_wait_raises_if_the_coordinator_stays_down_and_an_agent_is_aborted_if_state_is_lost(processes, fixed_address):
    server = coordinator_process(processes, address=fixed_address, state="memory")
    with eg.Agent(fixed_address, task=task(0), jobs={"worker": 2}, timeout=1) as agent:
        call = arrive(agent, "b")
        server.kill()
        failure(call, errors.UnavailableError, f"the barrier 'b'.*{fixed_address}")
        with eg.Coordinator(fixed_address), eg.Agent(fixed_address) as fresh:
            eventually(lambda: isinstance(Background(agent.insert, "a", "").exception(), errors.AbortedError))
            assert fresh.list() == {}


def test_a_suspended_coordinator_evicts_no_member_when_it_resumes(processes, join):
    server = coordinator_process(processes, "--heartbeat-timeout", 1, state="memory")
    agents = [join(index, server.address, jobs={"worker": 3}) for index in range(3)]
    calls = [arrive(agent, "b") for agent in agents[:2]]
    server.pause()
    with pytest.raises(errors.DeadlineExceededError, match="does not answer"):
        agents[2].get("never", timeout=0.5)
    server.resume()
    with pytest.raises(errors.DeadlineExceededError, match="nobody inserted"):
        agents[2].get("never", timeout=1.5)
    agents[2].barrier("b")
    for call in calls:
        call.result()
    together(agents, "close")


def test_an_agent_waits_for_a_coordinator_that_starts_late_and_tries_each_address(fixed_address, relay):
    relay.cut(stay_down=True)
    joining = Background(eg.Agent, [relay.address, fixed_address])
    with eg.Coordinator(fixed_address), joining.result() as agent:
        assert agent.increment("n") == 1


def test_an_agent_reconnects_promptly_after_a_long_outage(durable):
    agent = durable.join()
    durable.coordinator.stop()
    with pytest.raises(errors.UnavailableError, match=durable.address):
        durable.join(timeout=4)
    durable.coordinator.start()
    began = time.monotonic()
    agent.increment("n"), durable.join()
    assert time.monotonic() - began < 2


def test_an_idle_wait_survives_many_pings_on_one_connection(deploy):
    deployment = deploy(heartbeat_timeout=1)  # This timeout gives eight pings a second.
    with Relay(deployment.address) as relay, deployment.join(0, relay.address) as agent:
        call = Background(agent.get, "late")
        await_waiters(agent, "late")
        with pytest.raises(errors.DeadlineExceededError, match="nobody inserted"):
            agent.get("never", timeout=2)
        agent.insert("late", "1")
        assert (call.result(), relay.connections) == (b"1", 1)
