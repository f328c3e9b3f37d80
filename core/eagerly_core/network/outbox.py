"""What waits to be sent on a link. Putting never blocks, and a small frame never waits behind a long transfer."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

from eagerly_core.bells import Bell, uninterrupted
from eagerly_core.network.wires import Wire

MERGE_BYTES = 1 << 20


class Bulk(Protocol):
    """A frame with a large payload, which a direct link sends from where it lies."""

    @property
    def head(self) -> bytes: ...

    @property
    def payload(self) -> memoryview: ...

    def joined(self) -> bytes: ...


Sendable = bytes | Iterator[Bulk]
"""A frame, or a long transfer whose frames are made only as the link takes them."""

Take = Callable[[bool], bytes | Bulk | None]
"""Gives the next frame, which is small if that is asked; nothing if there is none just now; or None at the end."""


class Outbox:
    def __init__(self, pull: Callable[[], bytes] = bytes, every_s: float | None = None) -> None:
        """`pull` is asked for a frame whenever the link wakes, and at least every `every_s` seconds."""
        self.bell = Bell(every_s)
        self.is_closed = False
        self.express: Callable[[], bool] | None = None
        self._pull = pull
        self._frames = deque[bytes]()
        self._transfers = deque[Iterator[Bulk]]()

    def put(self, item: Sendable, wake: Callable[[], object] | None = None) -> None:
        """For a frame, `wake` may be `hurry` or the bell's `nudge`, in place of a ring."""
        if self.is_closed:
            return
        if isinstance(item, bytes):
            self._frames.append(item)
            (wake or self.bell.ring)()
        else:
            self._transfers.append(item)
            self.bell.ring()

    def hurry(self) -> None:
        """Has what is waiting sent now: by this thread, if it can without blocking."""
        express = self.express
        if express is None or not uninterrupted(express) or self._frames:
            self.bell.ring()

    def close(self) -> None:
        """Drops what is unsent."""
        self.is_closed = True
        self._frames, self._transfers = deque(), deque()
        self.bell.ring()

    def take(self, only_small: bool) -> bytes | Bulk | None:
        """Merges what there is to send."""
        waiting, transfers, frames, size = self._frames, self._transfers, [], 0
        while waiting and size < MERGE_BYTES:
            frames.append(waiting.popleft())
            size += len(frames[-1])
        frame = b"".join([*frames, self._pull()])
        while transfers and not (frame or only_small):
            if piece := next(transfers[0], None):
                return piece
            transfers.popleft()
        return None if self.is_closed else frame


class Sender:
    """Carries one call's frames to its link."""

    def __init__(self, outbox: Outbox, take: Take) -> None:
        self._outbox = outbox
        self._take = take
        self._sending = threading.Lock()

    def __iter__(self) -> Iterator[bytes]:
        """For gRPC."""
        while (frame := self._take(False)) is not None:
            if not frame:
                self._outbox.bell.wait()
            else:
                yield frame if isinstance(frame, bytes) else frame.joined()
        self._outbox.bell.ring()  # The ring that ended this may have been meant for the next call.

    def pump(self, wire: Wire) -> None:
        """For a direct link. Returns when the call is over."""
        outbox = self._outbox
        express = outbox.express = functools.partial(self._send_at_once, wire)
        with contextlib.suppress(OSError), wire.held():
            try:
                while self._send_all(wire):
                    outbox.bell.wait()
            finally:
                self._sending.acquire()
                outbox.express = None if outbox.express is express else outbox.express
                outbox.bell.ring()

    def _send_all(self, wire: Wire) -> bool:
        with self._sending:
            while frame := self._take(False):
                wire.write(frame) if isinstance(frame, bytes) else wire.write(frame.head, frame.payload)
            wire.write(b"")
            return frame is not None

    def _send_at_once(self, wire: Wire) -> bool:
        if not self._sending.acquire(blocking=False):
            return False
        try:
            frame = None if wire.backlog else self._take(True)
            if frame and isinstance(frame, bytes):
                wire.offer(frame)
            return frame is not None and not wire.backlog
        except OSError:
            return False
        finally:
            self._sending.release()
