"""Cuts tensors into chunks for a link, which is a resumable connection between two processes, and reassembles them.

A transfer delivers one tensor, the failure that replaces it, or a task's statistics. A small tensor is one chunk inside
a frame. A larger one is a long transfer, with a frame for each chunk. On the direct link, which is a plain socket, the
chunk's bytes follow the frame as a separate payload. On gRPC, they are inside the frame.
"""

import functools
import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly_core import errors
from eagerly_core.error_wire import encode_error
from eagerly_core.ops.specs import DTYPE_NAMES, DTYPES, Array, DType, Shape
from eagerly_protos.worker_pb2 import Chunk, Failure, Frame, Header, Stats

CHUNK_BYTES = 1 << 20
INLINE_BYTES = 256 << 10
"""A tensor up to this size is copied into its frame, which can then be merged with other frames."""
WANTS_ACKNOWLEDGEMENT = Frame(wants_acknowledgement=True).SerializeToString()

TransferKey = tuple[int, int]
"""The id of the function call that a transfer belongs to (0 outside a function), and the transfer's own id."""
Delivery = Array | Failure | Stats


def new_failure(error: errors.EagerlyError, location: int = 0) -> Failure:
    """Return a `Failure` message with a new id. `location` is the source location of the op that failed."""
    return Failure(id=secrets.randbits(64), error=encode_error(error), location=location)


class BulkChunk(NamedTuple):
    """One chunk of a long transfer. It implements the transport's `BulkFrame`."""

    head: bytes
    payload: memoryview

    def joined(self) -> bytes:
        """Return one frame with the payload as its chunk's data."""
        frame = Frame.FromString(self.head)
        if not frame.chunks:
            return self.head
        chunk_fields = frame.chunks.pop().SerializeToString()
        return _frame_with_data(frame.SerializeToString(), chunk_fields, self.payload)


def _frame_with_data(frame_fields: bytes, chunk_fields: bytes, data: bytes | memoryview) -> bytes:
    """Join serialised fields into a frame of one chunk. Protobuf's own encoder would copy the data three times."""
    data_prefix = _field_prefix(Chunk.DATA_FIELD_NUMBER, len(data))
    chunk_prefix = _field_prefix(Frame.CHUNKS_FIELD_NUMBER, len(chunk_fields) + len(data_prefix) + len(data))
    return b"".join([frame_fields, chunk_prefix, chunk_fields, data_prefix, data])


@functools.lru_cache(1024)
def _field_prefix(field_number: int, size: int) -> bytes:
    """Return protobuf's tag and varint length for a length-delimited field whose number is below 16."""
    prefix = [field_number << 3 | 2]
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*prefix, size])


Sendable = bytes | list[BulkChunk]
"""One frame, or the chunks of a long transfer."""


def frames_for(key: TransferKey, value: Delivery) -> Sendable:
    """Encode a delivery. The chunks of a large array are views of it, so it must not change while they exist."""
    call, number = key
    if isinstance(value, Failure):
        return _frame(call=call, id=number, failure=value)
    if isinstance(value, Stats):
        return _frame(call=call, id=number, stats=value)
    if value.nbytes <= INLINE_BYTES:
        chunk_fields = Chunk(call=call, id=number).SerializeToString() + _tensor_field(value.dtype, value.shape)
        return _frame_with_data(frame_fields=b"", chunk_fields=chunk_fields, data=value.tobytes())
    header = header_for(value.dtype, value.shape)
    data = _bytes_of(np.ascontiguousarray(value))
    starts = range(0, len(data), CHUNK_BYTES)
    heads = [_frame(call=call, id=number, tensor=header), *[_frame(call=call, id=number)] * (len(starts) - 1)]
    # The sender keeps each chunk, and so the whole array, until it is acknowledged. So the last one asks for that.
    heads[-1] += WANTS_ACKNOWLEDGEMENT
    return [BulkChunk(head, data[start : start + CHUNK_BYTES]) for head, start in zip(heads, starts, strict=True)]


class Inbox:
    """Assembles the chunks of one link, which carries one long transfer at a time.

    Its methods raise InvalidArgumentError for malformed chunks. If a connection breaks in the middle of a payload,
    the whole chunk is sent again, so a transfer advances only when a chunk is complete.

    Args:
        on_delivery: Receives each complete tensor, failure or set of statistics.
        allocate: Creates the array for a long transfer. If it raises MemoryError, a failure is delivered instead.
    """

    def __init__(
        self,
        on_delivery: Callable[[TransferKey, Delivery], object],
        allocate: Callable[[Shape, DType], Array] = np.empty,
    ) -> None:
        self._on_delivery = on_delivery
        self._allocate = allocate
        self._key: TransferKey | None = None  # The long transfer that is in progress, if any.
        self._array: Array | None = None  # This stays None if allocation failed, and the chunks are then discarded.
        self._missing_bytes = 0

    def payload_buffer(self, chunks: Sequence[Chunk], size_bytes: int) -> memoryview:
        """Return the memory for the payload of a frame with these chunks."""
        if len(chunks) != 1 or chunks[0].WhichOneof("start") not in ("tensor", None):
            raise errors.InvalidArgumentError("A payload belongs to a frame with one chunk of a tensor")
        try:
            return self._memory_for(chunks[0], size_bytes)
        except (KeyError, ValueError, OverflowError):
            raise _malformed(chunks[0]) from None

    def take(self, chunks: Sequence[Chunk], payload_size: int) -> None:
        """Accept the chunks of a complete frame, whose payload, if any, is in the memory from `payload_buffer`."""
        if payload_size:
            self._advance(payload_size)
            return
        for chunk in chunks[:]:  # A slice is quicker than iterating over a repeated field.
            try:
                self._take_chunk(chunk)
            except (KeyError, ValueError, OverflowError):
                raise _malformed(chunk) from None

    def clear(self) -> None:
        """Drop a partly received tensor."""
        self._key = self._array = None

    def _take_chunk(self, chunk: Chunk) -> None:
        key, start, data = (chunk.call, chunk.id), chunk.WhichOneof("start"), chunk.data
        if start == "tensor":
            header = chunk.tensor
            shape, dtype = tuple(header.shape[:]), DTYPES[header.dtype]
            if math.prod(shape) * dtype.itemsize == len(data):
                if key == self._key:  # A direct link broke during this payload, and gRPC has now carried it whole.
                    self.clear()
                self._on_delivery(key, np.ndarray(shape, dtype, bytearray(data)))
                return
        elif start is not None:  # The chunk holds a failure or statistics.
            self._on_delivery(key, getattr(chunk, start))
            return
        self._memory_for(chunk, len(data))[:] = data
        self._advance(len(data))

    def _memory_for(self, chunk: Chunk, size_bytes: int) -> memoryview:
        key = chunk.call, chunk.id
        if self._key is None and chunk.HasField("tensor"):
            shape, dtype = tuple(chunk.tensor.shape[:]), DTYPES[chunk.tensor.dtype]
            self._key, self._missing_bytes = key, math.prod(shape) * dtype.itemsize
            try:
                self._array = self._allocate(shape, dtype) if self._is_next_chunk(key, size_bytes) else None
            except MemoryError as error:
                self._on_delivery(key, new_failure(errors.ResourceExhaustedError(f"Cannot receive a tensor: {error}")))
        if not self._is_next_chunk(key, size_bytes):
            raise ValueError
        if self._array is None:
            return memoryview(bytearray(size_bytes))
        return _bytes_of(self._array)[-self._missing_bytes :][:size_bytes]

    def _is_next_chunk(self, key: TransferKey, size_bytes: int) -> bool:
        return key == self._key and size_bytes == min(self._missing_bytes, CHUNK_BYTES)

    def _advance(self, size_bytes: int) -> None:
        self._missing_bytes -= size_bytes
        if not self._missing_bytes:
            key, array = self._key, self._array
            self.clear()
            if key is not None and array is not None:
                self._on_delivery(key, array)


def _malformed(chunk: Chunk) -> errors.InvalidArgumentError:
    return errors.InvalidArgumentError(
        f"The tensor {chunk.id} has an unknown dtype, no header, or a shape that disagrees with its bytes"
    )


def _bytes_of(array: Array) -> memoryview:
    return array.ravel().view(np.uint8).data


def header_for(dtype: DType, shape: Shape) -> Header:
    """Return the message that gives a tensor's dtype and shape in the first chunk of a transfer."""
    return Header(dtype=DTYPE_NAMES[dtype], shape=shape)


@functools.lru_cache(1024)
def _tensor_field(dtype: DType, shape: Shape) -> bytes:
    return Chunk(tensor=header_for(dtype, shape)).SerializeToString()


def _frame(**chunk: Any) -> bytes:
    frame = Frame()
    frame.chunks.add(**chunk)
    return frame.SerializeToString()
