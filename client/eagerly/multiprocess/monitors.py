"""Lets the parent process follow a task's function while it runs, and not only learn how it ended.

A `Monitor` is passed to a runner or a pool in place of a function. The tasks run the function that it wraps, and send
it notices over their pipes. The monitor also owns the deadline, which it can stop or bring forward. The `eagerly`
pytest marker uses this to hear of a failure before the test's teardown, and to stop the clock for a debugger.
"""

from __future__ import annotations

import abc
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from eagerly_core.waiting import Deadline

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_POLL_INTERVAL_S = 0.2


@dataclass(frozen=True)
class Notice:
    """The base class of the messages that a task sends to its function's `Monitor`."""


class ParentChannel:
    """A task's access to its pipe to the parent.

    Attributes:
        borrow: Returns a context manager that holds the pipe's lock and yields the pipe. `task_main` sets it.
    """

    borrow: ClassVar[Callable[[], AbstractContextManager[Connection]]]

    @classmethod
    def send(cls, notice: Notice) -> None:
        """Send a notice that has no reply."""
        with cls.borrow() as channel:
            channel.send(notice)


class AdjustableDeadline(Deadline):
    """A deadline that any thread can suspend or bring forward while another thread waits for it."""

    def __init__(self, timeout: float | None) -> None:
        super().__init__(timeout)
        self._lock = threading.Lock()  # Guards `_start`, `_suspended_at` and changes to `timeout`.
        self._suspended_at: float | None = None

    @property
    def elapsed(self) -> float:
        """The seconds since the deadline was created, not counting those for which it was suspended."""
        with self._lock:
            return (self._suspended_at or time.monotonic()) - self._start

    def suspend(self) -> None:
        """Stop the clock until `resume` is called."""
        with self._lock:
            self._suspended_at = self._suspended_at or time.monotonic()

    def resume(self) -> None:
        """Restart the clock, if it is stopped."""
        with self._lock:
            if self._suspended_at is not None:
                self._start += time.monotonic() - self._suspended_at
                self._suspended_at = None

    def shorten(self, remaining_s: float) -> None:
        """Leave at most `remaining_s` seconds until the deadline."""
        timeout = self.elapsed + remaining_s
        with self._lock:
            self.timeout = min(self.timeout, timeout)

    def wait_intervals(self, describe: Callable[[], str], slack_s: float = 0.0) -> Iterator[float]:
        """Yield intervals that last until the deadline. They are short, so that a change takes effect soon."""
        while self.timeout + slack_s > self.elapsed:
            yield _POLL_INTERVAL_S
        yield 0.0


class Monitor(abc.ABC):
    """Wraps the function that the tasks run, and handles their notices in the parent.

    In each method, `process` is the task's `TaskProcess`, whose module imports this one.

    Attributes:
        function: The function, which takes a `Task`. Only this is sent to the tasks.
        deadline: Replaces the timeout that is given to `MultiProcessRunner.join` or `Pool.run`.
    """

    def __init__(self, function: Callable[..., Any], timeout: float | None) -> None:
        self.function = function
        self.deadline = AdjustableDeadline(timeout)

    def __call__(self, *arguments: Any) -> Any:
        """Call the function, so that a monitor can be given wherever a function can."""
        return self.function(*arguments)

    @abc.abstractmethod
    def on_start(self, process: Any) -> None:
        """Note that the function has been submitted to a process. A restart submits it to another one."""

    @abc.abstractmethod
    def on_notice(self, process: Any, notice: Notice, channel: Connection) -> None:
        """Handle a notice, and send any reply on `channel`. Runs on the process's channel thread."""

    @abc.abstractmethod
    def on_end(self, process: Any) -> None:
        """Note that the function has ended, or that its process has died. Runs on the process's channel thread."""


def deadline_for(fn: Callable[..., Any], timeout: float | None) -> Deadline:
    """Return the deadline of `fn` if it is a `Monitor`, and otherwise a new deadline."""
    return fn.deadline if isinstance(fn, Monitor) else Deadline(timeout)


def grace_intervals(deadline: Deadline, grace_s: float) -> Iterator[float]:
    """Yield intervals to wait for, until `grace_s` seconds have passed on the deadline's clock or it has expired."""
    end = deadline.elapsed + grace_s
    while (left_s := min(end - deadline.elapsed, deadline.remaining)) > 0:
        yield max(left_s, 0.01)  # The lower limit prevents a busy loop while the clock is stopped.
    yield 0.0
