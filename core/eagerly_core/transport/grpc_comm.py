"""A comm, or two-way stream of frames, in which each frame is one message of a gRPC streaming call."""

import asyncio
import contextlib
from time import monotonic
from typing import Any

import grpc

from eagerly_core.errors import EagerlyError, class_for
from eagerly_core.transport import io_loop
from eagerly_core.transport.comm import MERGE_BYTES, Comm, CommHandler
from eagerly_core.transport.states import ConnectionFailedError

GRPC_ERRORS = (grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError)
"""What grpc.aio raises from a call that has ended."""

_CODES = grpc.StatusCode
# gRPC reports a stopped server or a reset connection with any of these codes.
_CONNECTION_CODES = {_CODES.UNAVAILABLE, _CODES.CANCELLED, _CODES.INTERNAL, _CODES.UNKNOWN}
_BUSY_CALLER_S = 0.02  # A caller whose requests are further apart than this is not worth polling for.


def translate(error: Exception) -> EagerlyError:
    """Convert one of `GRPC_ERRORS` to our error for its status code."""
    if not isinstance(error, grpc.aio.AioRpcError):
        return ConnectionFailedError("the connection closed")
    details = (error.details() or error.code().name).rstrip(".")
    if error.code() in _CONNECTION_CODES:
        return ConnectionFailedError(details)
    return class_for(error.code().value[0])(details)


class _Gate:
    """An `asyncio.Event` for one waiter, in a tenth of the memory. A server has two for each of its callers."""

    __slots__ = ("_waiter", "is_open")

    def __init__(self, *, is_open: bool) -> None:
        self.is_open = is_open
        self._waiter: asyncio.Future[None] | None = None

    def open(self) -> None:
        self.is_open = True
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def next_opening(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter


class GrpcComm(Comm):
    """One end of a streaming call.

    Args:
        stream: A client's `grpc.aio.StreamStreamCall` or a server's `grpc.aio.ServicerContext`.
        peer: Names the other end.
        is_server: Whether this is the server's end, where the event loop busy-polls between requests.
    """

    def __init__(self, stream: Any, peer: str, *, is_server: bool) -> None:
        super().__init__(peer)
        self._stream, self._is_server = stream, is_server
        self._is_stopped = False
        self._error: Exception | None = None
        self._may_write, self._may_read = _Gate(is_open=False), _Gate(is_open=True)

    async def read(self) -> bytes:
        """Return the call's next message."""
        try:
            frame = await self._stream.read()
        except GRPC_ERRORS as error:
            raise translate(error) from None
        if not isinstance(frame, bytes):
            raise ConnectionFailedError("the connection closed")
        return frame

    async def write(self, frame: bytes) -> None:
        """Send one frame as a message of the call."""
        # When a write fails, the next read gives the call's last frame or its status, which says why.
        with contextlib.suppress(*GRPC_ERRORS):
            await self._stream.write(frame)

    async def run(self, handler: CommHandler) -> None:
        """Pass messages between the call and the handler until `stop` is called."""
        reader = asyncio.create_task(self._read_frames(handler))
        try:
            while not self._is_stopped:
                self._may_write.is_open = False
                if frame := handler.next_frame():
                    await self._stream.write(frame if isinstance(frame, bytes) else frame.joined())
                elif not self._may_write.is_open:
                    await self._may_write.next_opening()
        except GRPC_ERRORS:  # A write failed. The reader finds the reason, so let it run even if it was paused.
            self._may_read.open()
            await reader
        finally:
            reader.cancel()
        if self._error is not None:
            raise self._error

    def flush(self) -> None:
        """Wake the writer, so that it sends the handler's frames. Any thread may call this."""
        if io_loop.is_current():
            self._may_write.open()
        elif not self._may_write.is_open:
            io_loop.call_soon(self._may_write.open)

    def set_reading(self, is_enabled: bool) -> None:
        """Pause or resume reading from the call."""
        if is_enabled:
            self._may_read.open()
        else:
            self._may_read.is_open = False

    def stop(self) -> None:
        """Make `run` return."""
        self._is_stopped = True
        self._may_write.open()

    async def _read_frames(self, handler: CommHandler) -> None:
        previous_request = 0.0
        try:
            while True:
                if not self._may_read.is_open:
                    await self._may_read.next_opening()
                frame = await self.read()
                if self._is_stopped:
                    return
                handler.frame_received(frame, payload_size=0)  # Only a socket sends bytes outside the frame.
                # Polling pays off after a small request, whose sender is likely to send another at once.
                if self._is_server and len(frame) < MERGE_BYTES:
                    if (now := monotonic()) - previous_request < _BUSY_CALLER_S:
                        io_loop.event_loop().poller.note_request()
                    previous_request = now
        except Exception as error:
            self._error = error
        finally:
            self.stop()
