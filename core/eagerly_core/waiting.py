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
"""The longest that the main thread sleeps at a time.

The operating system may deliver Ctrl-C to another thread, and then the main thread notices it only when it wakes.
"""
MAX_TIMEOUT_S = 1e9
"""A longer timeout, over 31 years, means no limit. Locks, timers and floats overflow on much larger values."""

_log = logging.getLogger("eagerly")


class Deadline:
    """A time limit that starts when the object is created.

    Args:
        timeout: The limit in seconds. None or infinity means no limit.
        quiet: Whether to omit the periodic "Still waiting" warning, for a wait that is expected to be long.

    Raises:
        InvalidArgumentError: The timeout is neither None nor a number above 0.
    """

    def __init__(self, timeout: float | None, *, quiet: bool = False) -> None:
        if timeout is not None and not (isinstance(timeout, int | float | numbers.Real) and timeout > 0):
            raise InvalidArgumentError(f"timeout is {timeout!r}. Give a number of seconds above 0, or None.")
        self.timeout = math.inf if timeout is None or timeout > MAX_TIMEOUT_S else float(timeout)
        self.is_finite = self.timeout < math.inf
        self._quiet = quiet
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        """The seconds since the deadline was created."""
        return time.monotonic() - self._start

    @property
    def remaining(self) -> float:
        """The seconds until the deadline, or 0 if it has passed."""
        return max(self.timeout - self.elapsed, 0.0)

    def wait_intervals(self, describe: Callable[[], str], slack_s: float = 0.0) -> Iterator[float]:
        """Yield successive intervals to wait for, in seconds, which together last until the deadline.

        Between two intervals, this logs a warning that the caller is still waiting.

        Args:
            describe: Returns what the caller is waiting for, for the warning.
            slack_s: Extra seconds to wait after the deadline.
        """
        while (left := self.timeout + slack_s - self.elapsed) > REPORT_EVERY_S:
            yield REPORT_EVERY_S
            if not self._quiet:
                _log.warning("Still waiting after %.0f s for %s", self.elapsed, describe())
        yield max(left, 0.0)


class Latch(Generic[T]):
    """Passes one value from one thread to one other thread, in a tenth of the time that a `Future` takes.

    The lock is held from the start, and `set` releases it. `was_read` says whether the value has been read.
    """

    __slots__ = ("_lock", "_value", "was_read")
    _value: T

    def __init__(self) -> None:
        self.was_read = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self, value: T) -> None:
        """Store the value and wake the waiting thread. Call this only once."""
        self._value = value
        self._lock.release()

    def wait(self, wait_intervals: Iterator[float]) -> T:
        """Block until the value is set, and return it.

        Args:
            wait_intervals: Yields the seconds to sleep in each attempt, and raises an exception to end the wait.
        """
        while not self.is_set_within(next(wait_intervals)):
            pass
        return self.read()

    def is_set_within(self, timeout_s: float) -> bool:
        """Wait for the value for a limited time, and return whether it came. After True, call only `read`."""
        return self._lock.acquire(True, timeout_s)

    def read(self) -> T:
        """Return the value, which must have been set."""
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
