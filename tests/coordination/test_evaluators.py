"""An evaluator may join any run, and the other tasks wait for it only where they name it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import eagerly as eg
from eagerly import errors

WORKER, EVALUATOR = "/job:worker/task:0", "/job:evaluator/task:0"


@pytest.fixture
def evaluate(coordinator, keep):
    return lambda **options: keep(eg.Agent(coordinator.address, task=EVALUATOR, **options))


@pytest.mark.parametrize("jobs", [None, {"worker": 1}, {"worker": 1, "evaluator": 1}], ids=str)
@pytest.mark.parametrize("evaluator_is_first", [False, True])
def test_default_waits_exclude_an_evaluator(join, evaluate, jobs, evaluator_is_first):
    if evaluator_is_first:
        evaluator, worker = evaluate(), join(0, jobs=jobs)
    else:
        worker, evaluator = join(0, jobs=jobs), evaluate()
    worker.barrier("step", timeout=5)
    assert list(worker.alive_tasks(timeout=5)) == [WORKER]
    evaluator.report_error(RuntimeError("out of data"))
    worker.barrier("step", timeout=5)


@pytest.mark.parametrize("first", [{"worker": 1}, {"worker": 1, "evaluator": 1}], ids=str)
@pytest.mark.parametrize("second", [{"worker": 1}, {"worker": 1, "evaluator": 1}], ids=str)
def test_declarations_may_differ_in_the_evaluator(join, evaluate, first, second):
    worker = join(0, jobs=first)
    evaluate(jobs=second)
    assert set(worker.members()) == {WORKER, EVALUATOR}


def test_an_unlisted_evaluator_does_not_stand_in_for_an_absent_worker(join, evaluate):
    worker = join(0, jobs={"worker": 2})
    evaluate()
    with pytest.raises(errors.DeadlineExceededError) as caught:
        worker.wait_for_all(timeout=0.1)
    assert list(caught.value.missing) == ["/job:worker/task:1"]
    join(1)
    worker.wait_for_all(timeout=5)


def test_an_evaluator_takes_part_only_where_it_is_named(join, evaluate):
    worker, evaluator = join(0, jobs={"worker": 1}), evaluate()
    for call in (lambda: evaluator.barrier("all", timeout=5), lambda: evaluator.alive_tasks(timeout=5)):
        with pytest.raises(errors.InvalidArgumentError, match="leaves out evaluators"):
            call()
    with pytest.raises(errors.DeadlineExceededError) as caught:
        worker.barrier("alone", tasks=[WORKER, EVALUATOR], timeout=0.1)
    assert list(caught.value.missing) == [EVALUATOR]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda agent: agent.barrier("both", tasks=[WORKER, EVALUATOR], timeout=5), [worker, evaluator]))


def test_a_run_that_declares_only_evaluators_waits_for_them(evaluate):
    with pytest.raises(errors.DeadlineExceededError) as caught:
        evaluate(jobs={"evaluator": 2}).barrier("all", timeout=0.1)
    assert list(caught.value.missing) == ["/job:evaluator/task:1"]


def test_an_agent_may_declare_only_some_of_the_runs_jobs(join):
    join(jobs={"worker": 1, "ps": 1})
    with pytest.raises(errors.DeadlineExceededError) as caught:
        join(0, jobs={"worker": 1}).barrier("all", timeout=0.1)
    assert list(caught.value.missing) == ["/job:ps/task:0"]
    with pytest.raises(errors.InvalidArgumentError, match="has the jobs"):
        join(0, jobs={"worker": 2})
