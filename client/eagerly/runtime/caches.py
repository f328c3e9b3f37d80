"""Bounded caches of decisions that hold only for as long as the set of devices stays as it is."""

import weakref
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_all: "weakref.WeakValueDictionary[int, Cache[Any, Any]]" = weakref.WeakValueDictionary()
_epoch = 0


class Cache(dict[K, V]):
    """Read it as a dict. When it is full, the older half goes."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        _all[id(self)] = self

    def keep(self, key: K, value: V, decided_in: int) -> V:
        """`decided_in` is the `epoch()` from before the decision, which another thread may have overtaken."""
        if len(self) >= self._capacity:
            for old in list(self)[: self._capacity // 2]:
                self.pop(old, None)
        self[key] = value
        if decided_in != _epoch:
            self.pop(key, None)
        return value


def epoch() -> int:
    return _epoch


def clear_all() -> None:
    global _epoch
    _epoch += 1
    for reference in _all.valuerefs():
        if cache := reference():
            cache.clear()
