"""Bounded caches of decisions that hold only for as long as the set of devices stays as it is."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, TypeVar

from eagerly_core.interrupts import WeakValues, run_atomically

K = TypeVar("K")
V = TypeVar("V")

_caches: "WeakValues[int, Cache[Any, Any]]" = WeakValues()
_epoch = [0]
_next_epoch = count(1).__next__


class Cache(dict[K, V]):
    """Read it as a dict. When it is full, the older half goes."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        _caches.setdefault(id(self), self)

    def keep(self, key: K, value: V, start_epoch: int) -> V:
        """`start_epoch` is the `epoch()` from before the decision, which another thread may have overtaken."""
        if len(self) >= self._capacity:
            for old_key in list(self)[: self._capacity // 2]:
                self.pop(old_key, None)
        self[key] = value
        if start_epoch != _epoch[0]:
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
    # These copies postpone the finalizers of the cached values until the step is over.
    contents = [cache.copy() for cache in caches]
    run_atomically(*changes, partial(_epoch.__setitem__, 0, _next_epoch()), *[cache.clear for cache in caches])
    del contents
    for cache in _caches.values():  # Another thread may have made and filled a cache just before the step.
        cache.clear()
