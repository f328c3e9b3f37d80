"""Tensors cut into chunks for a link, and put together again. A transfer delivers a value or a failure."""

import functools
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly_core import errors
from eagerly_core.error_wire import encode_error
from eagerly_core.network.wires import Payload
from eagerly_core.ops.specs import DTYPE_NAMES, DTYPES, Array, DType, Shape
from eagerly_protos.worker_pb2 import Chunk, Failure, Frame, Header, Stats

CHUNK_BYTES = 1 << 20
INLINE_BYTES = 256 << 10
"""Up to here, a copy into the frame costs less than a thread to send it from where it lies."""
WANTS_ACKNOWLEDGEMENT = Frame(wants_acknowledgement=True).SerializeToString()

Key = tuple[int, int]
"""The function call that a transfer belongs to, or 0, and its id."""
Delivery = Array | Failure | Stats


def new_failure(error: errors.EagerlyError, site: int = 0) -> Failure:
    return Failure(id=secrets.randbits(64), error=encode_error(error), site=site)


class Piece(NamedTuple):
    """One chunk of a long transfer."""

    head: bytes
    payload: memoryview

    def joined(self) -> bytes:
        frame = Frame.FromString(self.head)
        for chunk in frame.chunks:
            chunk.data = bytes(self.payload)
        return frame.SerializeToString()


def frames_for(key: Key, value: Delivery) -> bytes | Iterator[Piece]:
    """What to put in an outbox. An array must not change while anything holds it."""
    call, number = key
    if isinstance(value, Failure):
        return _frame(call=call, id=number, failure=value)
    if isinstance(value, Stats):
        return _frame(call=call, id=number, stats=value)
    header = header_for(value.dtype, value.shape)
    if value.nbytes <= INLINE_BYTES:
        return _frame(call=call, id=number, tensor=header, data=value.tobytes())
    return _pieces(call, number, header, _bytes_of(np.ascontiguousarray(value)))


def _pieces(call: int, number: int, header: Header, data: memoryview) -> Iterator[Piece]:
    """What is kept of each for resuming is a view of the tensor, so the last asks to be acknowledged."""
    for at in range(0, len(data), CHUNK_BYTES):
        head = _frame(call=call, id=number, tensor=None if at else header)
        is_last = at + CHUNK_BYTES >= len(data)
        yield Piece(head + WANTS_ACKNOWLEDGEMENT * is_last, data[at : at + CHUNK_BYTES])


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

    def take(self, chunks: Sequence[Chunk], payload: Payload | None) -> None:
        if payload is not None and (len(chunks) != 1 or chunks[0].WhichOneof("start") not in ("tensor", None)):
            raise errors.InvalidArgumentError("A payload belongs to a frame with one chunk of a tensor")
        for chunk in chunks:
            key, start = (chunk.call, chunk.id), chunk.WhichOneof("start")
            try:
                if start == "tensor":
                    self._begin(key, chunk.tensor, payload or chunk.data)
                elif start is None:
                    self._fill(key, payload or chunk.data)
                else:
                    self._on_delivery(key, getattr(chunk, start))
            except (KeyError, ValueError, OverflowError):
                raise errors.InvalidArgumentError(
                    f"The tensor {chunk.id} has an unknown dtype, no header, or a shape that disagrees with its bytes"
                ) from None

    def _begin(self, key: Key, header: Header, data: bytes | Payload) -> None:
        shape, dtype = tuple(header.shape[:]), DTYPES[header.dtype]
        size_bytes = math.prod(shape) * dtype.itemsize
        if isinstance(data, bytes) and size_bytes == len(data):
            if key == self._key:  # It broke off on the other kind of link.
                self._key = self._array = None
            self._on_delivery(key, np.ndarray(shape, dtype, bytearray(data)))
            return
        if self._key not in (None, key) or _size_of(data) != min(size_bytes, CHUNK_BYTES):
            raise ValueError
        if self._key is None:  # Else its first payload broke off, and this is the second try.
            self._key, self._missing_bytes = key, size_bytes
            try:
                self._array = self._allocate(shape, dtype)
            except MemoryError as error:
                self._on_delivery(key, new_failure(errors.ResourceExhaustedError(f"Cannot receive a tensor: {error}")))
        self._fill(key, data)

    def _fill(self, key: Key, data: bytes | Payload) -> None:
        size_bytes, array = _size_of(data), self._array
        if key != self._key or size_bytes != min(self._missing_bytes, CHUNK_BYTES):
            raise ValueError
        room = (
            memoryview(bytearray(size_bytes))
            if array is None
            else _bytes_of(array)[-self._missing_bytes :][:size_bytes]
        )
        if isinstance(data, bytes):
            room[:] = data
        else:
            data.read_into(room)
        self._missing_bytes -= size_bytes
        if not self._missing_bytes:
            self._key = self._array = None
            if array is not None:
                self._on_delivery(key, array)


def _size_of(data: bytes | Payload) -> int:
    return len(data) if isinstance(data, bytes) else data.size


def _bytes_of(array: Array) -> memoryview:
    return array.ravel().view(np.uint8).data


@functools.lru_cache(1024)
def header_for(dtype: DType, shape: Shape) -> Header:
    return Header(dtype=DTYPE_NAMES[dtype], shape=shape)


def _frame(**chunk: Any) -> bytes:
    frame = Frame()
    frame.chunks.add(**chunk)
    return frame.SerializeToString()
