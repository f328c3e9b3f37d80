"""Determines this process's task, its run and the run's jobs from environment variables.

A task is one process of a job, such as `/job:worker/task:1`. A run is the namespace that the tasks of one program share
in the coordinator, which is eagerly's server for keys, locks and barriers.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from eagerly_core import environment
from eagerly_core.cluster import formats, schedulers, slurm
from eagerly_core.cluster.names import EVALUATOR, TaskName
from eagerly_core.cluster.server_def import ServerDef, own_task


@dataclass(frozen=True)
class Identity:
    """The task as which a process registers with the coordinator, and the run that it joins.

    Attributes:
        task: The process's own task.
        jobs: The size of each job that the run should expect, or None if the environment does not list them all.
        run: The name of the run.
    """

    task: TaskName
    jobs: Mapping[str, int] | None
    run: str


def from_environment(run: str | None = None) -> Identity | None:
    """Read the identity from EAGERLY_TASK, or else from TF_CONFIG, or else from a launcher or a scheduler.

    Args:
        run: The run that the caller named, if any.

    Returns:
        The identity, or None if nothing in the environment names a task.

    Raises:
        FailedPreconditionError: The environment is ambiguous, and another process could take the same identity.
        InvalidArgumentError: A variable is malformed.
    """
    if named := environment.task():
        task = TaskName.parse(named)
        schedulers.refuse_inherited_task(task, environment.TASK, formats.tf_config_job_sizes)
        return Identity(task, jobs=None, run=environment.run(run))
    if environment.tf_config() and (configured := own_task(ServerDef.from_env())):
        # The evaluator job may be in some tasks' TF_CONFIG and not in others'. Leaving it out makes them all agree.
        jobs = {job: size for job, size in formats.tf_config_job_sizes().items() if job != EVALUATOR}
        return Identity(configured, jobs or None, environment.run(run))
    if scheduled := schedulers.scheduled_task():
        sizes = {schedulers.JOB: scheduled.size} if scheduled.size else None
        return Identity(scheduled.task, sizes, scheduled.choose_run(run))
    return None


def run_name(explicit: str | None) -> str:
    """Return only the run's name, for a process that does not take its task from the environment."""
    if environment.task() or environment.tf_config():
        return environment.run(explicit)
    scheduled = schedulers.numbered_process()
    return environment.run(explicit, scheduled.run if scheduled else slurm.run_name() or environment.DEFAULT_RUN)
