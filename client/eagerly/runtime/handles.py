"""Handles: the client's names for immutable values on tasks."""

from typing import Any

import numpy as np

from eagerly.runtime import caches
from eagerly.runtime.scopes import Device, device_at
from eagerly.runtime.state import CURRENT, Executor
from eagerly.runtime.topology import Place
from eagerly.streams.stream import Lease, Stream, next_id
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import reraise_interrupt
from eagerly_core.ops.specs import DTYPE_NAMES, Spec, category, checked_spec

MAX_KINDS = 20_000


class Kind:
    """All that dispatch needs to know of an operand. It hashes by identity, so equal ones are shared where they can be.

    `place` is None for what is on no device yet. An anchored value is a variable's, and draws unplaced ops to it.
    A shared one is in memory that another library has too, and may change between two ops.
    """

    __slots__ = ("is_anchored", "is_shared", "place", "spec")

    def __init__(self, spec: Spec, place: Place | None, is_anchored: bool, is_shared: bool = False) -> None:
        self.spec = spec
        self.place = place
        self.is_anchored = is_anchored
        self.is_shared = is_shared


_kinds: caches.Cache[tuple[Spec, Place | None, bool, bool], Kind] = caches.Cache(MAX_KINDS)


def kind_of(spec: Spec, place: Place | None, is_anchored: bool = False, is_shared: bool = False) -> Kind:
    key = spec, place, is_anchored, is_shared
    return _kinds.get(key) or _kinds.keep(key, Kind(*key), caches.epoch())


class Handle(Lease):
    __slots__ = ("kind", "mirrors", "stream")

    def __init__(self, kind: Kind, stream: Stream) -> None:
        Lease.__init__(self, stream)
        self.kind = kind
        self.stream = stream
        self.mirrors: dict[Stream, Handle] | None = None


class Snapshot:
    """A copy of the user's own data, to be uploaded to wherever it is needed."""

    __slots__ = ("array", "kind", "mirrors")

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
        self.kind = kind_of(spec, None)
        self.mirrors: dict[Stream, Handle] | None = None


class Wrapped:
    """Stands where a handle would, for a value on a custom device. The payload is that device's own affair."""

    __slots__ = ("body", "id", "kind", "owner", "payload", "trace")

    def __init__(self, kind: Kind, owner: Executor, payload: Any) -> None:
        self.id = next_id()
        self.kind = kind
        self.owner = owner
        self.payload = payload
        self.trace = CURRENT.get().trace
        self.body = getattr(self.trace, "body", None)

    def locate(self) -> Device:
        return device_at(self.owner)
