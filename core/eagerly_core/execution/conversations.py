"""One end of an exchange of frames that outlasts any one call. Each frame arrives once, and in order.

Both ends count frames. A frame is kept until it is acknowledged, and a new call starts after the last that arrived.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator

from google.protobuf.message import DecodeError

from eagerly_core.error_wire import decode_error
from eagerly_core.errors import EagerlyError, InvalidArgumentError
from eagerly_core.execution.transfers import WANTS_ACKNOWLEDGEMENT, Piece
from eagerly_core.network.outbox import Bulk, Outbox
from eagerly_core.network.wires import Payload
from eagerly_protos.worker_pb2 import Frame

ACKNOWLEDGE_EVERY_BYTES = 1 << 20
MAX_KEPT_BYTES = 1 << 30
"""Far above what a network holds in flight, so only a peer that never acknowledges can reach it."""

_FRAME_OVERHEAD_BYTES = 1 << 12  # Makes small frames count too.


class RefusedError(EagerlyError):
    """The other end has said that there is nothing to resume."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame.refusal.message)
        self.error = decode_error(frame.refusal)


class Conversation:
    def __init__(self, outbox: Outbox, on_frame: Callable[[Frame, Payload | None], object]) -> None:
        self.outbox = outbox
        self.is_connected = False
        self._on_frame = on_frame
        self._call = 0
        self._hang_up: Callable[[], object] = bool
        self._receiving = threading.Lock()
        self._received = self._unacknowledged_bytes = 0
        self._gathering = threading.Lock()
        self._kept = deque[bytes | Bulk]()
        self._kept_bytes = self._dropped = self._acknowledged = self._sent = 0
        self._flushed_at: int | None = None
        self._flushed = threading.Event()

    def begin_call(self, hang_up: Callable[[], object] = bool) -> tuple[int, int]:
        """Supersedes any earlier call. Returns this one's number, and how many frames have arrived."""
        earlier, self._hang_up = self._hang_up, hang_up
        earlier()  # It may be stuck half-way through a payload.
        with self._receiving:
            self._call += 1
            self.outbox.bell.ring()
            return self._call, self._received

    def end_call(self, call: int) -> bool:
        """Returns whether it was the latest."""
        with self._receiving:
            if call != self._call:
                return False
            self._call += 1
            self.is_connected = False
        self.outbox.bell.ring()
        return True

    def resume(self, call: int, arrived: int) -> None:
        """For a call whose other end has so many frames."""
        with self._gathering:
            if call == self._call:
                self._acknowledged, self._sent, self.is_connected = arrived, arrived, True

    def take(self, call: int, only_small: bool) -> bytes | Bulk | None:
        """What to send next on a call that has resumed. It ends when the call or the outbox does."""
        if not self._gathering.acquire(blocking=not only_small):
            return None
        try:
            frame = self._next_frame(only_small) if call == self._call and not self.outbox.is_closed else None
            self._sent += bool(frame)
            return frame
        finally:
            self._gathering.release()

    def receive(self, call: int, data: bytes, payload: Payload | None) -> None:
        frame = parse(data)
        with self._receiving:
            if call != self._call:
                _pass_over(frame, payload)
                return
            if frame.acknowledged:
                self._note_acknowledgement(frame.acknowledged)
            self._on_frame(frame, payload)  # If the payload breaks off, this frame has not arrived.
            self._received += 1
            self._unacknowledged_bytes += len(data) + _FRAME_OVERHEAD_BYTES
            if self._unacknowledged_bytes >= ACKNOWLEDGE_EVERY_BYTES or frame.wants_acknowledgement:
                self._unacknowledged_bytes = 0
                self.outbox.put(Frame(acknowledged=self._received).SerializeToString(), self.outbox.hurry)

    def flush(self, timeout_s: float) -> None:
        """Waits until all that is in the outbox has arrived."""

        def last_transfer() -> Iterator[Bulk]:
            self._flushed_at = self._dropped + len(self._kept) + 1
            yield Piece(WANTS_ACKNOWLEDGEMENT, memoryview(b""))

        self.outbox.put(last_transfer())
        self._flushed.wait(timeout_s)

    def close(self) -> None:
        self.outbox.close()
        self._flushed.set()
        self._on_frame = _pass_over  # The other may hold half of a tensor.
        self._kept = deque()

    def _next_frame(self, only_small: bool) -> bytes | Bulk | None:
        kept = self._kept
        while kept and (self._dropped < min(self._acknowledged, self._sent) or self._kept_bytes > MAX_KEPT_BYTES):
            self._kept_bytes -= _size_of(kept.popleft())
            self._dropped += 1
        position = self._sent - self._dropped
        if position != len(kept):
            if only_small or self.outbox.is_closed:
                return None
            if not 0 <= position < len(kept):
                raise InvalidArgumentError(f"The stream cannot be resumed after frame {self._sent}")
            return kept[position]
        if frame := self.outbox.take(only_small):
            kept.append(frame)
            self._kept_bytes += _size_of(frame)
        return frame

    def _note_acknowledgement(self, count: int) -> None:
        self._acknowledged = count
        self.outbox.bell.ring()  # So that an idle sender lets go of what it kept.
        if self._flushed_at is not None and count >= self._flushed_at:
            self._flushed.set()


def _size_of(frame: bytes | Bulk) -> int:
    return len(frame if isinstance(frame, bytes) else frame.payload)


def _pass_over(_: Frame, payload: Payload | None) -> None:
    if payload is not None:
        raise ConnectionAbortedError("the conversation is closed")


def parse(data: bytes) -> Frame:
    try:
        frame = Frame.FromString(data)
    except DecodeError:
        raise InvalidArgumentError("A frame cannot be decoded") from None
    if frame.HasField("refusal"):
        raise RefusedError(frame)
    return frame
