"""What waits to be sent on a link. Putting never blocks, and a small frame never waits behind a long transfer."""

import contextlib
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
        self.is_closed = False
        self.queue: SimpleQueue[Sendable | None] = SimpleQueue()
        """Putting None wakes the link."""

    def put(self, item: Sendable) -> None:
        if not self.is_closed:
            self.queue.put(item)

    def close(self) -> None:
        """Ends the iteration, and drops what is unsent."""
        self.is_closed = True
        self._transfers = deque()
        with contextlib.suppress(Empty):
            while True:
                self.queue.get_nowait()
        self.queue.put(None)

    def __iter__(self) -> Iterator[bytes]:
        while not self.is_closed:
            frame = self.gather()
            if frame and not self.is_closed:
                yield frame

    def gather(self) -> bytes:
        """Waits until the link is woken, and merges what there is to send, which may be nothing."""
        queue, transfers, frames, size = self.queue, self._transfers, [], 0
        should_wait = not transfers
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
                transfers.append(item)
        if pulled := self._pull():
            frames.append(pulled)
        if transfers:
            if piece := next(transfers[0], None):
                frames.append(piece)
            else:
                transfers.popleft()
        return b"".join(frames)
