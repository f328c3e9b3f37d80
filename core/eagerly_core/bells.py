"""Waking a thread, and doing its work in its place. To wake one costs more than a small op does."""

import _signal  # type: ignore[import-not-found]  # The `signal` module's wrappers take ten times as long.
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

NAP_S = 0.005
NAPS = 20

_INTERRUPTIONS = [getattr(_signal, f"SIG{it}") for it in ("INT", "TERM", "ALRM", "HUP", "QUIT", "USR1", "USR2", "XCPU")]


class Bell:
    def __init__(self, every_s: float | None = None) -> None:
        """The thread looks up at least every `every_s` seconds."""
        self.is_watched = False
        """The thread is looking up every few milliseconds, so what can wait so long need not ring."""
        self._every_s = every_s
        self._naps = 0
        self._rings = SimpleQueue[None]()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def nudge(self) -> None:
        if not self.is_watched:
            self.is_watched = True
            self.ring()

    def wait(self) -> None:
        """Look for work after every call."""
        try:
            self._rings.get(timeout=NAP_S if self.is_watched else self._every_s)
        except Empty:
            self._naps += 1
            if self._naps >= NAPS:
                self._naps, self.is_watched = 0, False


def uninterrupted(action: Callable[[], T]) -> T:
    """Holds back Python's signal handlers, which may raise, until an action that never waits is done."""
    if threading.get_ident() != threading.main_thread().ident:
        return action()
    handlers = {number: it for number in _INTERRUPTIONS if callable(it := _signal.getsignal(number))}
    held: dict[int, Any] = {}
    is_holding = True

    def hold(number: int, frame: Any) -> None:
        if is_holding:
            held[number] = frame
        else:  # Another handler raised before this one had been put back.
            _signal.signal(number, handlers[number])
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, hold)
        return action()
    finally:
        try:
            for number, handler in handlers.items():
                _signal.signal(number, handler)
        finally:
            is_holding = False
        for number, frame in held.items():
            handlers[number](number, frame)
