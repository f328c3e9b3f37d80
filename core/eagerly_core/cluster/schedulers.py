"""Works out which task a process is from what started it: Slurm, a StatefulSet, mpirun or torchrun.

These nest, and a process inherits the variables of every level. When srun starts one torchrun on each node, all ranks
on a node have the same SLURM_PROCID. So the levels are read from the outside in, and the innermost level that started
several processes numbers the tasks. The outer levels still contribute the run's name, and the tasks' addresses where
they have exactly one task for each rank. A run is the namespace that a program's tasks share in eagerly's coordinator.

The result is the right task or an error. A guess would be worse than an error, because two processes that register with
the coordinator as one task evict each other, and a task that believes it is alone passes every barrier.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from eagerly_core import environment
from eagerly_core.cluster import launchers, slurm
from eagerly_core.cluster.launchers import LauncherRank
from eagerly_core.cluster.names import EVALUATOR, TaskName
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError

JOB = "worker"


@dataclass(frozen=True)
class ScheduledTask:
    """This process's position among the processes that were started with it.

    Attributes:
        source: The name of the scheduler or launcher, for messages.
        index: This process's task index in the job `worker`.
        size: The number of tasks in that job, or None if it is not known.
        run: The name of the run, for a user who names none.
        addresses: Computes the tasks' addresses by index. It raises InvalidArgumentError if they are not known.
        has_sibling_launches: Whether other tasks of the enclosing level may have started launches of their own,
            whose ranks would have the same numbers.
    """

    source: str
    index: int
    size: int | None
    run: str
    addresses: Callable[[], dict[int, str]]
    has_sibling_launches: bool = False

    @property
    def task(self) -> TaskName:
        """The name of this process's task."""
        return TaskName(JOB, self.index)

    def choose_run(self, explicit: str | None) -> str:
        """Return the explicit run name, or else EAGERLY_RUN, or else the name derived from this step or launch.

        Raises:
            FailedPreconditionError: Separate launches may share EAGERLY_RUN, so their ranks would collide.
        """
        if self.has_sibling_launches and not explicit and environment.run(default=""):
            raise FailedPreconditionError(
                f"This {self.source} is one of several that each number their ranks from 0, so in the run that "
                f"{environment.RUN} names they would claim the same tasks. Make them one launch, unset "
                f"{environment.RUN}, or give each launch its own run with `run=` or --run."
            )
        return environment.run(explicit, self.run)


def numbered_process() -> ScheduledTask | None:
    """Return this process's rank in the innermost Slurm step, StatefulSet or launch, or None if it is in none."""
    current = None if slurm.is_job_script() else _slurm_task() or _pod()
    for launch in launchers.launches():
        if launch.size > 1 or current is None:  # A launch of one process leaves the outer numbering valid.
            current = _rank_of(launch, current)
    return current


def scheduled_task() -> ScheduledTask | None:
    """Return the task that this process should be, or None if no scheduler or launcher started it.

    This is `numbered_process`, except that the script of a Slurm job with one task counts as that task.

    Raises:
        FailedPreconditionError: The process is the script of a Slurm job with several tasks, or it was started by a
            launcher that is not supported.
        InvalidArgumentError: The variables are malformed or contradict each other.
    """
    current = numbered_process()
    if current is None and slurm.is_job_script():
        current = _slurm_task()
        if current and current.size not in (1, None):
            raise FailedPreconditionError(
                f"This process belongs to the script of a Slurm job with {current.size} tasks, and is none of them. "
                f"Start it with srun, or name its task in {environment.TASK}."
            )
    if current:
        _refuse_unknown_launcher(current)
    return current


def cluster_addresses() -> dict[int, str] | None:
    """Return the addresses of the job's tasks by index, or None if no scheduler or launcher started this process.

    Unlike `scheduled_task`, this also works in a Slurm job's script, which may be a client of the job's tasks.
    """
    if slurm.is_job_script() and not launchers.launches():
        return slurm.task_addresses()
    scheduled = scheduled_task()
    return scheduled.addresses() if scheduled else None


def refuse_inherited_task(task: TaskName, variable: str, job_sizes: Callable[[], Mapping[str, int]]) -> None:
    """Refuse a task's name that several ranks have evidently inherited from their launcher's environment.

    A variable that was set for each rank separately is recognised by agreeing with the rank.

    Args:
        task: The task that the variable names.
        variable: EAGERLY_TASK or TF_CONFIG.
        job_sizes: Reads the jobs in TF_CONFIG. It is called only if the decision depends on them.

    Raises:
        FailedPreconditionError: The launcher started several ranks on this node, and this rank is not that task.
    """
    launch = next((launch for launch in reversed(launchers.launches()) if launch.local_size > 1), None)
    if launch is None or launch.rank == task.number:
        return
    if launch.launcher == launchers.MPIRUN and environment.task():  # Only mpirun can set a variable for one rank.
        return
    if _is_numbered_by_job(launch, task, job_sizes()):
        return
    raise FailedPreconditionError(
        f"{variable} names {task}, but this process is rank {launch.rank} of {launch.size} that {launch.launcher} "
        f"started, and the other ranks on this node inherit the same variable. Unset {variable} to use the rank, or "
        "give the task explicitly, as in Agent(task=...) or `eagerly worker --job NAME --task N`."
    )


def _is_numbered_by_job(launch: LauncherRank, task: TaskName, job_sizes: Mapping[str, int]) -> bool:
    """Return whether this rank is `task` when the ranks are given to one job after another, in some order of jobs."""
    # A spare rank may be TensorFlow's evaluator, which TF_CONFIG need not list.
    sizes = {EVALUATOR: 1, **job_sizes} if launch.size > sum(job_sizes.values()) else job_sizes
    if launch.size != sum(sizes.values()):
        return False
    # The first rank of the task's job is the total size of the jobs before it, which can be any subset of the others.
    first_ranks = {0}
    for job, size in sizes.items():
        if job != task.job:
            first_ranks |= {rank + size for rank in first_ranks}
    return launch.rank - task.number in first_ranks


def _slurm_task() -> ScheduledTask | None:
    if not slurm.is_present():
        return None
    index, size = slurm.task_index(), slurm.task_count()
    if size is not None and index >= size:
        raise InvalidArgumentError(f"SLURM_PROCID is {index}, but Slurm lists only {size} tasks.")
    return ScheduledTask("Slurm", index, size, slurm.run_name() or environment.DEFAULT_RUN, slurm.task_addresses)


def _pod() -> ScheduledTask | None:
    """Read a StatefulSet's ordinal from the host name. A pod knows only its own address."""
    host = os.environ.get("HOSTNAME", "")
    ordinal = re.fullmatch(r".+-([0-9]{1,4})", host)  # A Deployment's pods end in five random characters instead.
    # A pod on the host's network has its node's name, and some clouds name a node after its IP address.
    is_node = re.fullmatch(r"ip(-[0-9]{1,3}){4}", host)
    if not ordinal or is_node or "KUBERNETES_SERVICE_HOST" not in os.environ:
        return None
    index = int(ordinal[1])
    return ScheduledTask(
        "Kubernetes",
        index,
        size=None,
        run=environment.DEFAULT_RUN,
        addresses=lambda: {index: f"{host}:{environment.first_port()}"},
    )


def _rank_of(launch: LauncherRank, outer: ScheduledTask | None) -> ScheduledTask:
    """Return the task for a launcher's rank. `outer` is the task of the process that started the launcher."""
    has_siblings = launch.nodes == 1 and outer is not None and (outer.index > 0 or (outer.size or 1) > 1)

    def addresses() -> dict[int, str]:
        if outer and launch.local_size == 1 and (outer.index, outer.size) == (launch.rank, launch.size):
            return outer.addresses()
        if launch.nodes == 1 and not has_siblings:
            return {rank: f"127.0.0.1:{environment.first_port() + rank}" for rank in range(launch.size)}
        raise InvalidArgumentError(
            f"This process is rank {launch.rank} of {launch.size}, but {launch.launcher} does not say where the other "
            "ranks listen. Set TF_CONFIG for each rank, or start workers with --listen and find them through a "
            "coordinator."
        )

    run = _run_of(launch, outer) + (f"-restart{launch.restarts}" if launch.restarts else "")
    return ScheduledTask(launch.launcher, launch.rank, launch.size, run, addresses, has_siblings)


def _run_of(launch: LauncherRank, outer: ScheduledTask | None) -> str:
    """Return a run's name that is the same for all ranks of the launch, and as far as possible for no other launch."""
    if outer and outer.size is not None and outer.size == launch.nodes:  # The launch covers exactly the outer tasks.
        return outer.run
    if launch.nodes == 1:  # All ranks inherited one environment, so any part of it can be in the name.
        prefix = f"{outer.run}-task{outer.index}" if outer else slurm.run_name()
        return "-".join(filter(None, [prefix, launch.name])) or environment.DEFAULT_RUN
    # The nodes of a launch may be in different Slurm steps, so the launcher's own name is the safer one. The pods of
    # a StatefulSet, which has no known size, stay in the default run.
    if outer and (launch.name is None or outer.size is None):
        return outer.run
    return launch.name or environment.DEFAULT_RUN


def _refuse_unknown_launcher(scheduled: ScheduledTask) -> None:
    """Refuse a task that contradicts the variables that other launchers, such as DeepSpeed's, set."""
    # Job scripts often export RANK and WORLD_SIZE for their own purposes, so under Slurm they indicate a launcher only
    # together with LOCAL_RANK. A pod's ordinal is only a guess from its name, so there those two variables are enough.
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK") if slurm.is_present() else ("RANK", "WORLD_SIZE")
    if slurm.started_this_process() or not all(map(os.environ.get, names)):
        return
    rank, size = environment.number("RANK"), environment.number("WORLD_SIZE")
    if size > 1 and (rank, size) != (scheduled.index, scheduled.size or size):
        raise FailedPreconditionError(
            f"{scheduled.source} says that this process is task {scheduled.index}, but RANK and WORLD_SIZE say that it "
            f"is rank {rank} of {size}. Name its task in {environment.TASK}, or unset those variables."
        )
