"""The interface of a comm, which is one connection that carries frames (serialised messages) in both directions.

A comm is either a gRPC streaming call or a direct link, which is a plain socket that replaces such a call.
"""

import abc
import contextlib
from typing import NoReturn, Protocol

from eagerly_core.errors import InvalidArgumentError

MERGE_BYTES = 1 << 20
"""Protobuf messages that are joined end to end parse as one message, so senders merge frames up to this size."""


class BulkFrame(Protocol):
    """A frame with a large payload, which the direct link sends without copying it."""

    @property
    def head(self) -> bytes:
        """The frame without its payload."""

    @property
    def payload(self) -> memoryview:
        """The payload's bytes."""

    def joined(self) -> bytes:
        """Return one frame that contains the payload, for gRPC."""


def refuse_payload(_frame: bytes, _size: int) -> NoReturn:
    """Refuse a payload where the protocol has none."""
    raise InvalidArgumentError("a frame has a payload where none is allowed")


class CommHandler(abc.ABC):
    """Supplies and consumes the frames of one comm. No method may block. An exception ends `Comm.run`."""

    @abc.abstractmethod
    def next_frame(self) -> bytes | BulkFrame | None:
        """Return the next frame to send, if any. One thread at a time calls this, but it may be any thread."""

    @abc.abstractmethod
    def frame_received(self, frame: bytes, payload_size: int) -> None:
        """Handle a complete frame on the I/O thread. Its payload, if any, is in the memory from `payload_buffer`."""

    def payload_buffer(self, frame: bytes, size: int) -> memoryview:
        """Return the memory that is to receive a frame's payload."""
        refuse_payload(frame, size)


class Comm(abc.ABC):
    """A two-way stream of frames. Only `flush` may be called from outside the I/O thread.

    Its owner exchanges the first and last frames with `read` and `write`, and all others through `run`, whose
    callbacks cost less than waking a coroutine. The end of the connection raises `ConnectionFailedError`.

    Attributes:
        peer: Names the other end, for people to read.
        resources: What `close` releases.
        is_read_only: On a server, whether the caller presented a read-only token.
        is_token_withdrawn: On a server, whether the comm was stopped because its token is no longer accepted.
    """

    def __init__(self, peer: str) -> None:
        self.peer = peer
        self.resources = contextlib.ExitStack()
        self.is_read_only = self.is_token_withdrawn = False

    @abc.abstractmethod
    async def read(self) -> bytes:
        """Return the next frame."""

    @abc.abstractmethod
    async def write(self, frame: bytes) -> None:
        """Send one frame."""

    @abc.abstractmethod
    async def run(self, handler: CommHandler) -> None:
        """Exchange frames with the handler until `stop` is called. Raises whatever the handler raises."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Send the frames that the handler has ready, without blocking. Any thread may call this."""

    @abc.abstractmethod
    def set_reading(self, is_enabled: bool) -> None:
        """Pause or resume reading, so that flow control holds back a peer that sends too much."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Make the current `run`, or any later one, return at once. The handler receives no further frame."""

    def close(self) -> None:
        """End the connection and release its resources."""
        self.resources.close()
