import itertools
import time

import pytest

import eagerly as eg
from eagerly import errors
from tests.coordination.staging import arrive, await_waiters, failure, member_process, task, together
from tests.support.waiting import Background, eventually

THREE = {"worker": 3}


def states(agent):
    return [member.state for member in agent.members().values()]


def test_waiting_for_all_lasts_until_every_declared_task_has_registered(coordinator, join):
    first = join(0, jobs={"worker": 2, "ps": 1})
    call = Background(first.wait_for_all)
    await_waiters(first, "wait_for_all()")
    join(1)
    with pytest.raises(errors.DeadlineExceededError) as caught:
        join().wait_for_all(timeout=0.05)
    assert caught.value.missing == {"/job:ps/task:0": "never registered"}
    assert not call.done()
    with eg.Agent(coordinator.address, task="/job:ps/task:0"):
        call.result()


def test_waiting_for_all_needs_declared_jobs(join):
    with pytest.raises(errors.FailedPreconditionError, match="jobs="):
        join(0).wait_for_all()


def test_a_task_outside_the_declared_jobs_is_refused(join):
    join(0, jobs=THREE)
    with pytest.raises(errors.InvalidArgumentError, match=r"task:3 is not in.*task:0-2"):
        join(3)


def test_a_task_that_declares_other_jobs_is_refused_and_the_run_is_untouched(join):
    member = join(0, jobs=THREE)
    before = member.members()
    with pytest.raises(errors.InvalidArgumentError, match=r"\{'worker': 2\}.*\{'worker': 3\}"):
        join(0, jobs={"worker": 2}, recoverable=False)
    assert member.members() == before
    join(1).report_error("would fail a strict run")
    member.insert("still", "well")


def test_jobs_that_exclude_an_existing_member_are_refused(join):
    join(5)
    with pytest.raises(errors.InvalidArgumentError, match="task:5"):
        join(0, jobs=THREE)


def test_a_member_goes_from_absent_to_alive_to_failed_and_back(join):
    observer = join(jobs=THREE)
    assert observer.members() == {}
    with pytest.raises(errors.FailedPreconditionError, match="Only a member"):
        observer.report_error("not mine to report")
    member, other = join(0), join(1)
    member.report_error(errors.DataLossError("bad shard"))
    assert states(other) == ["failed", "alive"]
    with pytest.raises(errors.FailedPreconditionError, match="already"):
        member.report_error("again")
    with pytest.raises(errors.DataLossError, match="bad shard"):
        member.insert("a", "1")
    other.insert("a", "2")
    member.close()
    assert states(other) == ["failed", "alive"]
    again = join(0)
    assert again.get("a") == b"2"
    record = other.members()[task(0)]
    assert (record.state, record.incarnation, again.incarnation) == ("alive", 2, 2)
    assert "bad shard" in record.error
    again.close()
    assert states(other) == ["left", "alive"]


@pytest.mark.parametrize("recoverable", [True, False])
def test_reconnecting_keeps_the_same_incarnation(join, relay, recoverable):
    with join(0, relay.address, recoverable=recoverable) as member:
        member.insert("mine", "", ephemeral=True)
        relay.cut()
        assert member.list() == {"mine": b""}
        assert (member.incarnation, relay.connections) == (1, 2)


def test_a_new_incarnation_fences_the_old_one_and_affects_no_other_task(join):
    old, other = join(0, jobs=THREE), join(1)
    old.insert("old's", "", ephemeral=True)
    stale, waiting = arrive(old, "b"), arrive(other, "b")
    new = join(0)
    failure(stale, errors.AbortedError, "replaced")
    for act in (lambda: old.insert("a", ""), lambda: old.barrier("b")):
        with pytest.raises(errors.AbortedError):
            act()
    third = arrive(join(2), "b")
    assert not waiting.done()
    new.barrier("b")
    waiting.result(), third.result()
    assert (new.incarnation, new.list()) == (2, {})


def test_an_incarnation_replaced_while_disconnected_cannot_write_after_reconnecting(join, relay):
    old = join(0, relay.address)
    relay.cut(stay_down=True)
    write = Background(old.insert, "a", "stale")
    new = join(0)
    relay.accept_new()
    failure(write, errors.AbortedError, "replaced")
    assert new.list() == {}


def test_a_second_incarnation_aborts_a_strict_run(join):
    first, other = join(0, recoverable=False), join(1)
    call = Background(other.get, "never")
    await_waiters(other, "never")
    with pytest.raises(errors.AbortedError, match="started again"):
        join(0)
    failure(call, errors.AbortedError, task(0))
    with pytest.raises(errors.AbortedError):
        first.try_get("a")
    with pytest.raises(errors.AbortedError, match="has failed"):
        join(2)


def test_an_error_reported_in_a_strict_run_reaches_every_member_with_its_code(join):
    agents = [join(index, jobs=THREE, recoverable=False) for index in range(3)]
    agents[1].report_error(errors.InvalidArgumentError("bad input"))
    for agent in agents:
        with pytest.raises(errors.InvalidArgumentError, match="bad input"):
            agent.barrier("b")
    assert join().list() == {}


def test_a_member_that_vanishes_from_a_strict_run_fails_the_others(deploy, processes):
    deployment = deploy(heartbeat_timeout=2)
    agents = [deployment.join(index, jobs=THREE, recoverable=False) for index in range(2)]
    call = Background(agents[0].get, "never")
    member_process(processes, deployment.address, 2).kill()
    assert list(failure(call, errors.UnavailableError, task(2)).missing) == [task(2)]
    with pytest.raises(errors.UnavailableError, match=task(2)):
        agents[1].barrier("b")


def test_a_member_killed_while_others_wait_at_a_long_barrier_is_named_within_three_seconds(
    coordinator, join, processes
):
    victim = member_process(processes, coordinator.address, 2, jobs={"worker": 4})
    agents = [join(0), join(1)]
    calls = [arrive(agent, "b", timeout=600) for agent in agents]
    for method in ("wait_for_all", "alive_tasks"):
        calls.append(Background(getattr(agents[0], method)))
        await_waiters(agents[0], f"{method}()")
    asking = Background(agents[1].alive_tasks)
    await_waiters(agents[0], "alive_tasks()", 2)
    killed = time.monotonic()
    victim.kill()
    for call in calls[:3]:
        assert failure(call, errors.InternalError, task(2)).missing[task(2)].startswith("dead")
    assert time.monotonic() - killed < 3
    assert calls[3].result() == asking.result() == [task(0), task(1)]


def test_a_suspended_member_is_evicted_and_learns_of_it_when_it_resumes(deploy, processes):
    deployment = deploy(heartbeat_timeout=2)
    frozen, agent = member_process(processes, deployment.address, 0, "agent.get('never')"), deployment.join()
    await_waiters(agent, "never")
    frozen.pause()
    eventually(lambda: states(agent) == ["dead"])
    frozen.resume()
    frozen.expect("AbortedError.*went silent")
    assert frozen.finish() == 1


def test_a_member_that_holds_the_gil_stays_alive(deploy, processes):
    deployment = deploy(heartbeat_timeout=2)
    body = """
        import ctypes
        ctypes.PyDLL(None).sleep(4)
        agent.insert("alive", "")
    """
    busy = member_process(processes, deployment.address, 0, body)
    assert busy.finish() == 0, busy.output
    assert states(deployment.join()) == ["left"]


def test_alive_tasks_gives_every_caller_of_a_round_one_answer(join):
    agents = [join(index) for index in (0, 1, 2, 10)]
    assert together(agents, "alive_tasks") == [[task(0), task(1), task(2), task(10)]] * 4
    with pytest.raises(errors.DeadlineExceededError) as caught:
        agents[0].alive_tasks(timeout=0.05)
    assert list(caught.value.missing) == [task(1), task(2), task(10)]
    calls = [Background(agent.alive_tasks) for agent in agents[:3]]
    await_waiters(agents[3], "alive_tasks()", 3)
    agents[3].close()
    assert [call.result() for call in calls] == [[task(0), task(1), task(2)]] * 3


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_every_order_of_leaving_a_strict_run_is_clean(join, order):
    agents = [join(index, jobs=THREE, recoverable=False) for index in range(3)]
    together(agents, "barrier", "done")
    for index in order:
        agents[index].wait_for_all()
        agents[index].close()
    assert [(member.state, member.error) for member in join().members().values()] == [("left", None)] * 3


@pytest.mark.parametrize(
    ("body", "exit_code", "reason"),
    [
        ("pass", 0, "left"),
        ("with agent: sys.exit(0)", 0, "left"),
        ("with agent: sys.exit(3)", 3, "failed: SystemExit: 3"),
        ("with agent: raise KeyError('shard 7')", 1, "failed: KeyError: 'shard 7'"),
        ("raise KeyError('shard 7')", 1, "failed: KeyError: 'shard 7'"),
    ],
)
def test_an_exiting_program_reports_its_outcome_without_waiting_for_peers(
    coordinator, join, processes, body, exit_code, reason
):
    call = arrive(join(1, jobs={"worker": 2}), "b")
    assert member_process(processes, coordinator.address, 0, body).finish() == exit_code
    assert failure(call, errors.InternalError).missing == {task(0): reason}


def test_a_long_error_message_is_not_truncated(join):
    text = "é" * 200_000 + " the end"
    reporter, other = join(0), join(1)
    call = arrive(other, "b")
    reporter.report_error(text)
    assert text in str(failure(call, errors.InternalError))
    assert other.members()[task(0)].error == text
