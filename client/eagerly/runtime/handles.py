"""Handles, by which the client refers to immutable values on tasks, and the other things that can be operands."""

from typing import Any

import numpy as np

from eagerly.runtime import caches
from eagerly.runtime.scopes import Device, device_at
from eagerly.runtime.state import CURRENT, DeviceHandler
from eagerly.runtime.topology import PhysicalDevice
from eagerly.streams.buffer import RemoteRef, next_id
from eagerly.streams.stream import Stream
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.specs import DTYPE_NAMES, Spec, category, checked_spec

MAX_METAS = 20_000


class TensorMeta:
    """Everything that dispatch needs to know about an operand in order to plan an op.

    Instances hash by identity, which makes them cheap cache keys. Get them from `meta_of`, so that equal ones are
    shared.

    Attributes:
        spec: The dtype and shape.
        device: The device that holds the value, or None if the value is on no device yet.
        is_resource: Whether the value belongs to a variable. Placement prefers the device of such an operand.
        is_shared: Whether another library also holds the value's memory, and so may change it between two ops.
    """

    __slots__ = ("device", "is_resource", "is_shared", "spec")

    def __init__(self, spec: Spec, device: PhysicalDevice | None, is_resource: bool, is_shared: bool = False) -> None:
        self.spec = spec
        self.device = device
        self.is_resource = is_resource
        self.is_shared = is_shared


_metas: caches.Cache[tuple[Spec, PhysicalDevice | None, bool, bool], TensorMeta] = caches.Cache(MAX_METAS)


def meta_of(
    spec: Spec, device: PhysicalDevice | None, is_resource: bool = False, is_shared: bool = False
) -> TensorMeta:
    """Return the cached `TensorMeta` with these fields, creating it if necessary."""
    key = spec, device, is_resource, is_shared
    return _metas.get(key) or _metas.keep(key, TensorMeta(*key), caches.epoch())


class Handle(RemoteRef):
    """A reference to an immutable value on a task. The task frees the value when the handle is finalized.

    Attributes:
        meta: The value's dtype, shape and device.
        stream: The stream of the task that holds the value.
        mirrors: The value's copies on other tasks, by stream, or None if there are none.
    """

    __slots__ = ("meta", "mirrors", "stream")

    def __init__(self, meta: TensorMeta, stream: Stream) -> None:
        self.initialise(meta, stream)

    def initialise(self, meta: TensorMeta, stream: Stream) -> None:
        """Do the work of `__init__`. Compiled code can call this as a C function."""
        self._allocate(stream)
        self.meta = meta
        self.stream = stream
        self.mirrors: dict[Stream, Handle] | None = None


class HostArray:
    """A private copy of the user's data, which is uploaded to each task that needs it.

    Attributes:
        array: The data, as a C-ordered NumPy array.
        meta: The data's dtype and shape, with no device.
        mirrors: The uploaded copies, by stream, or None if there are none.
    """

    __slots__ = ("array", "meta", "mirrors")

    def __init__(self, data: Any, dtype: Any = None) -> None:
        try:
            array = np.array(data, dtype, order="C")
        except (ValueError, TypeError, OverflowError) as error:
            reraise_if_from_signal_handler(error)
            error_class = InvalidTypeError if isinstance(error, TypeError) else InvalidArgumentError
            raise error_class(f"Cannot make a tensor from this {type(data).__name__}: {error}") from error
        if category(array.dtype) not in "biufc":
            raise InvalidTypeError(
                f"Cannot make a tensor from this {type(data).__name__}, whose dtype would be {array.dtype}. "
                "A tensor holds booleans or numbers."
            )
        spec = (
            checked_spec(array.dtype, array.shape) if array.dtype not in DTYPE_NAMES else Spec(array.dtype, array.shape)
        )
        self.array = array.astype(spec.dtype, copy=False)
        self.meta = meta_of(spec, None)
        self.mirrors: dict[Stream, Handle] | None = None


class CustomHandle:
    """Takes the place of a `Handle` for a value on a custom device.

    Attributes:
        id: A unique number, from the same sequence as the ids of handles.
        meta: The value's dtype and shape.
        owner: The custom device.
        payload: The device's own representation of the value, which dispatch never inspects.
        trace: The trace in which the value was made, if any.
        body: The function, branch or loop body that the trace was recording at that time, if any.
    """

    __slots__ = ("body", "id", "meta", "owner", "payload", "trace")

    def __init__(self, meta: TensorMeta, owner: DeviceHandler, payload: Any) -> None:
        self.id = next_id()
        self.meta = meta
        self.owner = owner
        self.payload = payload
        self.trace = CURRENT.get().trace
        self.body = getattr(self.trace, "body", None)

    def locate(self) -> Device:
        """Return the device that holds the value."""
        return device_at(self.owner)
