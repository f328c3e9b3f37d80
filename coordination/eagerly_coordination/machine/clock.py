"""The time as the machine was last told it, and what falls due."""

import itertools
from collections.abc import Callable

from sortedcontainers import SortedDict

Timer = tuple[float, int]


class Clock:
    def __init__(self, now: float) -> None:
        self.now = now
        self._timers: SortedDict[Timer, Callable[[], None]] = SortedDict()
        self._order = itertools.count()

    def after(self, delay_s: float, action: Callable[[], None]) -> Timer:
        timer = (self.now + delay_s, next(self._order))
        self._timers[timer] = action
        return timer

    def cancel(self, timer: Timer | None) -> None:
        if timer is not None:
            self._timers.pop(timer, None)

    def advance(self, now: float) -> None:
        self.now = max(self.now, now)
        while self._timers and self._timers.peekitem(0)[0][0] <= self.now:
            self._timers.popitem(0)[1]()
