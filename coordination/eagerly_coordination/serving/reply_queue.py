"""The queue of replies that are waiting to be written to one *stream*, which is one connection of a client."""

from collections.abc import Callable

from eagerly_coordination import limits
from eagerly_core.error_wire import encode_error
from eagerly_core.errors import EagerlyError, UnavailableError
from eagerly_protos.coordination_pb2 import Replies, Reply


class ReplyQueue:
    """Serialized replies for one stream. Only the coordinator's event loop may use it.

    Args:
        on_update: Called when a reply has been queued or the queue has been closed.

    Attributes:
        has_ended: Whether the queue accepts no more replies. Those that are already queued can still be taken.
    """

    def __init__(self, on_update: Callable[[], object]) -> None:
        self.has_ended = False
        self._on_update = on_update
        self._waiting: list[tuple[bytes, bool]] = []  # Each serialized reply, and whether it was `pushed`.
        self._pushed_bytes = 0

    @property
    def needs_backpressure(self) -> bool:
        """Whether the client sends requests faster than it reads replies, so that reading from it must pause."""
        return len(self._waiting) > limits.MAX_WAITS_PER_AGENT

    def put(self, reply: Reply, pushed: bool = False) -> None:
        """Queue a reply, or end the stream if too many bytes of `pushed` replies are unsent.

        A `pushed` reply is a watch's event. It needs no new request, so backpressure does not limit such replies.
        """
        if self.has_ended:
            return
        data = Replies(replies=[reply]).SerializeToString()
        self._waiting.append((data, pushed))
        # An error with the number 0 answers no request. It applies to the whole stream, and is the last reply.
        self.has_ended = reply.number == 0 and reply.HasField("error")
        if pushed:
            self._pushed_bytes += len(data)
            if self._pushed_bytes > limits.MAX_UNSENT_EVENT_BYTES:
                # The client will reconnect and resend its requests. Its watches then resume, or report a gap.
                self._waiting.clear()
                self.end_with_error(UnavailableError("this agent fell too far behind its watches"))
        self._on_update()

    def end_with_error(self, error: EagerlyError) -> None:
        """Queue the stream's last reply, which tells the client why the stream ends."""
        self.put(Reply(error=encode_error(error)))

    def close(self) -> None:
        """Accept no more replies."""
        self.has_ended = True
        self._on_update()

    def take(self) -> bytes:
        """Remove about `limits.PART_BYTES` of replies, and return them as one `Replies` message, or return b""."""
        if not self._waiting:
            return b""
        parts, size = [], 0
        for data, pushed in self._waiting:
            parts.append(data)
            size += len(data)
            self._pushed_bytes -= len(data) if pushed else 0
            if size >= limits.PART_BYTES:
                break
        del self._waiting[: len(parts)]
        return b"".join(parts)
