"""Barriers wait for the jobs that the environment declares, but tasks outside those jobs may still join the run."""

import pytest

import eagerly as eg
from eagerly import errors
from tests.cluster.environments import mpich, open_mpi, slurm_step, torchrun
from tests.support.arrays import W0, W1
from tests.support.waiting import Background

CHIEF = "/job:chief/task:0"
LAUNCHES = {
    "slurm": slurm_step([[0, 1]], 0),
    "torchrun": torchrun(0, 2),
    "open_mpi": open_mpi(0, 2),
    "mpich": mpich(0, 2),
}


@pytest.fixture
def launch(environ, coordinator, keep):
    """Return a function that joins the run 'shared' as the first of two launched tasks."""

    def join(launcher="slurm", address=coordinator.address):
        environ(**LAUNCHES[launcher])
        return keep(eg.Agent.from_env(address=address, run="shared"))

    return join


@pytest.fixture
def add(coordinator, keep):
    """Return a function that joins the run 'shared' as an explicitly named task."""
    return lambda task, **options: keep(eg.Agent(coordinator.address, run="shared", task=task, **options))


def missing_from_barrier(agent):
    with pytest.raises(errors.DeadlineExceededError) as caught:
        agent.barrier("alone", timeout=0.05)
    return set(caught.value.missing)


@pytest.mark.parametrize("launcher", LAUNCHES)
@pytest.mark.parametrize("chief_is_first", [False, True])
def test_an_extra_task_joins_and_takes_part_in_barriers(launch, add, launcher, chief_is_first):
    if chief_is_first:
        chief, worker = add(CHIEF), launch(launcher)
    else:
        worker, chief = launch(launcher), add(CHIEF)
    assert missing_from_barrier(worker) == {CHIEF, W1}
    for tasks, agents in ((None, [worker, chief, add(W1)]), ([W0, CHIEF], [worker, chief])):
        for arrival in [Background(agent.barrier, "together", tasks=tasks) for agent in agents]:
            arrival.result()


def test_an_extra_task_that_has_left_is_not_waited_for(launch, add):
    worker = launch()
    add(CHIEF).close()
    assert missing_from_barrier(worker) == {W1}


@pytest.mark.parametrize("chief_is_first", [False, True])
def test_explicit_jobs_take_precedence_and_exclude_other_tasks(launch, add, chief_is_first):
    jobs = {"worker": 3, "chief": 1}
    if chief_is_first:
        add(CHIEF, jobs=jobs)
    worker = launch()
    if not chief_is_first:
        add(CHIEF, jobs=jobs)
    assert missing_from_barrier(worker) == {CHIEF, W1, "/job:worker/task:2"}
    with pytest.raises(errors.InvalidArgumentError, match="is not in the run"):
        add("/job:ps/task:0")


def test_a_launch_of_another_size_is_refused(launch, environ, coordinator):
    launch("torchrun")
    environ(**torchrun(1, 3))
    with pytest.raises(errors.InvalidArgumentError, match="has the jobs"):
        eg.Agent.from_env(address=coordinator.address, run="shared")


def test_an_extra_task_can_join_after_the_coordinator_restarts(launch, tmp_path):
    state = str(tmp_path / "state.db")
    with eg.Coordinator(state=state) as first:
        launch(address=first.address).close()
    with eg.Coordinator(state=state) as second, eg.Agent(second.address, run="shared", task=CHIEF) as chief:
        with pytest.raises(errors.DeadlineExceededError) as caught:
            chief.wait_for_all(timeout=0.05)
        assert list(caught.value.missing) == [W1]
