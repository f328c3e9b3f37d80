"""The time and timers of the coordinator's state machine. Time moves only when `Clock.advance` is called."""

import itertools
import math
from collections.abc import Callable

from sortedcontainers import SortedDict

RECOVERY_GRACE_S = 60.0
"""How long agents have to reconnect after the coordinator itself has restarted, reloaded its state or stalled."""

Timer = tuple[float, int]  # The deadline and a sequence number.


class Clock:
    """The current time in seconds, and the pending timers. Timers with equal deadlines fire in order of creation."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.paused_s = 0.0  # The total time in which clients could not be served, which `Countdowns` does not count.
        self._timers: SortedDict[Timer, Callable[[], None]] = SortedDict()
        self._order = itertools.count()
        self._none_due_before = math.inf  # This spares nearly every `advance` a look into the sorted timers.

    def after(self, delay_s: float, action: Callable[[], None]) -> Timer:
        """Schedule an action to run after the delay, and return a handle for `cancel`."""
        timer = (self.now + delay_s, next(self._order))
        self._timers[timer] = action
        self._none_due_before = min(self._none_due_before, timer[0])
        return timer

    def cancel(self, timer: Timer | None) -> None:
        """Cancel a timer. This does nothing for None, or for a timer that has already fired."""
        if timer is not None:
            self._timers.pop(timer, None)

    def advance(self, now: float) -> None:
        """Move the time forward to `now`, and run the actions that are due. Time never moves backward."""
        if now > self.now:
            self.now = now
        while self.now >= self._none_due_before:
            self._none_due_before, _ = next(iter(self._timers), (math.inf, 0))
            if self.now >= self._none_due_before:
                _, action = self._timers.popitem(0)
                action()
