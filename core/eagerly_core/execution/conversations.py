"""One end of an exchange of frames that outlasts any one call. Each frame arrives once, and in order.

Both ends count frames. A frame is kept until it is acknowledged, and a new call starts after the last that arrived.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator

from google.protobuf.message import DecodeError

from eagerly_core.error_wire import decode_error
from eagerly_core.errors import EagerlyError, InvalidArgumentError
from eagerly_core.network.outbox import Outbox
from eagerly_protos.worker_pb2 import Frame

ACKNOWLEDGE_EVERY_BYTES = 1 << 20
MAX_KEPT_BYTES = 1 << 30
"""Far above what a network holds in flight, so only a peer that never acknowledges can reach it."""

_FRAME_OVERHEAD_BYTES = 1 << 12  # Makes small frames count too.
_WANTS_ACKNOWLEDGEMENT = Frame(wants_acknowledgement=True).SerializeToString()


class RefusedError(EagerlyError):
    """The other end has said that there is nothing to resume."""

    def __init__(self, frame: Frame) -> None:
        super().__init__(frame.refusal.message)
        self.error = decode_error(frame.refusal)


class Conversation:
    def __init__(self, outbox: Outbox, on_frame: Callable[[Frame], object]) -> None:
        self.outbox = outbox
        self.is_connected = False
        self._on_frame = on_frame
        self._call = 0
        self._receiving = threading.Lock()
        self._received = self._unacknowledged_bytes = 0
        self._gathering = threading.Lock()
        self._kept = deque[bytes]()
        self._kept_bytes = self._dropped = self._acknowledged = 0
        self._flushed_at: int | None = None
        self._flushed = threading.Event()

    def begin_call(self) -> tuple[int, int]:
        """Supersedes any earlier call. Returns this one's number, and how many frames have arrived."""
        with self._receiving:
            self._call += 1
            self.outbox.queue.put(None)
            return self._call, self._received

    def end_call(self, call: int) -> bool:
        """Returns whether it was the latest."""
        with self._receiving:
            if call != self._call:
                return False
            self._call += 1
            self.is_connected = False
        self.outbox.queue.put(None)
        return True

    def outgoing(self, call: int, arrived: int) -> Iterator[bytes]:
        """What to send on a call whose other end has so many frames. It ends when the call or the outbox does."""
        self._acknowledged, self.is_connected = arrived, True
        while True:
            with self._gathering:  # An earlier call may still be waiting in the outbox.
                if call != self._call or self.outbox.is_closed:
                    return
                frame = self._frame_after(arrived)
            if frame:
                arrived += 1
                yield frame

    def receive(self, call: int, data: bytes) -> None:
        frame = parse(data)
        with self._receiving:
            if call != self._call:
                return
            self._received += 1
            self._unacknowledged_bytes += len(data) + _FRAME_OVERHEAD_BYTES
            if frame.acknowledged:
                self._note_acknowledgement(frame.acknowledged)
            self._on_frame(frame)
            if self._unacknowledged_bytes >= ACKNOWLEDGE_EVERY_BYTES or frame.wants_acknowledgement:
                self._unacknowledged_bytes = 0
                self.outbox.put(Frame(acknowledged=self._received).SerializeToString())

    def flush(self, timeout_s: float) -> None:
        """Waits until all that is in the outbox has arrived."""

        def last_transfer() -> Iterator[bytes]:
            self._flushed_at = self._dropped + len(self._kept) + 1
            yield _WANTS_ACKNOWLEDGEMENT

        self.outbox.put(last_transfer())
        self._flushed.wait(timeout_s)

    def close(self) -> None:
        self.outbox.close()
        self._flushed.set()
        self._on_frame = lambda _: None  # It may hold half of a tensor.
        self._kept = deque()

    def _frame_after(self, arrived: int) -> bytes:
        kept = self._kept
        while kept and (self._dropped < min(self._acknowledged, arrived) or self._kept_bytes > MAX_KEPT_BYTES):
            self._kept_bytes -= len(kept.popleft())
            self._dropped += 1
        position = arrived - self._dropped
        if self.outbox.is_closed:
            return b""
        if not 0 <= position <= len(kept):
            raise InvalidArgumentError(f"The stream cannot be resumed after frame {arrived}")
        if position < len(kept):
            return kept[position]
        if frame := self.outbox.gather():
            kept.append(frame)
            self._kept_bytes += len(frame)
        return frame

    def _note_acknowledgement(self, count: int) -> None:
        self._acknowledged = count
        self.outbox.queue.put(None)  # So that an idle sender lets go of what it kept.
        if self._flushed_at is not None and count >= self._flushed_at:
            self._flushed.set()


def parse(data: bytes) -> Frame:
    try:
        frame = Frame.FromString(data)
    except DecodeError:
        raise InvalidArgumentError("A frame cannot be decoded") from None
    if frame.HasField("refusal"):
        raise RefusedError(frame)
    return frame
