import pytest

from eagerly import errors
from tests.coordination.staging import arrive, await_waiters, failure, member_process, task, together, waiters
from tests.support.waiting import Background


@pytest.fixture
def three(join):
    return [join(index, jobs={"worker": 3}) for index in range(3)]


def test_a_barrier_opens_only_for_all_and_counts_a_task_once(three):
    calls = [arrive(three[0], "b"), arrive(three[1], "b")]
    with pytest.raises(errors.DeadlineExceededError) as caught:
        three[0].barrier("b", timeout=0.05)
    assert list(caught.value.missing) == [task(2)]
    assert not any(call.done() for call in calls)
    three[2].barrier("b")
    for call in calls:
        call.result()


def test_a_name_can_be_used_again_and_again(three):
    def step(agent):
        for round_number in range(1, 31):
            agent.increment("arrivals")
            agent.barrier("step")
            assert int(agent.get("arrivals")) >= 3 * round_number

    for call in [Background(step, agent) for agent in three]:
        call.result()


def test_a_subset_meets_without_the_rest_and_is_untouched_by_their_failure(three):
    call = arrive(three[0], "pair", tasks=[task(0), task(1)])
    three[2].report_error("elsewhere")
    three[1].barrier("pair", tasks=iter(["/job:worker/replica:0/task:1", task(0)]))
    call.result()


def test_with_no_declared_jobs_everyone_means_all_who_have_not_left(join):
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


def test_a_time_out_gives_each_absent_task_its_reason_with_ranges_folded(join):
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


def test_the_first_arrival_fixes_the_deadline(three):
    first = arrive(three[0], "b", timeout=0.5)
    with pytest.raises(errors.DeadlineExceededError):
        three[1].barrier("b", timeout=600)
    failure(first, errors.DeadlineExceededError)


def test_a_latecomer_gets_its_own_rounds_failure_and_then_all_are_level(three):
    with pytest.raises(errors.DeadlineExceededError):
        three[0].barrier("b", timeout=0.05)
    retry = arrive(three[0], "b")
    for late in three[1:]:
        with pytest.raises(errors.DeadlineExceededError):
            late.barrier("b")
    together(three[1:], "barrier", "b")
    retry.result()


@pytest.mark.parametrize("is_before", [True, False], ids=["before", "during"])
@pytest.mark.parametrize(
    ("go", "reason"), [(lambda it: it.close(), "left"), (lambda it: it.report_error("oom"), "failed: oom")]
)
def test_a_participant_that_is_gone_fails_the_barrier_at_once(three, go, reason, is_before):
    if is_before:
        go(three[2])
    call = arrive(three[0], "b")
    if not is_before:
        go(three[2])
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
    ("tasks", "complaint"),
    [([task(0), task(7)], "task:7"), ([task(1)], "Add it"), ([], "List the tasks"), (task(0), "List the tasks")],
)
def test_a_wrong_list_of_tasks_is_refused(three, tasks, complaint):
    with pytest.raises(errors.InvalidArgumentError, match=complaint):
        three[0].barrier("b", tasks=tasks)
    assert waiters(three[0], "b") == []


def test_an_arrival_with_another_list_is_refused_and_the_round_goes_on(three):
    call = arrive(three[0], "b", tasks=[task(0), task(1)])
    for tasks in (None, [task(1), task(2)]):
        with pytest.raises(errors.InvalidArgumentError, match="same tasks"):
            three[1].barrier("b", tasks=tasks)
    three[1].barrier("b", tasks=[task(0), task(1)])
    call.result()


def test_only_a_member_can_wait_at_a_barrier(join):
    with pytest.raises(errors.FailedPreconditionError, match="task="):
        join().barrier("b")


def test_stopping_a_coordinator_that_keeps_nothing_aborts_its_barriers(coordinator, three):
    call = arrive(three[0], "b")
    coordinator.stop()
    failure(call, errors.AbortedError, "stopped")


@pytest.mark.parametrize("somebody_waits", [True, False])
def test_cancelling_fails_those_who_wait_and_those_still_to_come(join, somebody_waits):
    agents = [join(index, jobs={"worker": 3}) for index in range(2)]
    call = arrive(agents[0], "b") if somebody_waits else None
    agents[1].cancel_barrier("b")
    agents.append(join(2))
    for each in [call or Background(agents[0].barrier, "b"), *(Background(it.barrier, "b") for it in agents[1:])]:
        failure(each, errors.CancelledError, f"cancelled by {task(1)}")
    together(agents, "barrier", "b")


def test_a_barrier_that_has_passed_cannot_be_cancelled(three):
    together(three, "barrier", "b")
    with pytest.raises(errors.FailedPreconditionError, match="passed"):
        three[0].cancel_barrier("b")


def test_a_task_that_stays_away_from_the_last_barrier_is_told_who_gave_up(join):
    leaver, absentee = join(0, jobs={"worker": 2}), join(1)
    with pytest.raises(errors.DeadlineExceededError):
        leaver.barrier("shutdown", timeout=0.05)
    leaver.close()
    with pytest.raises(errors.InternalError) as caught:
        absentee.barrier("shutdown")
    assert caught.value.missing == {task(0): "left"}
