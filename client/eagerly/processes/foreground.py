"""Runs a server in the foreground of a process until a signal stops it."""

import resource
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import TypeVar

T = TypeVar("T")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Stop(BaseException):
    """Raised by the signal handler to unwind the main thread. `except Exception` does not catch it."""


def run_until_signalled(
    server: Callable[[], AbstractContextManager[T]],
    on_start: Callable[[T], object],
    on_hangup: Callable[[T], object] | None = None,
) -> None:
    """Run a server until SIGINT or SIGTERM arrives, and then stop it cleanly. Call this on the main thread.

    A signal also interrupts the server's start-up, and a second signal ends the process at once. The limit on open
    files is raised to its maximum first.

    Args:
        server: Returns a context manager that starts the server on entry and stops it on exit.
        on_start: Called with the server once it has started.
        on_hangup: Called with the server after each SIGHUP. Without it, that signal ends the process.
    """
    hangups = deque[int](maxlen=1)  # The handler only records the signal, since it can interrupt any code.

    def stop(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        raise _Stop

    with suppress(ValueError):  # macOS rejects a soft limit that equals its reported hard limit.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    if on_hangup is not None:
        signal.signal(signal.SIGHUP, lambda number, _: hangups.append(number))
    try:
        with server() as started:
            on_start(started)
            while True:
                # Poll, because the kernel may deliver a signal to one of gRPC's threads without waking this thread.
                time.sleep(0.1)
                if hangups and on_hangup is not None:
                    hangups.clear()
                    on_hangup(started)
    except _Stop:
        pass
