"""Chooses the task, the address and the run of `eagerly worker` from its flags and its environment.

The run is the namespace in the coordinator in which the worker registers its address.
"""

from pathlib import Path

from eagerly_core import environment
from eagerly_core.cluster import identity, schedulers, slurm
from eagerly_core.cluster import server_def as server_defs
from eagerly_core.cluster.addresses import Address
from eagerly_core.cluster.names import EVALUATOR, TaskName
from eagerly_core.cluster.server_def import ServerDef
from eagerly_core.cluster.spec import ClusterSpec, addresses
from eagerly_core.errors import InvalidArgumentError


def choose_task(
    path: Path | None, job: str | None, index: int | None, listen: str | None, run: str | None
) -> tuple[ServerDef, str | None]:
    """Return the worker's ServerDef and its run. A flag takes precedence over the environment.

    Args:
        path: The value of --server-def.
        job: The value of --job.
        index: The value of --task.
        listen: The value of --listen.
        run: The value of --run.

    Raises:
        InvalidArgumentError: Nothing names the task, or the flags contradict the cluster.
        FailedPreconditionError: Several processes could inherit this environment, and would all be the same task.
    """
    if path is not None:
        return _listed_server_def(ServerDef.from_file(path), job, index, listen), run
    if job is not None:
        if index is None:
            _refuse_default_index(job)
        return _standalone_server_def(TaskName(job, index or 0), listen), run
    if environment.tf_config():
        return _listed_server_def(ServerDef.from_env(), job=None, index=index, listen=listen), run
    if index is not None and not environment.task() and (slurm.is_present() or schedulers.numbered_process()):
        # A scheduler or a launcher started this process, and --task replaces the number that it gave.
        if listen is None:
            return ServerDef(ClusterSpec.from_env(), schedulers.JOB, index), identity.run_name(run)
        return _standalone_server_def(TaskName(schedulers.JOB, index), listen), identity.run_name(run)
    task_identity = identity.from_environment(run)
    if task_identity is None:
        raise InvalidArgumentError("Say which task this is: give --server-def FILE, or --job NAME, or set TF_CONFIG.")
    if listen is None and not environment.task():
        return ServerDef.from_env(), task_identity.run
    task = TaskName(task_identity.task.job, task_identity.task.number if index is None else index)
    return _standalone_server_def(task, listen), task_identity.run


def _listed_server_def(cluster_def: ServerDef, job: str | None, index: int | None, listen: str | None) -> ServerDef:
    """Return the ServerDef of a task that takes its address from the cluster.

    TensorFlow's clusters usually do not list the evaluator, so that task takes its address from --listen instead.
    """
    task_def = server_defs.as_task(
        cluster_def, job or cluster_def.job_name, cluster_def.task_index if index is None else index
    )
    task, task_addresses = TaskName(task_def.job_name, task_def.task_index), addresses(task_def.cluster)
    if task.job == EVALUATOR and task not in task_addresses:
        if listen is None and not all(address.is_loopback for address in task_addresses.values()):
            raise InvalidArgumentError(f"The cluster gives {task} no address. Give it one with --listen HOST:PORT.")
        return _standalone_server_def(task, listen, template=task_def)
    if listen is not None:
        raise InvalidArgumentError("The cluster gives this task its address. Leave out --listen, or give --job too.")
    return task_def


def _standalone_server_def(task: TaskName, listen: str | None, template: ServerDef | None = None) -> ServerDef:
    """Return the ServerDef of a task that others find through the coordinator, with the template's session config."""
    return server_defs.single_task_def(template, task, str(Address.parse(listen or "127.0.0.1:0", "--listen")))


def _refuse_default_index(job: str) -> None:
    """Refuse to default to task 0 in a process that is not the first of those that were started together."""
    scheduled = schedulers.numbered_process()
    if scheduled and scheduled.index:
        raise InvalidArgumentError(
            f"--job {job} alone means task 0, but {scheduled.source} started this process as number {scheduled.index} "
            f"of several, which would all be that task. Give --task too, as in --task {scheduled.index}."
        )
