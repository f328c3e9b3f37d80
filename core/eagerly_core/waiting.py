"""Deadlines, and the ways in which one thread waits for another. A long wait logs what it is waiting for."""

import contextlib
import logging
import math
import numbers
import threading
import time
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from eagerly_core.errors import InvalidArgumentError

T = TypeVar("T")

REPORT_EVERY_S = 30.0
SIGNAL_CHECK_S = 0.5
"""The kernel may deliver Ctrl-C to another thread, and then a waiting main thread notices it only when it wakes."""
MAX_TIMEOUT_S = 1e9
"""A longer timeout, over 31 years, means no limit. Locks, timers and floats overflow on much larger values."""

_log = logging.getLogger("eagerly")


class Deadline:
    def __init__(self, timeout: float | None, *, quiet: bool = False) -> None:
        """None or infinity means no limit. `quiet` is for waits that are expected to be long."""
        if timeout is not None and not (isinstance(timeout, int | float | numbers.Real) and timeout > 0):
            raise InvalidArgumentError(f"timeout is {timeout!r}. Give a number of seconds above 0, or None.")
        self.timeout = math.inf if timeout is None or timeout > MAX_TIMEOUT_S else float(timeout)
        self.is_finite = self.timeout < math.inf
        self._quiet = quiet
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def remaining(self) -> float:
        return max(self.timeout - self.elapsed, 0.0)

    def slices(self, describe: Callable[[], str], slack_s: float = 0.0) -> Iterator[float]:
        """Lengths of time to wait for, one after another, until the deadline. Logs between them."""
        while (left := self.timeout + slack_s - self.elapsed) > REPORT_EVERY_S:
            yield REPORT_EVERY_S
            if not self._quiet:
                _log.warning("Still waiting after %.0f s for %s", self.elapsed, describe())
        yield max(left, 0.0)


class Latch(Generic[T]):
    """One value, handed from one thread to another. It costs a tenth of a Future."""

    __slots__ = ("_lock", "_value", "was_read")
    _value: T

    def __init__(self) -> None:
        self.was_read = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self, value: T) -> None:
        self._value = value
        self._lock.release()

    def wait(self, wait_intervals: Iterator[float]) -> T:
        """`wait_intervals` gives the lengths of time to wait for, and raises when it is time to give up."""
        while not self._lock.acquire(timeout=next(wait_intervals)):
            pass
        self.was_read = True
        return self._value


class Notifier:
    """Wakes threads that wait for a condition. It holds no lock, so unlike a `Condition` it is interrupt-safe."""

    def __init__(self) -> None:
        self._waiters: set[SimpleQueue[None]] = set()

    def notify_all(self) -> None:
        """Make every waiter check its condition again. Call this after the change."""
        for waiter in list(self._waiters):
            waiter.put(None)

    def wait_for(self, condition: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Wait until the condition holds or the time runs out, and return whether it holds."""
        waiter, end = SimpleQueue[None](), time.monotonic() + timeout_s
        try:
            self._waiters.add(waiter)
            while not condition():
                if (remaining_s := end - time.monotonic()) <= 0:
                    return False
                with contextlib.suppress(Empty):
                    waiter.get(timeout=min(remaining_s, longest_wait_interval_s()))
            return True
        finally:
            self._waiters.discard(waiter)


def longest_wait_interval_s() -> float:
    """Return how long the calling thread may sleep before it checks for signals."""
    return SIGNAL_CHECK_S if threading.get_ident() == threading.main_thread().ident else MAX_TIMEOUT_S
