"""Deadlines. A long wait says what it is waiting for."""

import logging
import math
import numbers
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from eagerly_core.errors import InvalidArgumentError

T = TypeVar("T")

REPORT_EVERY_S = 30.0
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

    def wait(self, pauses: Iterator[float]) -> T:
        """`pauses` gives the lengths of time to wait for, and raises when it is time to give up."""
        while not self._lock.acquire(timeout=next(pauses)):
            pass
        self.was_read = True
        return self._value
