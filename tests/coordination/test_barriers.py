import pytest

from eagerly import errors
from tests.coordination.staging import arrive, await_waiters, failure, member_process, task, together, waiters
from tests.support.waiting import Background


@pytest.fixture
def three_agents(join):
    return [join(index, jobs={"worker": 3}) for index in range(3)]


def test_a_barrier_needs_every_task_and_counts_each_task_once(three_agents):
    calls = [arrive(three_agents[0], "b"), arrive(three_agents[1], "b")]
    with pytest.raises(errors.DeadlineExceededError) as caught:
        three_agents[0].barrier("b", timeout=0.05)
    assert list(caught.value.missing) == [task(2)]
    assert not any(call.done() for call in calls)
    three_agents[2].barrier("b")
    for call in calls:
        call.result()


def test_a_barrier_name_can_be_reused(three_agents):
    def step(agent):
        for round_number in range(1, 31):
            agent.increment("arrivals")
            agent.barrier("step")
            assert int(agent.get("arrivals")) >= 3 * round_number

    for call in [Background(step, agent) for agent in three_agents]:
        call.result()


def test_a_barrier_of_a_subset_ignores_other_tasks_and_their_failures(three_agents):
    call = arrive(three_agents[0], "pair", tasks=[task(0), task(1)])
    three_agents[2].report_error("elsewhere")
    three_agents[1].barrier("pair", tasks=iter(["/job:worker/replica:0/task:1", task(0)]))
    call.result()


def test_without_declared_jobs_a_barrier_waits_for_all_members_that_have_not_left(join):
    first, second = join(0), join(1)
    join(2).close()
    call = arrive(first, "b")
    late = join(3)
    other = arrive(second, "b")
    assert not call.done()
    late.barrier("b")
    call.result(), other.result()


def test_jobs_declared_while_a_barrier_is_open_are_waited_for(join):
    first, second = join(0), join(1)
    call = arrive(first, "b")
    join(jobs={"worker": 3})
    other = arrive(second, "b")
    assert not other.done()
    join(2).barrier("b")
    call.result(), other.result()


def test_a_timeout_lists_the_absent_tasks_as_ranges_with_their_reasons(join):
    agents = [join(index, jobs={"worker": 1000}) for index in range(4)]
    arrive(agents[2], "other")
    Background(agents[3].get, "input")
    await_waiters(agents[0], "input")
    with pytest.raises(errors.DeadlineExceededError, match=r"task:4-999 \(never registered\)") as caught:
        agents[0].barrier("b", timeout=0.05)
    assert caught.value.missing == {
        task(1): "alive but late",
        task(2): "waiting at the barrier 'other'",
        task(3): "waiting for the key 'input'",
        **{task(index): "never registered" for index in range(4, 1000)},
    }
    assert len(str(caught.value)) < 300


def test_the_first_arrival_fixes_the_deadline(three_agents):
    first = arrive(three_agents[0], "b", timeout=0.5)
    with pytest.raises(errors.DeadlineExceededError):
        three_agents[1].barrier("b", timeout=600)
    failure(first, errors.DeadlineExceededError)


def test_a_late_task_gets_its_own_rounds_failure_and_then_joins_the_next_round(three_agents):
    with pytest.raises(errors.DeadlineExceededError):
        three_agents[0].barrier("b", timeout=0.05)
    retry = arrive(three_agents[0], "b")
    for late in three_agents[1:]:
        with pytest.raises(errors.DeadlineExceededError):
            late.barrier("b")
    together(three_agents[1:], "barrier", "b")
    retry.result()


@pytest.mark.parametrize("is_before", [True, False], ids=["before", "during"])
@pytest.mark.parametrize(
    ("depart", "reason"),
    [(lambda agent: agent.close(), "left"), (lambda agent: agent.report_error("oom"), "failed: oom")],
)
def test_a_participant_that_is_gone_fails_the_barrier_at_once(three_agents, depart, reason, is_before):
    if is_before:
        depart(three_agents[2])
    call = arrive(three_agents[0], "b")
    if not is_before:
        depart(three_agents[2])
    assert failure(call, errors.InternalError).missing == {task(1): "alive but late", task(2): reason}


def test_the_arrival_of_a_task_that_then_dies_is_withdrawn(coordinator, join, processes):
    agents = [join(index, jobs={"worker": 3}) for index in range(2)]
    victim = member_process(processes, coordinator.address, 2, "agent.barrier('b')")
    await_waiters(agents[0], "b")
    victim.kill()
    await_waiters(agents[0], "b", 0)
    for call in [Background(agent.barrier, "b") for agent in agents]:
        assert failure(call, errors.InternalError).missing[task(2)].startswith("dead")
    together([*agents, join(2)], "barrier", "b")


@pytest.mark.parametrize(
    ("tasks", "expected_message"),
    [([task(0), task(7)], "task:7"), ([task(1)], "Add it"), ([], "List the tasks"), (task(0), "List the tasks")],
)
def test_a_wrong_list_of_tasks_is_refused(three_agents, tasks, expected_message):
    with pytest.raises(errors.InvalidArgumentError, match=expected_message):
        three_agents[0].barrier("b", tasks=tasks)
    assert waiters(three_agents[0], "b") == []


def test_an_arrival_with_a_different_task_list_is_refused_and_the_round_continues(three_agents):
    call = arrive(three_agents[0], "b", tasks=[task(0), task(1)])
    for tasks in (None, [task(1), task(2)]):
        with pytest.raises(errors.InvalidArgumentError, match="same tasks"):
            three_agents[1].barrier("b", tasks=tasks)
    three_agents[1].barrier("b", tasks=[task(0), task(1)])
    call.result()


def test_only_a_member_can_wait_at_a_barrier(join):
    with pytest.raises(errors.FailedPreconditionError, match="task="):
        join().barrier("b")


def test_stopping_an_in_memory_coordinator_aborts_its_barriers(coordinator, three_agents):
    call = arrive(three_agents[0], "b")
    coordinator.stop()
    failure(call, errors.AbortedError, "stopped")


@pytest.mark.parametrize("somebody_waits", [True, False])
def test_cancelling_fails_current_waiters_and_later_arrivals(join, somebody_waits):
    agents = [join(index, jobs={"worker": 3}) for index in range(2)]
    call = arrive(agents[0], "b") if somebody_waits else None
    agents[1].cancel_barrier("b")
    agents.append(join(2))
    for waiting_call in [
        call or Background(agents[0].barrier, "b"),
        *(Background(agent.barrier, "b") for agent in agents[1:]),
    ]:
        failure(waiting_call, errors.CancelledError, f"cancelled by {task(1)}")
    together(agents, "barrier", "b")


def test_a_barrier_that_has_passed_cannot_be_cancelled(three_agents):
    together(three_agents, "barrier", "b")
    with pytest.raises(errors.FailedPreconditionError, match="passed"):
        three_agents[0].cancel_barrier("b")


def test_a_late_task_is_told_which_task_timed_out_and_left(join):
    leaver, absentee = join(0, jobs={"worker": 2}), join(1)
    with pytest.raises(errors.DeadlineExceededError):
        leaver.barrier("shutdown", timeout=0.05)
    leaver.close()
    with pytest.raises(errors.InternalError) as caught:
        absentee.barrier("shutdown")
    assert caught.value.missing == {task(0): "left"}
