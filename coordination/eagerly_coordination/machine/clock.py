"""The time as the machine was last told it, and what falls due."""

import itertools
from collections.abc import Callable

from sortedcontainers import SortedDict

Alarm = tuple[float, int]


class Clock:
    def __init__(self, now: float) -> None:
        self.now = now
        self._alarms: SortedDict[Alarm, Callable[[], None]] = SortedDict()
        self._order = itertools.count()

    def after(self, delay_s: float, action: Callable[[], None]) -> Alarm:
        alarm = (self.now + delay_s, next(self._order))
        self._alarms[alarm] = action
        return alarm

    def cancel(self, alarm: Alarm | None) -> None:
        if alarm is not None:
            self._alarms.pop(alarm, None)

    def advance(self, now: float) -> None:
        self.now = max(self.now, now)
        while self._alarms and self._alarms.peekitem(0)[0][0] <= self.now:
            self._alarms.popitem(0)[1]()
