"""`ServerDef`, which describes a cluster and says which of its tasks this process is.

A task is one process of a job, such as `/job:worker/task:1`. The class wraps TensorFlow's `ServerDef` message, whose
`default_session_config` field holds options such as the number of devices.
"""

from __future__ import annotations

import os
from typing import Self

from google.protobuf import text_format

from eagerly_core import environment
from eagerly_core.cluster import formats, schedulers
from eagerly_core.cluster.addresses import Address
from eagerly_core.cluster.names import EVALUATOR, DeviceName, TaskName, fold_numbers
from eagerly_core.cluster.spec import ClusterSpec, Jobs, addresses
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError, suggest
from eagerly_protos import cluster_pb2

MAX_CPU_DEVICES = 1024


class ServerDef:
    """A worker's configuration: its cluster, and which task of that cluster it is.

    A ServerDef is immutable, and reads and writes the same formats as TensorFlow's `ServerDef` message.

    Args:
        cluster: A `ClusterSpec`, or the mapping of jobs to addresses from which to make one.
        job_name: The job of this process's task. An empty string describes a client, which is not one of the tasks.
        task_index: The index of the task in that job.

    Raises:
        InvalidArgumentError: The cluster is malformed, or does not contain the task.

    Example:
        ```python
        import eagerly as eg

        server_def = eg.ServerDef({"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]}, "worker", 1)
        assert eg.ServerDef.from_bytes(server_def.to_bytes()) == server_def
        ```
    """

    def __init__(self, cluster: ClusterSpec | Jobs, job_name: str, task_index: int = 0) -> None:
        self._initialise(formats.ParsedConfig(cluster, job_name, task_index))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a ServerDef from a file.

        Args:
            path: A file that holds a ServerDef as protobuf text, JSON or binary, or that holds the JSON of TF_CONFIG.
                The format is detected from the contents.

        Returns:
            The configuration in the file.

        Raises:
            NotFoundError: The file does not exist.
            InvalidArgumentError: The file cannot be read, or its contents are invalid.
        """
        with formats.reading_file(path) as parsed:
            return cls.__new__(cls)._initialise(parsed)

    @classmethod
    def from_bytes(cls, b: bytes) -> Self:
        """Parse a ServerDef from bytes.

        Args:
            b: The result of `to_bytes`, or the contents of any file that `from_file` accepts.

        Returns:
            The configuration in the bytes.

        Raises:
            InvalidArgumentError: The contents are invalid.
        """
        return cls.__new__(cls)._initialise(formats.read(b))

    @classmethod
    def from_env(cls) -> Self:
        """Read the cluster and this process's task from TF_CONFIG, or else from a scheduler or a launcher.

        The cluster is that of `ClusterSpec.from_env`. Without TF_CONFIG, the task's index is the rank under torchrun
        or mpirun, or else the number of the Slurm task, or else the ordinal of the StatefulSet's pod.

        Returns:
            The configuration that the environment describes.

        Raises:
            NotFoundError: Nothing in the environment describes a cluster.
            InvalidArgumentError: A variable is malformed, or the variables do not say where the other tasks run.
            FailedPreconditionError: A launcher started several processes, and they all inherited this TF_CONFIG, so
                each would take the same task.
        """
        if environment.tf_config() is None and (scheduled := schedulers.scheduled_task()):
            if (named := environment.task()) and TaskName.parse(named) != scheduled.task:
                raise FailedPreconditionError(
                    f"{environment.TASK} names {named}, but in the cluster that {scheduled.source} describes this "
                    f"process is {scheduled.task}. Unset {environment.TASK}, or describe the cluster in TF_CONFIG."
                )
            return cls({schedulers.JOB: scheduled.addresses()}, schedulers.JOB, scheduled.index)
        with formats.reading_tf_config() as parsed:
            server_def = cls.__new__(cls)._initialise(parsed)
        if task := own_task(server_def):
            schedulers.refuse_inherited_task(task, environment.TF_CONFIG, formats.tf_config_job_sizes)
        return server_def

    @property
    def cluster(self) -> ClusterSpec:
        """The cluster's jobs and the addresses of their tasks."""
        return self._cluster

    @property
    def job_name(self) -> str:
        """The job of this process's task, or an empty string for a client."""
        return self._message.job_name

    @property
    def task_index(self) -> int:
        """The index of this process's task in its job."""
        return self._message.task_index

    def to_text(self) -> str:
        """Serialise the configuration in protobuf's text format.

        Returns:
            Text that `from_file` and TensorFlow can both read.
        """
        return text_format.MessageToString(self._message)

    def to_bytes(self) -> bytes:
        """Serialise the configuration in protobuf's binary format.

        Returns:
            Bytes that `from_bytes` and TensorFlow can both read.
        """
        return self._message.SerializeToString(deterministic=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ServerDef) and self._comparison_key() == other._comparison_key()

    def __hash__(self) -> int:
        return hash((self._cluster, self.job_name, self.task_index))

    def __repr__(self) -> str:
        return f"ServerDef({self._cluster.as_dict()}, {self.job_name!r}, {self.task_index})"

    def __reduce__(self) -> tuple[object, ...]:
        return ServerDef.from_bytes, (self.to_bytes(),)

    def _comparison_key(self) -> tuple[object, ...]:
        message = self._message
        return self._cluster, own_task(self), message.port, config(self), message.cluster_device_filters

    def _initialise(self, parsed: formats.ParsedConfig) -> Self:
        """Validate a parsed configuration, and store it with its addresses in canonical form.

        The `from_*` methods call this on the result of `__new__`, because `__init__` cannot take a file's options.
        """
        self._cluster = ClusterSpec(parsed.jobs)
        message = self._message = parsed.message
        message.job_name, message.task_index = _checked_task(self._cluster, parsed)
        _check_options(message)
        device_filters(self)  # This raises if a filter is malformed.
        message.ClearField("cluster")
        jobs = {job: message.cluster.job.add(name=job) for job in self._cluster.as_dict()}
        for task, address in addresses(self._cluster).items():
            jobs[task.job].tasks[task.number] = str(address)
        return self


def own_task(server_def: ServerDef) -> TaskName | None:
    """Return the task that a ServerDef names, or None if it describes a client."""
    return TaskName(server_def.job_name, server_def.task_index) if server_def.job_name else None


def single_task_def(template: ServerDef | None, task: TaskName, address: str) -> ServerDef:
    """Return the ServerDef of a cluster that has only this task, with the template's `default_session_config`."""
    single = ServerDef({task.job: {task.number: address}}, task.job, task.number)
    if template is not None:
        config(single).CopyFrom(config(template))
    return single


def as_task(server_def: ServerDef, job: str, index: int) -> ServerDef:
    """Return a ServerDef with the same cluster and options, for another task of that cluster."""
    message = cluster_pb2.ServerDef.FromString(server_def.to_bytes())
    if (job, index) != (message.job_name, message.task_index):
        message.ClearField("port")  # The port override applied only to the original task.
    message.job_name, message.task_index = job, formats.read_index(index, "The task's index")
    return ServerDef.from_bytes(message.SerializeToString())


def config(server_def: ServerDef) -> cluster_pb2.Config:
    """Return a ServerDef's `default_session_config` message, without copying it."""
    return server_def._message.default_session_config


def device_filters(server_def: ServerDef) -> dict[TaskName, list[DeviceName]]:
    """Return, for each task that has device filters, the partial names of the devices that it may use."""
    return {
        TaskName(job.name, index): list(map(DeviceName.parse, task.device_filters))
        for job in server_def._message.cluster_device_filters.jobs
        for index, task in job.tasks.items()
    }


def device_names(config: cluster_pb2.Config, gpus: int = 0) -> list[str]:
    """Return the devices, such as "CPU:0", that a task offers with this config and this many physical GPUs."""
    counts = {"CPU": config.device_count.get("CPU", 1), "GPU": min(config.device_count.get("GPU", gpus), gpus)}
    return [f"{device_type}:{index}" for device_type, count in counts.items() for index in range(count)]


def listen_address(server_def: ServerDef) -> Address:
    """Return the address that the ServerDef's task binds. The `port` field overrides the cluster's port."""
    task = own_task(server_def)
    listed = addresses(server_def.cluster)
    if task is None or task not in listed:
        raise InvalidArgumentError(
            f"A worker must be one of its cluster's tasks, but this ServerDef names {task or 'no task'}. "
            f"Set job_name and task_index to one of {list(server_def.cluster.as_dict())}."
        )
    return Address(listed[task].host, server_def._message.port or listed[task].port)


def _checked_task(cluster: ClusterSpec, parsed: formats.ParsedConfig) -> tuple[str, int]:
    """Return the job and index of the configured task, after checking that the cluster contains it.

    A client and TensorFlow's evaluator need not be in the cluster.
    """
    job_field, index_field = parsed.task_fields
    job, jobs = parsed.job_name, list(cluster.as_dict())
    index = formats.read_index(parsed.task_index, index_field)
    if job in jobs:
        indices = [task.number for task in addresses(cluster) if task.job == job]
        if index not in indices:
            raise InvalidArgumentError(
                f"{index_field} is {index}, but the tasks of job {job!r} are {fold_numbers(indices) or 'none'}. "
                "Use one of those, or add this task to the cluster."
            )
    elif job != EVALUATOR and (job != "" or index):
        raise InvalidArgumentError(
            f"{job_field} is {job!r}, which is not one of the cluster's jobs {jobs}.{suggest(str(job), jobs)}"
        )
    return job, index


def _check_options(message: cluster_pb2.ServerDef) -> None:
    """Raise InvalidArgumentError if an option is unsupported or out of range."""
    if message.protocol not in ("", "grpc"):
        raise InvalidArgumentError(f"protocol is {message.protocol!r}. Workers speak only 'grpc': write that.")
    if message.replica:
        raise InvalidArgumentError(f"replica is {message.replica}. Every task is replica 0: leave it out.")
    settings = message.default_session_config
    for field, value, least, most in (
        ("port", message.port, 0, 65535),
        ("operation_timeout_in_ms", settings.operation_timeout_in_ms, 0, 10**12),
        ("device_count for CPU", settings.device_count.get("CPU", 1), 1, MAX_CPU_DEVICES),
    ):
        if not least <= value <= most:
            raise InvalidArgumentError(f"{field} is {value}. Use a number from {least} to {most}.")
