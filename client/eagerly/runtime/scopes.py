"""Device scopes. Each thread and each asyncio task has its own."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, Self

from eagerly.runtime import caches
from eagerly.runtime.topology import Place, Topology, current_topology
from eagerly_core.cluster.names import DeviceName

if TYPE_CHECKING:
    from eagerly.runtime.operations import Operation

MAX_SCOPES = 10_000


class Recorder(Protocol):
    def record(self, operation: "Operation", inputs: Sequence[Any], scope: "Scope") -> Any: ...

    def note_read(self, value: Any) -> None: ...


class Scope:
    """What has been asked for so far. A scope that is entered again is the same object, which keeps its plans."""

    __slots__ = ("outer", "request", "topology", "trace")

    def __init__(
        self, request: DeviceName, topology: Topology | None, trace: Recorder | None, outer: "Scope | None"
    ) -> None:
        self.request = request
        self.topology = topology  # None follows the current context.
        self.trace = trace
        self.outer = outer


ROOT = Scope(DeviceName(), None, None, None)
CURRENT = ContextVar("eagerly.scope", default=ROOT)

_entered: caches.Cache[tuple[Scope, str, Place | None], Scope] = caches.Cache(MAX_SCOPES)


class Device(str):
    """A device's name. In a `with` statement it places the ops of the block."""

    _place: Place | None = None

    def __enter__(self) -> Self:
        outer = CURRENT.get()
        try:
            CURRENT.set(_entered.get((outer, self, self._place)) or self._new_scope(outer))
        except BaseException:  # After a Ctrl-C here, `__exit__` is not called.
            CURRENT.set(outer)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        CURRENT.set(CURRENT.get().outer or ROOT)

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)

    def _new_scope(self, outer: Scope) -> Scope:
        epoch, place = caches.epoch(), self._place
        if place is not None:
            scope = Scope(place.address, place.topology, outer.trace, outer)
        else:
            scope = Scope(DeviceName.parse(self).within(outer.request), outer.topology, outer.trace, outer)
        if outer.trace is not None:  # The name is completed, and checked, when the function is called.
            return scope
        (scope.topology or current_topology()).candidates(scope.request)
        return _entered.keep((outer, self, place), scope, epoch)


def device(name: str) -> Device:
    """A scope that places this thread's ops, such as `with device("/job:worker/task:1"):`.

    A partial name is completed from the scope around it. An unknown one raises as the scope is entered.
    """
    if isinstance(name, Device):
        return name
    DeviceName.parse(name)
    return Device(name)


def device_at(place: Place) -> Device:
    found = Device(place.name)
    found._place = place
    return found
