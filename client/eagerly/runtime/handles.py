"""Handles: the client's names for immutable values on tasks."""

from typing import Any

import numpy as np

from eagerly.runtime import caches
from eagerly.runtime.scopes import Device, device_at
from eagerly.runtime.state import CURRENT, DeviceHandler
from eagerly.runtime.topology import PhysicalDevice
from eagerly.streams.stream import RemoteRef, Stream, next_id
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import reraise_interrupt
from eagerly_core.ops.specs import DTYPE_NAMES, Spec, category, checked_spec

MAX_METAS = 20_000


class TensorMeta:
    """All that dispatch needs to know of an operand. It hashes by identity, so equal ones are shared where they can be.

    `device` is None for what is on no device yet. An anchored value is a variable's, and draws unplaced ops to it.
    A shared one is in memory that another library has too, and may change between two ops.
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
    key = spec, device, is_resource, is_shared
    return _metas.get(key) or _metas.keep(key, TensorMeta(*key), caches.epoch())


class Handle(RemoteRef):
    __slots__ = ("meta", "mirrors", "stream")

    def __init__(self, meta: TensorMeta, stream: Stream) -> None:
        RemoteRef.__init__(self, stream)
        self.meta = meta
        self.stream = stream
        self.mirrors: dict[Stream, Handle] | None = None


class HostArray:
    """A copy of the user's own data, to be uploaded to wherever it is needed."""

    __slots__ = ("array", "meta", "mirrors")

    def __init__(self, data: Any, dtype: Any = None) -> None:
        try:
            array = np.array(data, dtype, order="C")
        except (ValueError, TypeError, OverflowError) as error:
            reraise_interrupt(error)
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
    """Stands where a handle would, for a value on a custom device. The payload is that device's own affair."""

    __slots__ = ("body", "id", "meta", "owner", "payload", "trace")

    def __init__(self, meta: TensorMeta, owner: DeviceHandler, payload: Any) -> None:
        self.id = next_id()
        self.meta = meta
        self.owner = owner
        self.payload = payload
        self.trace = CURRENT.get().trace
        self.body = getattr(self.trace, "body", None)

    def locate(self) -> Device:
        return device_at(self.owner)
