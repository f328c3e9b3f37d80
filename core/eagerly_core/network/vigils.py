"""A server polls between requests that come close together. To wake a sleeping core costs more than one of them."""

import os
from time import monotonic

VIGIL_S = 0.001
MAX_REST_S = 0.25
"""Rests grow while other work keeps the core, which a thread that sleeps gets back sooner than one that yields."""


class Vigil:
    def __init__(self) -> None:
        self._last = self._until = self._rests_until = self._rest_s = 0.0

    def note_arrival(self) -> None:
        now = monotonic()
        self._until = now + VIGIL_S if now - self._last < VIGIL_S and now > self._rests_until else 0.0
        self._last = now

    def goes_on(self) -> bool:
        """Whether to look again, in place of sleeping. Whatever else can run on this core runs first."""
        if (now := monotonic()) >= self._until:
            return False
        os.sched_yield()
        if (back := monotonic()) - now > VIGIL_S:
            is_again = now < self._rests_until + 10 * VIGIL_S
            self._rest_s = min(4 * self._rest_s, MAX_REST_S) if is_again else VIGIL_S
            self._rests_until = back + self._rest_s
        return True
