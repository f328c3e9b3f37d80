"""One end of an exchange of frames that outlasts any one connection. This module does no I/O.

Both ends count frames. The sender keeps each frame in a log until the receiver has acknowledged it, and a new
connection starts after the last frame that arrived. So each frame is handled exactly once, and in order.

Any thread may queue small frames, or pieces, which are the frames that carry one large tensor. A queued frame gets its
number when a writing thread moves it to the log, which is one atomic commit. Each connection keeps its own position in
the log, so a write that a signal handler interrupts damages only that connection. The I/O thread owns the receiving
side, and removes acknowledged frames from the log.
"""

from collections.abc import Callable
from functools import partial

from google.protobuf.message import DecodeError

from eagerly_core.error_wire import decode_error
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.execution.transfers import WANTS_ACKNOWLEDGEMENT, BulkChunk, Inbox, Sendable
from eagerly_core.interrupts import Effect, OptimisticLock
from eagerly_core.transport.comm import MERGE_BYTES, CommHandler
from eagerly_protos.worker_pb2 import Frame

ACKNOWLEDGE_EVERY_BYTES = 1 << 20
MAX_KEPT_BYTES = 1 << 30
"""Beyond this size, the log drops sent frames even though they are unacknowledged, and cannot resume before them.

This is far above what a network holds in flight, so only a peer that never acknowledges can reach it.
"""

_FRAME_OVERHEAD_BYTES = 1 << 12  # Counting this for each frame makes small frames get acknowledged too.
_MAX_MERGED_FRAMES = 1024


class ResumableSession:
    """The frames that wait to be sent or acknowledged, and the count of those that have arrived.

    Args:
        inbox: Supplies the memory for payloads.
        on_frame: Handles each frame that arrives, given the size of its payload.

    Attributes:
        received: The number of frames that have arrived.
    """

    def __init__(self, inbox: Inbox, on_frame: Callable[[Frame, int], object]) -> None:
        self.received = 0
        self.inbox = inbox
        self._on_frame = on_frame
        self._unacknowledged_bytes = 0  # The bytes received since this end last sent an acknowledgement.
        self._small: list[bytes] = []
        self._pieces: list[BulkChunk] = []  # Small frames are sent first, so a long transfer does not delay them.
        self._log: dict[int, bytes | BulkChunk] = {}
        self._log_lock = OptimisticLock()  # Each commit logs one frame, so the version is the next frame's number.
        self._logged_bytes = self._dropped_bytes = 0  # These totals only grow. Their difference is the log's size.
        self._dropped = 0  # The count of frames removed from the log, and so the number of the oldest one in it.

    @property
    def has_unacknowledged_pieces(self) -> bool:
        """Whether any piece of a long transfer, or a `request_acknowledgement`, is not yet known to have arrived."""
        return bool(self._pieces) or BulkChunk in map(type, list(self._log.values()))

    def queueing(self, item: Sendable) -> Effect:
        """Return a C callable that does as `queue(item)`, for use as one step of an atomic update."""
        return partial(self._small.append, item) if isinstance(item, bytes) else partial(self._pieces.extend, item)

    def queue(self, item: Sendable) -> None:
        """Queue a frame or a long transfer. Any thread may call this."""
        if isinstance(item, bytes):
            self._small.append(item)
        else:
            self._pieces += item

    def request_acknowledgement(self) -> None:
        """Queue an empty piece, whose acknowledgement shows that everything queued before it has arrived."""
        self.queue([BulkChunk(WANTS_ACKNOWLEDGEMENT, memoryview(b""))])

    def check_resumable(self, peer_received: int) -> None:
        """Raise InvalidArgumentError if the other end asks for frames that were never sent or are no longer kept."""
        if not self._dropped <= peer_received <= self._log_lock.begin():
            raise InvalidArgumentError(f"The stream cannot be resumed after frame {peer_received}")

    def resume(self, peer_received: int, flush: Callable[[], None]) -> CommHandler:
        """Return the handler for a new connection, whose other end has received `peer_received` frames."""
        self.check_resumable(peer_received)
        return _Connection(self, peer_received, flush)

    def frame_at(self, number: int) -> bytes | BulkChunk | None:
        """Return the frame with this number, taking it from the queues if it is the next one, or else None."""
        while (self._small or self._pieces) and self._log_lock.begin() == number:
            self._log_next_frame(number)
        return self._log.get(number)

    def receive(self, data: bytes, payload_size: int, sent: int) -> bool:
        """Handle a frame that has arrived, and return whether that queued an acknowledgement, which needs a flush.

        `sent` is the number of the next frame that the connection will send. The log keeps that one and later ones.
        """
        frame = decode_or_raise_refusal(data)
        acknowledged = frame.acknowledged
        while self._dropped < sent and (
            self._dropped < acknowledged or self._logged_bytes - self._dropped_bytes > MAX_KEPT_BYTES
        ):
            self._dropped_bytes += _size_of(self._log.pop(self._dropped))
            self._dropped += 1
        self._on_frame(frame, payload_size)
        self.received += 1
        self._unacknowledged_bytes += len(data) + _FRAME_OVERHEAD_BYTES
        if self._unacknowledged_bytes < ACKNOWLEDGE_EVERY_BYTES and not frame.wants_acknowledgement:
            return False
        self._unacknowledged_bytes = 0
        self.queue(Frame(acknowledged=self.received).SerializeToString())
        return True

    def clear(self) -> None:
        """Free every frame and any partly received tensor. The session cannot be resumed afterwards."""
        self._small.clear()
        self._pieces.clear()
        self._log.clear()
        self.inbox.clear()

    def _log_next_frame(self, number: int) -> None:
        frame: bytes | BulkChunk
        if small := self._small[:_MAX_MERGED_FRAMES]:
            count = size = 0
            for part in small:
                size, count = size + len(part), count + 1
                if size >= MERGE_BYTES:
                    break
            # Serialised frames that are joined end to end are again one valid frame.
            frame, dequeue = b"".join(small[:count]), partial(self._small.__delitem__, slice(count))
        elif pieces := self._pieces[:1]:
            frame, size, dequeue = pieces[0], len(pieces[0].payload), partial(self._pieces.__delitem__, slice(1))
        else:
            return
        count_bytes = partial(setattr, self, "_logged_bytes", self._logged_bytes + size)
        # If another thread has logged this number first, the commit changes nothing.
        self._log_lock.commit(number, dequeue, count_bytes, partial(self._log.__setitem__, number, frame))


class _Connection(CommHandler):
    """A session's position on one connection."""

    def __init__(self, session: ResumableSession, sent: int, flush: Callable[[], None]) -> None:
        self._session, self._sent, self._flush = session, sent, flush

    def next_frame(self) -> bytes | BulkChunk | None:
        frame = self._session.frame_at(self._sent)
        self._sent += frame is not None
        return frame

    def frame_received(self, frame: bytes, payload_size: int) -> None:
        if self._session.receive(frame, payload_size, self._sent):
            self._flush()

    def payload_buffer(self, frame: bytes, size: int) -> memoryview:
        return self._session.inbox.payload_buffer(decode_or_raise_refusal(frame).chunks, size)


def decode_or_raise_refusal(data: bytes) -> Frame:
    """Decode a frame. If it is the other end's refusal to go on, raise the error that it carries."""
    frame = decode(data)
    if frame.HasField("refusal"):
        raise decode_error(frame.refusal)
    return frame


def decode(data: bytes) -> Frame:
    """Decode a frame, or raise InvalidArgumentError."""
    try:
        return Frame.FromString(data)
    except DecodeError:
        raise InvalidArgumentError("A frame cannot be decoded") from None


def _size_of(frame: bytes | BulkChunk) -> int:
    return len(frame if isinstance(frame, bytes) else frame.payload)
