"""A worker's limit on the bytes in tensors, shared by all of its clients. With no limit, none of this runs."""

import functools
import re
import threading
import weakref
from typing import Any

import numpy as np

from eagerly_core.errors import InvalidArgumentError, ResourceExhaustedError
from eagerly_core.ops.op import Attributes, EffectKind, Kernel, Op
from eagerly_core.ops.specs import Array, DType, Shape, Spec
from eagerly_server.backends.base import Backend

ARRIVING_BYTES = 256 << 20
"""Tensors that are arriving from other tasks may exceed the limit by this much.

They can arrive before the engine has reached the earlier instructions that free memory for them.
"""


class Account:
    """Counts the bytes of arrays for as long as they live.

    The engines of all clients and the I/O thread share an account. Its lock guards the counts, and is never held
    across a kernel or a wait.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._used_bytes = 0
        self._arrays: dict[int, tuple[weakref.ref[Any], int]] = {}  # Each array and its bytes, keyed by its `id()`.
        self._lock = threading.RLock()  # A garbage collection can call `forget` while this thread holds it.

    def reserve(self, size_bytes: int) -> None:
        """Count bytes that are about to be allocated, or raise ResourceExhaustedError if they exceed the limit."""
        with self._lock:
            if size_bytes > 0 and self._used_bytes + size_bytes > self.limit_bytes:
                raise ResourceExhaustedError(
                    f"it needs {size_bytes:,} bytes, and {self._used_bytes:,} of the worker's memory_limit of "
                    f"{self.limit_bytes:,} are in use. Drop tensors, or raise the limit"
                )
            self._used_bytes += size_bytes

    def charge(self, owners: list[Any], reserved_bytes: int = 0) -> None:
        """Replace a reservation by these arrays, which own their memory. An array is counted only once."""
        with self._lock:
            self.reserve(-reserved_bytes)
            for owner in owners:
                if (key := id(owner)) not in self._arrays:
                    size_bytes = _held_bytes(owner)
                    self.reserve(size_bytes)
                    self._arrays[key] = weakref.ref(owner, functools.partial(self.forget, key)), size_bytes

    def forget(self, key: int, _: object = None) -> None:
        """Stop counting the array with this id. This is also the callback of the array's weak reference."""
        with self._lock:
            self._used_bytes -= self._arrays.pop(key, (None, 0))[1]


class Budget:
    """Enforces `memory_limit` on the results of kernels and on arriving transfers. Any thread may use it."""

    def __init__(self, limit_bytes: int, backend: Backend) -> None:
        self._backend = backend
        self.limit_bytes = limit_bytes
        self._stored = Account(limit_bytes)
        self._arriving = Account(limit_bytes + ARRIVING_BYTES)

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        """Return an empty array for an arriving transfer. The engine calls `accept` when it receives the array."""
        # Reserving in an empty account raises if this tensor alone exceeds the limit.
        Account(self.limit_bytes).reserve(Spec(dtype, shape).size_bytes)
        array = np.empty(shape, dtype)  # It takes no memory until it is filled.
        self._arriving.charge([array])
        return array

    def accept(self, array: Array, adopted: Any) -> None:
        """Count a received array, now in the backend's form `adopted`, as stored instead of arriving."""
        self._arriving.forget(id(array))
        self._stored.charge(self._backend.owners(adopted))

    def check_room(self, size_bytes: int) -> None:
        """Raise ResourceExhaustedError unless this many more bytes would fit in the limit now."""
        self._stored.reserve(size_bytes)
        self._stored.reserve(-size_bytes)

    def guard(self, op: Op, kernel: Kernel, attributes: Attributes) -> Kernel:
        """Return a kernel that refuses a result that would exceed the limit, before allocating any of it."""
        infer = self._backend.inference(op, attributes)
        allocates_nothing = op.is_view or op.effect_kind is EffectKind.VARIABLE

        def guarded(*operands: Any) -> Any:
            reserved_bytes, result = 0 if allocates_nothing else infer(operands).size_bytes, None
            if op.name == "nonzero":  # Of the results whose size depends on data, only this can dwarf its input.
                reserved_bytes *= int(np.count_nonzero(self._backend.to_host(operands[0])))
            self._stored.reserve(reserved_bytes)
            try:
                result = kernel(*operands)
                # A broadcast view has little memory of its own. An op that counts as a view, such as a reshape, could
                # later expand it with no reservation, so it is expanded and charged now.
                if op.name == "broadcast_to":
                    result = self._backend.copy(result)
            finally:
                self._stored.charge(self._backend.owners(result), reserved_bytes)
            return result

        return guarded


def _held_bytes(array: Any) -> int:
    """Return the size of an array. An array of byte strings holds only pointers, so their text is added."""
    holds_strings = isinstance(array, np.ndarray) and array.dtype.hasobject
    return int(array.nbytes) + (sum(map(len, array.flat)) if holds_strings else 0)


def parse_size(size: int | str) -> int:
    """Return the bytes in a `memory_limit`, which is a number or a string such as '8GiB'."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]*)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    size_bytes = match and float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if not size_bytes or not 1 <= size_bytes < 2**63:
        raise InvalidArgumentError(f"memory_limit is {size!r}. Give a number of bytes, or a size like '8GiB'.")
    return int(size_bytes)
