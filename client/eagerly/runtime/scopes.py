"""Device scopes: the `with` blocks that change `state.CURRENT`. Each thread and each asyncio task has its own."""

import contextlib
import functools
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, Self, TypeVar

from eagerly.runtime import caches
from eagerly.runtime.state import CURRENT, CUSTOM_DEVICES, DeviceHandler, Scope
from eagerly.runtime.topology import PhysicalDevice, topology_of
from eagerly_core.cluster.names import DeviceName
from eagerly_core.interrupts import InterruptSafeBlock, exit_method, set_or_restore, update_effect

T = TypeVar("T")

MAX_SCOPES = 10_000

# A scope that is entered again must be the same object, because plans are cached by scope.
_scope_cache: caches.Cache[tuple[Scope, str, PhysicalDevice | DeviceHandler | None], Scope] = caches.Cache(MAX_SCOPES)


class Device(str):
    """A device's name. In a `with` statement it places the ops of the block."""

    _target: PhysicalDevice | DeviceHandler | None = None

    def __enter__(self) -> Self:
        outer = CURRENT.get()
        set_or_restore(CURRENT, _scope_cache.get((outer, self, self._target)) or self._new_scope(outer))
        return self

    __exit__ = staticmethod(exit_method(update_effect(CURRENT, operator.attrgetter("outer"))))

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)

    def _new_scope(self, outer: Scope) -> Scope:
        epoch, target = caches.epoch(), self._target or CUSTOM_DEVICES.get(DeviceName.parse(self))
        if isinstance(target, PhysicalDevice):
            scope = Scope(target.address, target.topology, outer.trace, outer)
        elif target is not None:
            scope = Scope(outer.request, outer.topology, outer.trace, outer, custom=target)
        else:
            scope = Scope(DeviceName.parse(self).within(outer.request), outer.topology, outer.trace, outer)
        if outer.trace is not None:  # The name is completed, and checked, when the function is called.
            return scope
        topology_of(scope).candidates(scope.request)
        return _scope_cache.keep((outer, self, self._target), scope, epoch)


def device(name: str | DeviceHandler) -> Device:
    """A scope that places this thread's ops, such as `with device("/job:worker/task:1"):`.

    A partial name is completed from the scope around it. An unknown one raises as the scope is entered.
    """
    if isinstance(name, Device):
        return name
    if isinstance(name, DeviceHandler):
        return device_at(name)
    DeviceName.parse(name)
    return Device(name)


def device_at(target: PhysicalDevice | DeviceHandler) -> Device:
    bound = Device(target.name)
    bound._target = target
    return bound


def target_of(scope: Device) -> PhysicalDevice | DeviceHandler | None:
    """Return the device that `device_at` bound the scope to, or None if the scope is only a name."""
    return scope._target


def colocate_with(handle: Any) -> contextlib.AbstractContextManager[Any]:
    """Places ops on the device of a handle or, in a trace, of a symbol."""
    outer = CURRENT.get()
    if outer.trace is not None:
        return set_temporarily(CURRENT, Scope(DeviceName(), None, outer.trace, outer, colocate_with=handle))
    return device_at(handle.meta.device) if handle.meta.device else set_temporarily(CURRENT, outer.physical)


class _TemporaryValue(InterruptSafeBlock, Generic[T]):
    __slots__ = ("_previous", "_value", "_variable")

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value, self._previous = variable, value, variable.get()

    def __enter__(self) -> None:
        set_or_restore(self._variable, self._value)

    def _exit_effect(self) -> Callable[[], object]:
        return functools.partial(self._variable.set, self._previous)


def set_temporarily(variable: ContextVar[T], value: T) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that gives a context variable a value for one `with` block. Enter it at once."""
    return _TemporaryValue(variable, value)
