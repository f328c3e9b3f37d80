"""Bounded caches for decisions that depend on the set of devices, such as where an op runs.

All of these caches are cleared together whenever a context (a connection to a cluster) opens or closes, or its workers
change. They have no lock, so a thread may finish computing a value after the clearing that made the value wrong. Each
clearing therefore starts a new *epoch*, and a value that was computed in an earlier epoch is not stored.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, TypeVar

from eagerly_core.interrupts import WeakValues, run_atomically

K = TypeVar("K")
V = TypeVar("V")

_caches: "WeakValues[int, Cache[Any, Any]]" = WeakValues()
_epoch = [0]  # A list, because `run_atomically` takes only C callables, such as this list's `__setitem__`.
_next_epoch = count(1).__next__


class Cache(dict[K, V]):
    """A dict that `clear_all` empties. Write to it with `keep`, which evicts the older half when it is full."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        _caches.setdefault(id(self), self)

    def keep(self, key: K, value: V, start_epoch: int) -> V:
        """Store a value unless the caches were cleared while it was being computed, and return the value.

        Args:
            key: The key to store the value under.
            value: The value to store.
            start_epoch: What `epoch()` returned before the computation of the value began.
        """
        if len(self) >= self._capacity:
            for old_key in list(self)[: self._capacity // 2]:
                self.pop(old_key, None)
        self[key] = value
        if start_epoch != _epoch[0]:  # Checking after the store also catches a clearing that comes just before it.
            self.pop(key, None)
        return value


def epoch() -> int:
    """Return a number that changes whenever the caches are cleared."""
    return _epoch[0]


def clear_all(*changes: Callable[[], object]) -> None:
    """Empty every cache.

    Args:
        changes: C callables that make the cached decisions wrong. They run in one step with the clearing, so that an
            interrupt cannot leave such a decision behind.
    """
    caches = _caches.values()
    # Freeing a value may run a Python finalizer, during which an interrupt could split the atomic step. These copies
    # keep the values alive until the step is over.
    contents = [cache.copy() for cache in caches]
    run_atomically(*changes, partial(_epoch.__setitem__, 0, _next_epoch()), *[cache.clear for cache in caches])
    del contents
    for cache in _caches.values():  # Another thread may have made and filled a cache just before the step.
        cache.clear()
