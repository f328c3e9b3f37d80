"""Timers for things that expire unless a client acts in time: keys with a time to live, and leases on queued items.

An ordinary timer would end too early, because no client can act while the coordinator is down, stalled or
waiting for slow storage. A *countdown* therefore measures only the time for which the coordinator
was serving, so it may end late, but not early.

- A *pause* is a time in which the coordinator was stalled or waiting for storage. It adds its length to
  `Clock.paused_s`, and touches no timer, so its cost does not depend on the number of countdowns.
  When a countdown's timer fires, it is set again for the pauses that have occurred since it was set.
- A restart or a failover forgets how much time was left. A stored deadline would not help, because the next
  coordinator's clock may differ, and the length of the outage is unknown. So `restore` starts a loaded countdown again
  from its full length, as etcd does with its leases.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from eagerly_coordination.machine.clock import RECOVERY_GRACE_S, Clock, Timer

Name = TypeVar("Name", bound=Hashable)


class Countdowns(Generic[Name]):
    """Named countdowns. Each name has at most one timer, however often its countdown is restarted.

    Args:
        clock: The state machine's clock.
        on_expiry: Called with the name of each countdown that ends.
    """

    def __init__(self, clock: Clock, on_expiry: Callable[[Name], None]) -> None:
        self._clock = clock
        self._on_expiry = on_expiry
        self._timers: dict[Name, Timer] = {}

    def start(self, name: Name, seconds: float) -> None:
        """Start a countdown, replacing any earlier one of that name."""
        self.cancel(name)
        self._set_timer(name, self._clock.now + seconds)

    def restore(self, name: Name, seconds: float) -> None:
        """Start a countdown that was loaded from storage. It lasts long enough for clients to reconnect."""
        self.start(name, max(seconds, RECOVERY_GRACE_S))

    def remaining(self, name: Name) -> float | None:
        """Return a lower bound on the seconds that a countdown has left, or None if there is none of that name."""
        if name not in self._timers:
            return None
        deadline, *_ = self._timers[name]
        return deadline - self._clock.now

    def cancel(self, name: Name) -> None:
        """Stop a countdown. This does nothing if there is none of that name."""
        self._clock.cancel(self._timers.pop(name, None))

    def cancel_all(self) -> None:
        """Stop every countdown."""
        for name in list(self._timers):
            self.cancel(name)

    def _set_timer(self, name: Name, deadline: float) -> None:
        action = functools.partial(self._expire_or_extend, name, deadline, self._clock.paused_s)
        self._timers[name] = self._clock.after(deadline - self._clock.now, action)

    def _expire_or_extend(self, name: Name, deadline: float, paused_s_when_set: float) -> None:
        if extension_s := self._clock.paused_s - paused_s_when_set:
            self._set_timer(name, deadline + extension_s)
        else:
            del self._timers[name]
            self._on_expiry(name)
