"""The I/O thread's event loop: asyncio's own, with three shortcuts that reduce latency.

- An iteration of asyncio's loop costs about as much as handling a small frame. So a socket can have a "direct
  reader". While only that socket is ready, the selector calls the reader and selects again, without returning.
- Every system call gives up the GIL, and a busy thread may then keep it for 5 ms. So a short chain of callbacks, such
  as an event that wakes a task, runs without a check of the sockets between its steps.
- A core that has gone to sleep wakes late and with cold caches, which doubles a round trip. So between requests that
  come close together, a server polls instead of sleeping.
"""

import asyncio
import math
import os
import selectors
from collections.abc import Callable
from time import monotonic
from typing import Any

POLL_S = 0.001
"""The loop polls for this long after a request that came less than this long after the previous one."""

MAX_BACKOFF_S = 0.25
"""The longest time for which polling is suspended when other threads compete for the core.

On a busy core, the scheduler runs a thread that wakes from sleep sooner than one that has been polling.
"""

_CHAIN_S = 0.0005  # The longest time for which a chain of callbacks runs without a check of the sockets.


class BusyPoller:
    """Decides whether the loop polls or sleeps."""

    def __init__(self) -> None:
        self._last_request = self._poll_until = self._backoff_until = self._backoff_s = 0.0

    def note_request(self) -> None:
        """Record that a server has handled a request."""
        now = monotonic()
        is_burst = now - self._last_request < POLL_S and now > self._backoff_until
        self._last_request, self._poll_until = now, now + POLL_S if is_burst else 0.0

    def should_poll(self, now: float) -> bool:
        """Return whether to poll once more. Before returning True, let any other thread that needs this core run."""
        if now >= self._poll_until:
            return False
        os.sched_yield()
        if (resumed := monotonic()) - now > POLL_S:  # The yield took long, so another thread is using this core.
            is_repeated = now < self._backoff_until + 10 * POLL_S
            self._backoff_s = min(4 * self._backoff_s, MAX_BACKOFF_S) if is_repeated else POLL_S
            self._backoff_until = resumed + self._backoff_s
        return True


class _Selector(selectors.DefaultSelector):
    """Returns to the loop only when the loop has something to do."""

    def __init__(self) -> None:
        super().__init__()
        self.poller = BusyPoller()
        self.direct_readers: dict[int, Callable[[], None]] = {}
        self.has_new_callbacks = False
        self._selected_at = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0 and monotonic() < self._selected_at + _CHAIN_S:
            return []
        ready = super().select(0) if timeout == 0 else self._serve_direct_readers(timeout)
        self._selected_at = monotonic()
        return ready

    def _serve_direct_readers(self, timeout: float | None) -> list[tuple[selectors.SelectorKey, int]]:
        now, self.has_new_callbacks = monotonic(), False
        end = math.inf if timeout is None else now + timeout
        while now < end and not self.has_new_callbacks:
            remaining_s = None if timeout is None else end - now
            if ready := super().select(0 if self.poller.should_poll(now) else remaining_s):
                key, events = ready[0]
                if len(ready) > 1 or events != selectors.EVENT_READ or key.fd not in self.direct_readers:
                    return ready
                self.direct_readers[key.fd]()
            now = monotonic()
        return []


class EventLoop(asyncio.SelectorEventLoop):
    """An event loop with direct readers and busy polling.

    Attributes:
        poller: A server calls its `note_request` after each request.
    """

    def __init__(self) -> None:
        self._direct_selector = _Selector()
        self.poller = self._direct_selector.poller
        super().__init__(self._direct_selector)

    def add_direct_reader(self, descriptor: int, callback: Callable[[], None]) -> None:
        """Do as `add_reader`, for a callback that raises no exception and that the selector may call by itself."""
        self.add_reader(descriptor, callback)
        self._direct_selector.direct_readers[descriptor] = callback

    def remove_direct_reader(self, descriptor: int) -> None:
        """Undo `add_direct_reader`."""
        self.remove_reader(descriptor)
        del self._direct_selector.direct_readers[descriptor]

    def call_soon(self, *args: Any, **kwargs: Any) -> asyncio.Handle:  # type: ignore[override]
        """Schedule a callback, and tell the selector to return to the loop."""
        self._direct_selector.has_new_callbacks = True
        return super().call_soon(*args, **kwargs)

    def call_at(self, *args: Any, **kwargs: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        """Schedule a timer, and tell the selector to return to the loop, which computes a new timeout."""
        self._direct_selector.has_new_callbacks = True
        return super().call_at(*args, **kwargs)
