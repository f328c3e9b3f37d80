"""Device scopes. Each thread and each asyncio task has its own."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from eagerly.runtime import caches
from eagerly.runtime.topology import Place, Topology, current_topology
from eagerly_core.cluster.names import DeviceName

if TYPE_CHECKING:
    from eagerly.runtime.operations import Operation

T = TypeVar("T")

MAX_SCOPES = 10_000


class Recorder(Protocol):
    def record(self, operation: "Operation", operands: Sequence[Any], scope: "Scope") -> Any: ...

    def symbol_for(self, value: Any, handle: Any) -> Any: ...

    def note_read(self, value: Any) -> None: ...


class Tape(Protocol):
    def _watches(self, handle: Any) -> bool: ...

    def _record_read(self, handle: Any, data: Any, is_ufunc_result: bool) -> None: ...

    def _record(self, operation: "Operation", operands: Sequence[Any], result: Any) -> None: ...


class Executor(Protocol):
    """A custom device."""

    @property
    def name(self) -> str: ...

    def _route(self, operation: "Operation", operands: Sequence[Any], scope: "Scope") -> Any: ...

    def _export(self, wrapped: Any) -> Any: ...


class Scope:
    """What has been asked for so far. A scope that is entered again is the same object, which keeps its plans."""

    __slots__ = ("beside", "custom", "intercepts", "outer", "request", "topology", "trace")

    def __init__(
        self,
        request: DeviceName,
        topology: Topology | None,
        trace: Recorder | None,
        outer: "Scope | None",
        custom: Executor | None = None,
        beside: Any = None,
    ) -> None:
        self.request = request
        self.topology = topology  # None follows the current context.
        self.trace = trace
        self.outer = outer
        self.custom = custom
        self.beside = beside  # In a trace, a symbol on whose device ops run, wherever that will be.
        self.intercepts = trace is not None or custom is not None

    @property
    def physical(self) -> "Scope":
        """The nearest that is no custom device's."""
        return self.outer.physical if self.custom and self.outer else self


ROOT = Scope(DeviceName(), None, None, None)
CURRENT = ContextVar("eagerly.scope", default=ROOT)
TAPES: ContextVar[tuple[Tape, ...]] = ContextVar("eagerly.tapes", default=())
CUSTOM_DEVICES = weakref.WeakValueDictionary[DeviceName, Executor]()

_entered: caches.Cache[tuple[Scope, str, Place | Executor | None], Scope] = caches.Cache(MAX_SCOPES)


class Device(str):
    """A device's name. In a `with` statement it places the ops of the block."""

    _target: Place | Executor | None = None

    def __enter__(self) -> Self:
        outer = CURRENT.get()
        try:
            CURRENT.set(_entered.get((outer, self, self._target)) or self._new_scope(outer))
        except BaseException:  # After a Ctrl-C here, `__exit__` is not called.
            CURRENT.set(outer)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        CURRENT.set(CURRENT.get().outer or ROOT)

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)

    def _new_scope(self, outer: Scope) -> Scope:
        epoch, target = caches.epoch(), self._target or CUSTOM_DEVICES.get(DeviceName.parse(self))
        if isinstance(target, Place):
            scope = Scope(target.address, target.topology, outer.trace, outer)
        elif target is not None:
            scope = Scope(outer.request, outer.topology, outer.trace, outer, custom=target)
        else:
            scope = Scope(DeviceName.parse(self).within(outer.request), outer.topology, outer.trace, outer)
        if outer.trace is not None:  # The name is completed, and checked, when the function is called.
            return scope
        (scope.topology or current_topology()).candidates(scope.request)
        return _entered.keep((outer, self, self._target), scope, epoch)


def device(name: str | Executor) -> Device:
    """A scope that places this thread's ops, such as `with device("/job:worker/task:1"):`.

    A partial name is completed from the scope around it. An unknown one raises as the scope is entered.
    """
    if isinstance(name, Device):
        return name
    if not isinstance(name, str) and hasattr(name, "_route"):
        return device_at(name)
    DeviceName.parse(name)  # type: ignore[arg-type]
    return Device(name)


def device_at(target: Place | Executor) -> Device:
    found = Device(target.name)
    found._target = target
    return found


def beside(handle: Any) -> contextlib.AbstractContextManager[Any]:
    """Places ops on the device of a handle or, in a trace, of a symbol."""
    outer = CURRENT.get()
    if outer.trace is not None:
        return setting(CURRENT, Scope(DeviceName(), None, outer.trace, outer, beside=handle))
    return device_at(handle.kind.place) if handle.kind.place else setting(CURRENT, outer.physical)


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
