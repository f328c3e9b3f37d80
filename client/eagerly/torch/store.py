"""An implementation of `torch.distributed.Store` on top of an `Agent`, which is a client of eagerly's coordinator.

Each torch key is escaped and stored directly below the store's prefix. A queue is a directory with a counter, `pushed`,
and one key for each item, which is named by its zero-padded position so that the keys sort in order.
"""

import functools
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, ParamSpec, TypeVar
from urllib.parse import quote, unquote

from torch import distributed

from eagerly_core import errors

if TYPE_CHECKING:
    from eagerly_coordination.agent.blocking import Agent

P = ParamSpec("P")
T = TypeVar("T")

_QUEUES = "%queues"  # The directory of all queues. No escaped key can equal it, because "%q" is not a URL escape.

_live_stores: list["Store"] = []
"""Keeps each store alive until its agent closes.

torch references only the store's C++ base object, so the Python object that has the methods could be collected in use.
"""


def _with_torch_errors(method: Callable[P, T]) -> Callable[P, T]:
    """Make a method raise the errors that torch and its users catch. The agent's error becomes the cause."""

    @functools.wraps(method)
    def translated(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(*args, **kwargs)
        except errors.InvalidTypeError:  # It is a TypeError, which is also what torch's own stores raise.
            raise
        except (errors.UnavailableError, errors.AbortedError, errors.CancelledError) as error:
            raise distributed.DistNetworkError(str(error)) from error
        except errors.EagerlyError as error:
            raise distributed.DistStoreError(str(error)) from error

    return translated


class Store(distributed.Store):  # type: ignore[misc]
    """A `torch.distributed.Store` that keeps its keys on the coordinator.

    Its methods raise `DistNetworkError` if the coordinator is out of reach or has lost its state, or if the agent is
    closed. They raise `DistStoreError` if a wait times out or the coordinator refuses the request.

    Args:
        agent: The connection to the coordinator.
        prefix: The directory that holds the keys. torch's keys are flat, so a slash in one is escaped as in a URL.
    """

    def __init__(self, agent: "Agent", prefix: str = "") -> None:
        # Every torchrun launcher imports this module, whichever back end it uses, and must not pay for loading gRPC.
        from eagerly_coordination.agent.joining import connection_of

        super().__init__()
        self._agent = agent
        self._prefix = prefix
        _live_stores[:] = [self, *(store for store in _live_stores if not connection_of(store._agent).has_ended)]

    @_with_torch_errors
    def set(self, key: str, value: bytes | str) -> None:
        """Store a value, replacing any earlier value.

        Args:
            key: The key to write.
            value: The value. A string is stored as UTF-8.
        """
        self._agent.insert(self._path(key), value, overwrite=True)

    @_with_torch_errors
    def get(self, key: str) -> bytes:
        """Wait until a key exists, for at most the store's timeout, and read it.

        Args:
            key: The key to read.

        Returns:
            The key's value.
        """
        return self._agent.get(self._path(key), self._seconds())

    @_with_torch_errors
    def add(self, key: str, amount: int) -> int:
        """Atomically add to a counter.

        Args:
            key: The counter's key. A key that does not exist counts as 0.
            amount: The number to add.

        Returns:
            The counter's new value.
        """
        return self._agent.increment(self._path(key), amount)

    @_with_torch_errors
    def append(self, key: str, value: bytes | str) -> None:
        """Atomically append to a key's value, creating the key if it does not exist.

        Args:
            key: The key to write.
            value: The data to append.
        """
        while True:
            old = self._agent.try_get(self._path(key))
            if self._agent.compare_and_swap(self._path(key), old, (old or b"") + _bytes(value)):
                return

    @_with_torch_errors
    def compare_set(self, key: str, expected_value: bytes | str, desired_value: bytes | str) -> bytes:
        """Atomically write a key if its current value is the expected one.

        Args:
            key: The key to write.
            expected_value: The value that the key must have. An empty value also matches a key that does not exist.
            desired_value: The new value.

        Returns:
            The key's value after the call, or `expected_value` if the key still does not exist.
        """
        while True:
            old = self._agent.try_get(self._path(key))
            if (old or b"") != _bytes(expected_value):
                return _bytes(expected_value) if old is None else old
            if self._agent.compare_and_swap(self._path(key), old, desired_value):
                return _bytes(desired_value)

    @_with_torch_errors
    def check(self, keys: Sequence[str]) -> bool:
        """Check whether keys exist, without waiting for them.

        Args:
            keys: The keys to look for. A queue that is not empty counts as a key.

        Returns:
            Whether all of the keys exist.
        """
        return all(self._agent.try_get(self._path(key)) is not None or self.queue_len(key) for key in keys)

    @_with_torch_errors
    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        """Wait until all of the keys exist.

        Args:
            keys: The keys to wait for.
            timeout: The total time to wait. The default is the store's timeout, and zero means no limit.
        """
        seconds, start = self._seconds(timeout), time.monotonic()
        for key in keys:
            remaining_s = None if seconds is None else max(start + seconds - time.monotonic(), 0.001)
            self._agent.get(self._path(key), remaining_s)

    @_with_torch_errors
    def delete_key(self, key: str) -> bool:
        """Delete a key.

        Args:
            key: The key to delete.

        Returns:
            Whether the key existed.
        """
        return self._agent.try_get(self._path(key)) is not None and bool(self._agent.delete(self._path(key)))

    @_with_torch_errors
    def list_keys(self) -> list[str]:
        """Return the store's keys, not including its queues."""
        depth = len(list(filter(None, self._prefix.split("/"))))
        paths = [key.split("/")[depth:] for key in self._agent.list(self._prefix)]
        return ["" if name == "%" else unquote(name) for name, *deeper in paths if not deeper]

    def num_keys(self) -> int:
        """Return the number of keys in the store, not including its queues."""
        return len(self.list_keys())

    deleteKey, getNumKeys = delete_key, num_keys  # torch's C++ code looks up these methods by these names.

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        """Read several keys, waiting for each as `get` does.

        Args:
            keys: The keys to read.

        Returns:
            The values, in the order of `keys`.
        """
        return list(map(self.get, keys))

    def multi_set(self, keys: Sequence[str], values: Sequence[bytes | str]) -> None:
        """Store several values, one after another. The writes are not atomic as a group.

        Args:
            keys: The keys to write.
            values: One value for each key.

        Raises:
            ValueError: The lengths of `keys` and `values` differ. Nothing is written.
        """
        for key, value in list(zip(keys, values, strict=True)):  # `list` checks the lengths before the first write.
            self.set(key, value)

    def has_extended_api(self) -> bool:
        """Return True, which tells torch that `append`, `multi_get` and `multi_set` are supported."""
        return True

    def clone(self) -> "Store":
        """Return a store with the same keys and its own timeout. It shares this store's agent, which is thread-safe."""
        other = Store(self._agent, self._prefix)
        other.set_timeout(self.timeout)
        return other

    @_with_torch_errors
    def queue_push(self, key: str, value: bytes | str) -> None:
        """Add an item to the back of a queue.

        Args:
            key: The queue's name.
            value: The item.
        """
        position = self._agent.increment(f"{self._queue(key)}/pushed")
        self._agent.insert(f"{self._queue(key)}/items/{position:020}", value)

    @_with_torch_errors
    def queue_pop(self, key: str, block: bool = True) -> bytes:
        """Remove the item at the front of a queue. Each item goes to exactly one caller.

        Args:
            key: The queue's name.
            block: Whether to wait for an item, for at most the store's timeout, if the queue is empty.

        Returns:
            The item.

        Raises:
            QueueEmptyError: The queue is empty and `block` is false.
        """
        # Several callers may see the same item. It belongs to the caller whose deletion succeeds.
        items = f"{self._queue(key)}/items"
        if not block:
            for item, value in self._agent.list(items).items():
                if self._agent.delete(item):
                    return value
            raise distributed.QueueEmptyError(f"The queue {key!r} is empty.")
        with self._agent.watch(items, timeout=self._seconds()) as events:
            return next(event.value for event in events if event.value is not None and self._agent.delete(event.key))

    @_with_torch_errors
    def queue_len(self, key: str) -> int:
        """Count the items in a queue.

        Args:
            key: The queue's name.

        Returns:
            The number of items, which is 0 for a queue that has never been used.
        """
        return len(self._agent.list(f"{self._queue(key)}/items"))

    def _path(self, key: str) -> str:
        return f"{self._prefix}/{_escaped(key)}"

    def _queue(self, key: str) -> str:
        return f"{self._prefix}/{_QUEUES}/{_escaped(key)}"

    def _seconds(self, timeout: timedelta | None = None) -> float | None:
        """Convert a timeout, by default the store's, to seconds. Return None for zero, torch's "no limit"."""
        return (self.timeout if timeout is None else timeout).total_seconds() or None


def _escaped(key: str) -> str:
    """Escape a torch key so that it is one path component. The empty key becomes "%"."""
    return quote(key, safe=" :,=@+") or "%"


def _bytes(value: bytes | str) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
