"""A cluster as one client sees it: its own name and devices, and the workers that it may use."""

import warnings

from eagerly.contexts.workers import WorkerAddresses
from eagerly.runtime.topology import LOCALHOST, PhysicalDevice, local_devices
from eagerly_core.cluster import server_def as server_defs
from eagerly_core.cluster.names import DeviceName, TaskName
from eagerly_core.cluster.server_def import ServerDef
from eagerly_core.cluster.spec import ClusterSpec, Jobs, addresses, require_known_ports
from eagerly_core.errors import InvalidArgumentError
from eagerly_protos.cluster_pb2 import Config

Cluster = ClusterSpec | ServerDef | Jobs


class ClusterView:
    """The client's own task and the workers that it may use, as derived from the description of a cluster.

    Args:
        cluster: The cluster. Only a `ServerDef` can give the client a task, a configuration or device filters.
        previous: The view that `Context.update` is replacing. The new view keeps its `config` and `filters`, and
            also its `own_task` unless `cluster` is a `ServerDef`.

    Attributes:
        own_task: The client's task in the cluster, or None if the client is only /job:localhost.
        config: The settings for local devices, placement and timeouts.
        filters: TensorFlow's device filters: for each task that has them, the names of the tasks that it may contact.
        workers: The address of each other task that the client's filters allow.
    """

    def __init__(self, cluster: Cluster, previous: "ClusterView | None" = None) -> None:
        server_def = cluster if isinstance(cluster, ServerDef) else ServerDef(cluster, job_name="")
        is_inherited = previous is not None and not isinstance(cluster, ServerDef)
        self.own_task: TaskName | None = (
            previous.own_task if previous and is_inherited else server_defs.own_task(server_def)
        )
        self.config: Config = previous.config if previous else server_defs.config(server_def)
        self.filters: dict[TaskName, list[DeviceName]] = (
            previous.filters if previous else server_defs.device_filters(server_def)
        )
        if previous and server_defs.device_filters(server_def) not in ({}, previous.filters):
            warnings.warn("Device filters are fixed by connect(), so those in this update are ignored.", stacklevel=3)
        require_known_ports(server_def.cluster, self.own_task)
        self.workers: WorkerAddresses = {
            task: address
            for task, address in addresses(server_def.cluster).items()
            if task != self.own_task and self._filters_allow(self.own_task, task)
        }
        if LOCALHOST in self.workers:
            raise InvalidArgumentError(f"{LOCALHOST} is always the client itself. Give that job another name.")

    @property
    def local(self) -> list[PhysicalDevice]:
        """The devices of the client's own process."""
        return local_devices(self.own_task or LOCALHOST, tuple(server_defs.device_names(self.config)))

    def may_communicate(self, first_task: str, second_task: str) -> bool:
        """Return whether the device filters of both tasks allow them to exchange tensors directly."""
        first, second = TaskName.parse(first_task), TaskName.parse(second_task)
        return self._filters_allow(first, second) and self._filters_allow(second, first)

    def _filters_allow(self, viewer: TaskName | None, task: TaskName) -> bool:
        """Return whether the viewer's filters allow it to contact a task. A viewer without filters may contact all."""
        filters = self.filters.get(viewer) if viewer else None
        name = DeviceName(task.job, 0, task.number)
        return not filters or any(
            device_filter._replace(type=None, number=None).matches(name) for device_filter in filters
        )
