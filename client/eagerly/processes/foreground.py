"""Runs a server as the whole job of a process."""

import resource
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import TypeVar

T = TypeVar("T")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Stop(BaseException):
    pass


def run_until_signalled(server: Callable[[], AbstractContextManager[T]], on_start: Callable[[T], object]) -> None:
    """SIGINT or SIGTERM stops the server cleanly, also while it starts. A second one ends the process at once."""

    def stop(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        raise _Stop

    with suppress(ValueError):  # macOS refuses its own hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    try:
        with server() as started:
            on_start(started)
            while True:
                # The kernel may hand a signal to one of gRPC's threads, and then this one is not woken for it.
                time.sleep(0.1)
    except _Stop:
        pass
