"""What waits to be sent on a link. Putting never blocks, and a small frame never waits behind a long transfer."""

from collections import deque
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue

MERGE_BYTES = 1 << 20

Sendable = bytes | Iterator[bytes]
"""A frame, or a long transfer whose frames are made only as the link takes them."""


class Outbox:
    def __init__(self, pull: Callable[[], bytes] = bytes, every_s: float | None = None) -> None:
        """`pull` is asked for a frame whenever the link wakes, and at least every `every_s` seconds."""
        self._pull = pull
        self._every_s = every_s
        self._transfers = deque[Iterator[bytes]]()
        self._is_closed = False
        self.queue: SimpleQueue[Sendable | None] = SimpleQueue()
        """Putting None wakes the link."""

    def put(self, item: Sendable) -> None:
        if not self._is_closed:
            self.queue.put(item)

    def close(self) -> None:
        """Ends the iteration, and drops what is unsent."""
        self._is_closed = True
        self.queue.put(None)

    def __iter__(self) -> Iterator[bytes]:
        while not self._is_closed:
            frame = self._gather()
            if frame and not self._is_closed:
                yield frame
        self._transfers.clear()
        while not self.queue.empty():
            self.queue.get()

    def _gather(self) -> bytes:
        queue, frames, size = self.queue, [], 0
        should_wait = not self._transfers
        while size < MERGE_BYTES and (should_wait or not queue.empty()):
            should_wait = False
            try:
                item = queue.get(timeout=self._every_s)
            except Empty:
                break
            if isinstance(item, bytes):
                frames.append(item)
                size += len(item)
            elif item is not None:
                self._transfers.append(item)
        if pulled := self._pull():
            frames.append(pulled)
        if self._transfers:
            if piece := next(self._transfers[0], None):
                frames.append(piece)
            else:
                self._transfers.popleft()
        return b"".join(frames)
