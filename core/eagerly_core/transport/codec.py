"""The framing of the direct link, which is a plain socket that replaces a gRPC stream. This module does no I/O.

On the socket, a message is two little-endian 32-bit lengths, a frame and a payload. The frame is a serialised protobuf
message. The payload is usually empty. Otherwise it is a chunk of a tensor, which the sender writes straight from the
array's memory and the receiver reads straight into the new array.
"""

import struct
from collections.abc import Callable

from eagerly_core.errors import ResourceExhaustedError

LENGTHS = struct.Struct("<II")

PayloadAllocator = Callable[[bytes, int], memoryview]
"""Given a frame and the size of its payload, returns the memory that is to receive the payload."""


def encode(frame: bytes, payload_size: int = 0) -> bytes:
    """Return the bytes of a message up to its payload."""
    return LENGTHS.pack(len(frame), payload_size) + frame


class FrameDecoder:
    """Splits a stream of bytes into frames.

    Pass received bytes to `feed`, and then call `next_frame` until it returns None. While `payload_target` is set,
    the caller can avoid a copy: it receives into that memory and calls `advance` instead of `feed`.

    Attributes:
        max_frame_bytes: A longer frame is refused as soon as its length has arrived.
        payload_target: The part of the current payload's memory that is still to be filled, if any.
    """

    def __init__(self, max_frame_bytes: int) -> None:
        self.max_frame_bytes = max_frame_bytes
        self.payload_target: memoryview | None = None
        self._buffer = bytearray()
        self._awaiting_payload: tuple[bytes, int] | None = None

    def feed(self, data: bytes | memoryview) -> None:
        """Add received bytes."""
        self._buffer += data

    def advance(self, count: int) -> None:
        """Record that the first `count` bytes of `payload_target` have been filled."""
        if self.payload_target is not None:
            self.payload_target = self.payload_target[count:] or None

    def next_frame(self, allocate: PayloadAllocator) -> tuple[bytes, int] | None:
        """Return the next frame and the size of its payload once both are complete, and otherwise None.

        Raises:
            ResourceExhaustedError: The frame is longer than `max_frame_bytes`.
        """
        buffer = self._buffer
        if self._awaiting_payload is None:
            if len(buffer) < LENGTHS.size:
                return None
            size, payload_size = LENGTHS.unpack_from(buffer)
            if size > self.max_frame_bytes:
                raise ResourceExhaustedError(
                    f"a message of {size:,} bytes is over the limit of {self.max_frame_bytes:,}"
                )
            end = LENGTHS.size + size
            if len(buffer) < end:
                return None
            frame = bytes(buffer[LENGTHS.size : end])
            del buffer[:end]
            if not payload_size:
                return frame, 0
            self._awaiting_payload, self.payload_target = (frame, payload_size), allocate(frame, payload_size)
        if buffer and self.payload_target is not None:
            count = min(len(buffer), len(self.payload_target))
            self.payload_target[:count] = memoryview(buffer)[:count]
            del buffer[:count]
            self.advance(count)
        if self.payload_target is not None:
            return None
        complete, self._awaiting_payload = self._awaiting_payload, None
        return complete
