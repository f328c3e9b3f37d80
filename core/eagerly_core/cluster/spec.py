"""`ClusterSpec`, which lists a cluster's jobs and the addresses of their tasks.

A job is a named group of processes with the same role, such as `worker`, and a task is one of those processes.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from eagerly_core import environment
from eagerly_core.cluster import formats, schedulers
from eagerly_core.cluster.addresses import Address
from eagerly_core.cluster.names import TaskName, check_job_name, check_job_sizes
from eagerly_core.cluster.ports import PortReservation
from eagerly_core.errors import InvalidArgumentError

Jobs = Mapping[str, Sequence[str] | Mapping[Any, str]]


class ClusterSpec:
    """The jobs of a cluster, and the address of each of their tasks.

    A ClusterSpec is immutable. It can be compared, hashed and pickled.

    Args:
        mapping: Maps each job's name to a list of 'host:port' addresses, or to a dict of addresses by task index.
            Another `ClusterSpec` is accepted too.

    Raises:
        InvalidArgumentError: A job name, an index or an address is malformed, or two tasks have the same address.

    Example:
        ```python
        import eagerly as eg

        cluster = eg.ClusterSpec({"ps": ["127.0.0.1:2222"], "worker": ["127.0.0.1:2223", "127.0.0.1:2224"]})
        assert len(cluster.as_dict()["worker"]) == 2
        ```
    """

    _port_reservations: object = None  # Keeps the ports of a `local` cluster reserved.

    def __init__(self, mapping: "Jobs | ClusterSpec") -> None:
        jobs = mapping.as_dict() if isinstance(mapping, ClusterSpec) else mapping
        if not isinstance(jobs, Mapping):
            raise InvalidArgumentError(
                f"cluster is {jobs!r}. Map each job to its addresses, as in {{'worker': ['127.0.0.1:2222']}}."
            )
        self._jobs = {check_job_name(job): _read_job(job, tasks) for job, tasks in jobs.items()}
        _refuse_shared_addresses(addresses(self))

    @classmethod
    def local(cls, jobs: Mapping[str, int]) -> Self:
        """Create a cluster whose tasks have free loopback ports on this machine. This starts no workers.

        The ports stay reserved for as long as the returned object exists, so no other call returns the same ones.

        Args:
            jobs: The number of tasks in each job, such as `{"worker": 2}`.

        Returns:
            The cluster.

        Raises:
            InvalidArgumentError: A job's name or size is invalid.
            ResourceExhaustedError: There are not enough free ports.
        """
        check_job_sizes(jobs)
        reservations = {job: [PortReservation() for _ in range(size)] for job, size in jobs.items()}
        spec = cls({job: [reservation.address for reservation in reserved] for job, reserved in reservations.items()})
        spec._port_reservations = reservations
        return spec

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a cluster from a file.

        Args:
            path: Any file that `ServerDef.from_file` accepts, including a JSON file that only maps jobs to addresses.

        Returns:
            The cluster in the file. If the file also says which task this process is, that part is ignored.

        Raises:
            NotFoundError: The file does not exist.
            InvalidArgumentError: The file cannot be read, or its contents are invalid.
        """
        with formats.reading_file(path) as parsed:
            return cls(parsed.jobs)

    @classmethod
    def from_env(cls) -> Self:
        """Read the cluster from TF_CONFIG, or else from Slurm, torchrun, mpirun or a StatefulSet's host name.

        Without TF_CONFIG, the cluster has a single job, named `worker`. The tasks on each host then take consecutive
        ports, starting at EAGERLY_PORT, or at 2222 if that variable is unset.

        Returns:
            The cluster that the environment describes.

        Raises:
            NotFoundError: Nothing in the environment describes a cluster.
            InvalidArgumentError: A variable is malformed, or the variables do not say where the other tasks run.
            FailedPreconditionError: A launcher that is not supported started this process.
        """
        if environment.tf_config() is None and (scheduled := schedulers.cluster_addresses()):
            return cls({schedulers.JOB: scheduled})
        with formats.reading_tf_config() as parsed:
            return cls(parsed.jobs)

    def as_dict(self) -> dict[str, list[str] | dict[int, str]]:
        """Convert the cluster to a dict that the constructor accepts.

        Returns:
            Each job's addresses as a list, or as a dict by task index if the job's indices have gaps.
        """
        jobs = {job: {index: str(address) for index, address in tasks.items()} for job, tasks in self._jobs.items()}
        return {
            job: list(tasks.values()) if list(tasks) == list(range(len(tasks))) else tasks
            for job, tasks in jobs.items()
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ClusterSpec) and self._jobs == other._jobs

    def __hash__(self) -> int:
        return hash(frozenset(addresses(self).items()))

    def __reduce__(self) -> tuple[object, ...]:
        return ClusterSpec, (self.as_dict(),)

    def __repr__(self) -> str:
        return f"ClusterSpec({self.as_dict()})"


def addresses(cluster: ClusterSpec) -> dict[TaskName, Address]:
    """Return the address of each task in the cluster."""
    return {TaskName(job, index): address for job, tasks in cluster._jobs.items() for index, address in tasks.items()}


def cluster_of(task_addresses: Mapping[TaskName, str]) -> ClusterSpec:
    """Return the cluster whose tasks listen at these addresses."""
    jobs: dict[str, dict[int, str]] = {}
    for (job, index), address in task_addresses.items():
        jobs.setdefault(job, {})[index] = address
    return ClusterSpec(jobs)


def require_known_ports(cluster: ClusterSpec, own_task: TaskName | None) -> None:
    """Raise InvalidArgumentError if any task other than `own_task` has port 0.

    Port 0 lets a task pick a free port when it starts. Other tasks can learn that port only from the coordinator, the
    eagerly server with which tasks register their addresses. Call this function when there is no coordinator.
    """
    for task, address in addresses(cluster).items():
        if address.port == 0 and task != own_task:
            raise InvalidArgumentError(
                f"{_field(*task)} is '{address}', and without a coordinator nobody can learn which port that "
                "task picks. Give it a fixed port, or name a coordinator."
            )


def _field(job: str, index: int) -> str:
    """Return how error messages refer to a task's entry in the cluster."""
    return f"cluster.{job}[{index}]"


def _read_job(job: str, tasks: object) -> dict[int, Address]:
    """Validate one job's list or dict of addresses, and return the addresses in order of task index."""
    if isinstance(tasks, Mapping):
        numbered = {
            formats.read_index(index, f"An index in cluster.{job}"): address for index, address in tasks.items()
        }
        if len(numbered) < len(tasks):
            raise InvalidArgumentError(f"cluster.{job} has the indices {list(tasks)}. Give each task only once.")
    elif isinstance(tasks, list | tuple):
        numbered = dict(enumerate(tasks))
    else:
        example = tasks.split(",") if isinstance(tasks, str) else ["127.0.0.1:2222"]
        raise InvalidArgumentError(f"cluster.{job} is {tasks!r}. Give a list of addresses, as in {example}.")
    return {index: Address.parse(numbered[index], _field(job, index)) for index in sorted(numbered)}


def _refuse_shared_addresses(tasks: Mapping[TaskName, Address]) -> None:
    owners: dict[tuple[str, int], TaskName] = {}
    for task, address in tasks.items():
        host = "127.0.0.1" if address.host.lower() == "localhost" else address.host.lower()
        owner = owners.setdefault((host, address.port), task)
        if owner != task and address.port:  # Tasks may share port 0, since each then picks its own free port.
            raise InvalidArgumentError(
                f"{_field(*owner)} and {_field(*task)} are both '{address}'. Give each task its own port."
            )
