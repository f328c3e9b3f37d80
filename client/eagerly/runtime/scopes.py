"""Device scopes: the `with` blocks that change `state.CURRENT`. Each thread and each asyncio task has its own.

A scope says where ops go. While a function is being traced, the scope also holds the trace, which records ops instead
of running them. A symbol, which has a dtype and a shape but no value, then takes the place of each tensor's handle.
"""

from __future__ import annotations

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
from eagerly_core.interrupts import InterruptSafeBlock, exit_method, set_unless_interrupted, update_effect

T = TypeVar("T")

MAX_SCOPES = 10_000

# A scope that is entered again must be the same object, because dispatch keys its cached decisions by scope.
_scope_cache: caches.Cache[tuple[Scope, str, PhysicalDevice | DeviceHandler | None], Scope] = caches.Cache(MAX_SCOPES)
_colocation_cache: caches.Cache[tuple[Scope, PhysicalDevice], Scope] = caches.Cache(MAX_SCOPES)


class Device(str):
    """A device's name, as a string that is also a context manager. Ops in its `with` block run on the device.

    Get one from `eagerly.device`, `Context.devices` or a tensor's `device` attribute.
    """

    _target: PhysicalDevice | DeviceHandler | None = None

    def __enter__(self) -> Self:
        set_unless_interrupted(CURRENT, self._scope_within(CURRENT.get()))
        return self

    # Leaving the block makes the outer scope current, in a way that an interrupt cannot prevent.
    __exit__ = staticmethod(exit_method(update_effect(CURRENT, operator.attrgetter("outer"))))

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)

    def _scope_within(self, outer: Scope) -> Scope:
        return _scope_cache.get((outer, self, self._target)) or self._new_scope(outer)

    def _new_scope(self, outer: Scope) -> Scope:
        """Build the scope for entering this device inside `outer`. Outside a trace, also validate and cache it."""
        epoch, target = caches.epoch(), self._target or CUSTOM_DEVICES.get(DeviceName.parse(self))
        if isinstance(target, PhysicalDevice):
            scope = Scope(target.address, target.topology, outer.trace, outer)
        elif target is not None:
            scope = Scope(outer.request, outer.topology, outer.trace, outer, custom_device=target)
        else:
            scope = Scope(DeviceName.parse(self).within(outer.request), outer.topology, outer.trace, outer)
        if outer.trace is not None:  # The name is completed, and checked, when the function is called.
            return scope
        topology_of(scope).candidates(scope.request)  # This raises if no device matches.
        return _scope_cache.keep((outer, self, self._target), scope, epoch)


def device(name: str | DeviceHandler) -> Device:
    """Return a context manager that places the ops of its `with` block on a device.

    The block applies only to the thread or asyncio task that enters it.

    Args:
        name: A device name, such as "/job:worker/task:1", or a custom device. A partial name is completed from the
            enclosing device scope.

    Returns:
        The name as a `Device`, which can be entered any number of times.

    Raises:
        InvalidArgumentError: The name is malformed. An unknown device raises this error when the block is entered.

    Example:
        ```python
        import eagerly as eg

        with eg.device("/job:localhost/device:CPU:0"):
            x = eg.xp.ones(3)
        ```
    """
    if isinstance(name, Device):
        return name
    if isinstance(name, DeviceHandler):
        return device_at(name)
    DeviceName.parse(name)
    return Device(name)


def device_at(target: PhysicalDevice | DeviceHandler) -> Device:
    """Return a `Device` that is bound to this exact device, so that entering it does not look its name up."""
    bound = Device(target.name)
    bound._target = target
    return bound


def target_of(name: Device) -> PhysicalDevice | DeviceHandler | None:
    """Return the device that `device_at` bound this name to, or None if it is only a name."""
    return name._target


def colocate_with(handle: Any) -> contextlib.AbstractContextManager[Any]:
    """Return a context manager that makes the handle's `colocated_scope` current."""
    return set_temporarily(CURRENT, colocated_scope(handle, CURRENT.get()))


def colocated_scope(handle: Any, outer: Scope) -> Scope:
    """Return the scope inside `outer` that places ops on the device of a handle or, in a trace, of a symbol.

    Data that is still on the client has no device. Ops then go to the enclosing scope, but not to a custom device.
    """
    if outer.trace is not None:
        return Scope(DeviceName(), topology=None, trace=outer.trace, outer=outer, colocate_with=handle)
    target = handle.meta.device
    if target is None:
        return outer.without_custom_device
    scope = _colocation_cache.get((outer, target))
    if scope is None:
        epoch = caches.epoch()
        scope = _colocation_cache.keep((outer, target), device_at(target)._scope_within(outer), epoch)
    return scope


class _TemporaryValue(InterruptSafeBlock, Generic[T]):
    """Sets a context variable for one `with` block, and restores it even if an interrupt arrives."""

    __slots__ = ("_previous", "_value", "_variable")

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value, self._previous = variable, value, variable.get()

    def __enter__(self) -> None:
        set_unless_interrupted(self._variable, self._value)

    def _exit_effect(self) -> Callable[[], object]:
        return functools.partial(self._variable.set, self._previous)


def set_temporarily(variable: ContextVar[T], value: T) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that gives a context variable a value for one `with` block.

    Enter it at once, because it reads the value to restore when it is created.
    """
    return _TemporaryValue(variable, value)
