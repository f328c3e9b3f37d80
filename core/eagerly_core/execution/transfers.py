"""Tensors cut into chunks for a link, and put together again. A transfer delivers a value or a failure."""

import functools
import math
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from eagerly_core import errors
from eagerly_core.error_wire import encode_error
from eagerly_core.ops.specs import DTYPE_NAMES, DTYPES, Array, DType, Shape
from eagerly_protos.worker_pb2 import Chunk, Failure, Frame, Header, Stats

CHUNK_BYTES = 1 << 20

Key = tuple[int, int]
"""The function call that a transfer belongs to, or 0, and its id."""
Delivery = Array | Failure | Stats


def new_failure(error: errors.EagerlyError, site: int = 0) -> Failure:
    return Failure(id=secrets.randbits(64), error=encode_error(error), site=site)


def frames_for(key: Key, value: Delivery) -> bytes | Iterator[bytes]:
    """What to put in an outbox. An array must not change until it has been sent."""
    call, number = key
    if isinstance(value, Failure):
        return _frame(call=call, id=number, failure=value)
    if isinstance(value, Stats):
        return _frame(call=call, id=number, stats=value)
    header = header_for(value.dtype, value.shape)
    if value.nbytes <= CHUNK_BYTES:
        return _frame(call=call, id=number, tensor=header, data=value.tobytes())
    data = _bytes_of(np.ascontiguousarray(value))
    return (
        _frame(call=call, id=number, tensor=None if at else header, data=bytes(data[at : at + CHUNK_BYTES]))
        for at in range(0, len(data), CHUNK_BYTES)
    )


class Inbox:
    """Assembles the chunks of one link, which carries one long transfer at a time.

    Raises InvalidArgumentError for chunks that make no sense. `allocate` may refuse, with MemoryError.
    """

    def __init__(
        self, on_delivery: Callable[[Key, Delivery], object], allocate: Callable[[Shape, DType], Array] = np.empty
    ) -> None:
        self._on_delivery = on_delivery
        self._allocate = allocate
        self._key: Key | None = None
        self._array: Array | None = None  # None while the rest of a refused tensor is passed over.
        self._missing_bytes = 0

    def take(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            key, start = (chunk.call, chunk.id), chunk.WhichOneof("start")
            try:
                if start == "tensor":
                    self._begin(key, chunk.tensor, chunk.data)
                elif start is None:
                    self._fill(key, chunk.data)
                else:
                    self._on_delivery(key, getattr(chunk, start))
            except (KeyError, ValueError, OverflowError):
                raise errors.InvalidArgumentError(
                    f"The tensor {chunk.id} has an unknown dtype, no header, or a shape that disagrees with its bytes"
                ) from None

    def _begin(self, key: Key, header: Header, data: bytes) -> None:
        shape, dtype = tuple(header.shape[:]), DTYPES[header.dtype]
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes == len(data):
            self._on_delivery(key, np.ndarray(shape, dtype, bytearray(data)))
            return
        if self._key is not None or len(data) != CHUNK_BYTES:
            raise ValueError
        self._key, self._missing_bytes = key, size_bytes
        try:
            self._array = self._allocate(shape, dtype)
        except MemoryError as error:
            self._on_delivery(key, new_failure(errors.ResourceExhaustedError(f"Cannot receive a tensor: {error}")))
        self._fill(key, data)

    def _fill(self, key: Key, data: bytes) -> None:
        if key != self._key or len(data) != min(self._missing_bytes, CHUNK_BYTES):
            raise ValueError
        array = self._array
        if array is not None:
            _bytes_of(array)[-self._missing_bytes :][: len(data)] = data
        self._missing_bytes -= len(data)
        if not self._missing_bytes:
            self._key = self._array = None
            if array is not None:
                self._on_delivery(key, array)


def _bytes_of(array: Array) -> memoryview:
    return array.ravel().view(np.uint8).data


@functools.lru_cache(1024)
def header_for(dtype: DType, shape: Shape) -> Header:
    return Header(dtype=DTYPE_NAMES[dtype], shape=shape)


def _frame(**chunk: Any) -> bytes:
    frame = Frame()
    frame.chunks.add(**chunk)
    return frame.SerializeToString()
