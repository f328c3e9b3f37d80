"""The devices that a context offers, the look-up of devices by name, and the choice of the current context.

A context is a client's connection to a cluster, and its `Topology` holds its devices. A stream is the ordered queue of
instructions to one task. A task is *lost* when its stream has failed for good.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from eagerly.runtime import caches
from eagerly.runtime.state import CURRENT, OPEN_TOPOLOGIES, Scope
from eagerly.streams.local import local_stream
from eagerly.streams.stream import Stream
from eagerly_core.cluster.names import DeviceName, TaskName, fold_tasks
from eagerly_core.errors import InvalidArgumentError, suggest

LOCALHOST = TaskName("localhost", 0)


@dataclass(frozen=True, eq=False)
class PhysicalDevice:
    """A CPU or GPU on a task, as opposed to a custom device.

    Attributes:
        name: The device's full name.
        stream: The stream of the device's task.
        topology: The topology of the context that reaches the device. It is None for a local device, which outlives
            every context.
    """

    name: DeviceName
    stream: Stream
    topology: "Topology | None"

    @property
    def address(self) -> DeviceName:
        """The name that finds this device in any context. For a local device, that is its name in /job:localhost."""
        return self.name if self.topology else self.name._replace(job=LOCALHOST.job, task=LOCALHOST.number)

    def matches(self, request: DeviceName) -> bool:
        """Return whether a possibly partial name matches this device's name or its `address`."""
        return request.matches(self.name) or request.matches(self.address)


@dataclass(eq=False)
class Topology:
    """The devices of one context, and the context's settings for placing and running ops.

    Attributes:
        local: The devices of the client's own process.
        remote: The devices of the workers. When they change, the list is replaced, so readers need no lock.
        is_sync: Whether each op waits for its result.
        is_explicit: Whether an op refuses inputs from another task, instead of copying them.
        is_soft: Whether a request for a device that a task lacks falls back to the task's other devices.
        logs_placement: Whether each placement decision is logged.
        is_closed: Whether the context has been closed.
        refresh: Brings `remote` up to date before a worker is looked up. See `Workers.refresh`.
        key: The key of this topology in `OPEN_TOPOLOGIES`.
    """

    local: list[PhysicalDevice]
    remote: list[PhysicalDevice] = field(default_factory=list)
    is_sync: bool = False
    is_explicit: bool = False
    is_soft: bool = False
    logs_placement: bool = False
    is_closed: bool = False
    refresh: Callable[[DeviceName, bool], None] = lambda *_: None
    key: int = field(default_factory=itertools.count(1).__next__)

    def candidates(self, request: DeviceName, *, for_use: bool = False) -> list[PhysicalDevice]:
        """Return the devices that match a name, of which there is at least one.

        Args:
            request: A possibly partial name. If it has no job and no task, only local devices match.
            for_use: Whether an op is about to run on the device. If so, reconnect to lost tasks when no matching task
                is connected, and leave out the devices of lost tasks unless there are no others.

        Raises:
            InvalidArgumentError: No device matches.
        """
        is_local = request.job is None and request.task is None
        if not is_local and not any(device.matches(request) for device in self.local):
            self.refresh(request, for_use)
        devices = self.local if is_local else self.local + self.remote
        matches = [device for device in devices if device.matches(request)]
        if not matches and self.is_soft:
            matches = [device for device in devices if device.matches(request._replace(type=None, number=None))]
        if not matches:
            raise InvalidArgumentError(
                f"Unknown device {str(request)!r}. {self._unknown_device_hint(request, devices)}"
            )
        return [device for device in matches if not (for_use and device.stream.failure)] or matches

    def _unknown_device_hint(self, request: DeviceName, searched: list[PhysicalDevice]) -> str:
        """Return a sentence that tells the user which devices or tasks exist."""
        if on_task := [device for device in searched if device.matches(request._replace(type=None, number=None))]:
            devices = dict.fromkeys(f"{device.name.type}:{device.name.number}" for device in on_task)
            return f"The devices there are {', '.join(devices)}."
        if not self.remote:
            return "No worker is connected: call eagerly.connect() first."
        names = [device.name for device in self.local + self.remote]
        jobs = {str(name.job) for name in names}
        suggestion = "" if request.job in jobs else suggest(request.job or "", jobs)
        return f"The tasks are {fold_tasks({f'/job:{name.job}/task:{name.task}' for name in names})}.{suggestion}"


def devices_of(
    task: TaskName, devices: Iterable[str], stream: Stream, topology: Topology | None
) -> list[PhysicalDevice]:
    """Return a `PhysicalDevice` for each of a task's devices, which are given by short names such as "CPU:0"."""
    task_name = DeviceName(task.job, 0, task.number)
    return [
        PhysicalDevice(DeviceName.parse(f"device:{device}").within(task_name), stream, topology) for device in devices
    ]


@functools.cache
def local_devices(task: TaskName, devices: tuple[str, ...]) -> list[PhysicalDevice]:
    """Return the devices of this process, named as devices of `task`. Equal arguments give the same objects."""
    return devices_of(task, devices, local_stream(), topology=None)


@functools.cache
def _local_only_topology() -> Topology:
    """Return the topology that applies while no context is open."""
    return Topology(local_devices(LOCALHOST, ("CPU:0",)))


def topology_of(scope: Scope) -> Topology:
    """Return the topology of the device that a scope is bound to, or else that of the scope's current context."""
    return scope.topology or _current_among(scope.contexts)


def current_topology() -> Topology:
    """Return the topology of this thread's current context, or one with only the local CPU if none is open."""
    return _current_among(CURRENT.get().contexts)


def _current_among(entered: tuple[int, ...]) -> Topology:
    """Return the topology of the last entered context that is still open, or else of the latest open context."""
    topologies: dict[int, Topology] = OPEN_TOPOLOGIES.copy()  # Another thread may open or close a context meanwhile.
    for key in reversed([*topologies, *entered]):
        if key in topologies:
            return topologies[key]
    return _local_only_topology()


def is_connected() -> bool:
    """Return whether any context is open in this process."""
    return bool(OPEN_TOPOLOGIES)


def push(topology: Topology) -> None:
    """Record that a context is open. It becomes current in this thread, and in those that have entered no other."""
    caches.clear_all(functools.partial(OPEN_TOPOLOGIES.__setitem__, topology.key, topology))
    make_current(topology)


def make_current(topology: Topology) -> None:
    """Make a context current for this thread or asyncio task, until it is closed or another is made current."""
    scope = CURRENT.get()
    if scope.contexts[-1:] != (topology.key,):
        others = [key for key in scope.contexts if key in OPEN_TOPOLOGIES and key != topology.key]
        CURRENT.set(scope.with_contexts((*others, topology.key)))


def remove(topology: Topology) -> None:
    """Record that a context is closed, so that it is current in no thread. Calling this again is harmless."""
    caches.clear_all(functools.partial(OPEN_TOPOLOGIES.pop, topology.key, None))
