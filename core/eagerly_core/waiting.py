"""Deadlines. A long wait says what it is waiting for."""

import logging
import math
import time
from collections.abc import Callable, Iterator

from eagerly_core.errors import InvalidArgumentError

REPORT_EVERY_S = 30.0

_log = logging.getLogger("eagerly")


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        """None or infinity means no limit."""
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise InvalidArgumentError(f"timeout is {timeout!r}. Give a number of seconds above 0, or None.")
        self.timeout = math.inf if timeout is None else float(timeout)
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
            _log.warning("Still waiting after %.0f s for %s", self.elapsed, describe())
        yield max(left, 0.0)
