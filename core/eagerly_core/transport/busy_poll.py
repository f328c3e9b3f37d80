"""Keeps a server's I/O loop awake between requests that come close together.

A core that has gone to sleep wakes late and with cold caches, which doubles the time of a small round trip.
"""

import asyncio
import os
from time import monotonic

POLL_S = 0.001
"""The loop polls for this long after a request that came less than this long after the previous one."""

MAX_BACKOFF_S = 0.25
"""Polling backs off while other work needs the core, because a thread that sleeps gets the core back sooner."""


class BusyPoller:
    """Keeps a callback scheduled, because a loop that has a callback ready checks its sockets without sleeping."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._is_polling = False
        self._last_request = self._poll_until = self._backoff_until = self._backoff_s = 0.0

    def note_request(self) -> None:
        """Record that a request has been handled, and start polling if it followed the previous one closely."""
        now = monotonic()
        is_burst = now - self._last_request < POLL_S and now > self._backoff_until
        self._last_request, self._poll_until = now, now + POLL_S if is_burst else 0.0
        if is_burst and not self._is_polling:
            self._is_polling = True
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        now = monotonic()
        self._is_polling = now < self._poll_until
        if self._is_polling:
            os.sched_yield()
            if (resumed := monotonic()) - now > POLL_S:
                is_repeated = now < self._backoff_until + 10 * POLL_S
                self._backoff_s = min(4 * self._backoff_s, MAX_BACKOFF_S) if is_repeated else POLL_S
                self._backoff_until = resumed + self._backoff_s
            self._loop.call_soon(self._poll)
