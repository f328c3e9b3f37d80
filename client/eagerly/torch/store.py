"""torch.distributed.Store, as an agent's keys."""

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

_QUEUES = "%queues"  # No escaped key looks like this.

_live_stores: list["Store"] = []
"""torch keeps only the C++ half of a store, and calls into a Python half that would be gone."""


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
        self._agent.insert(self._path(key), value, overwrite=True)

    @_with_torch_errors
    def get(self, key: str) -> bytes:
        return self._agent.get(self._path(key), self._seconds(None))

    @_with_torch_errors
    def add(self, key: str, amount: int) -> int:
        return self._agent.increment(self._path(key), amount)

    @_with_torch_errors
    def append(self, key: str, value: bytes | str) -> None:
        while True:
            old = self._agent.try_get(self._path(key))
            if self._agent.compare_and_swap(self._path(key), old, (old or b"") + _bytes(value)):
                return

    @_with_torch_errors
    def compare_set(self, key: str, expected_value: bytes | str, desired_value: bytes | str) -> bytes:
        """Gives what the key then holds or, if it is still absent, what was expected."""
        while True:
            old = self._agent.try_get(self._path(key))
            if (old or b"") != _bytes(expected_value):
                return _bytes(expected_value) if old is None else old
            if self._agent.compare_and_swap(self._path(key), old, desired_value):
                return _bytes(desired_value)

    @_with_torch_errors
    def check(self, keys: Sequence[str]) -> bool:
        return all(self._agent.try_get(self._path(key)) is not None or self.queue_len(key) for key in keys)

    @_with_torch_errors
    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        seconds, start = self._seconds(timeout), time.monotonic()
        for key in keys:
            self._agent.get(self._path(key), seconds and max(start + seconds - time.monotonic(), 0.001))

    @_with_torch_errors
    def delete_key(self, key: str) -> bool:
        return self._agent.try_get(self._path(key)) is not None and bool(self._agent.delete(self._path(key)))

    @_with_torch_errors
    def list_keys(self) -> list[str]:
        depth = len(list(filter(None, self._prefix.split("/"))))
        paths = [key.split("/")[depth:] for key in self._agent.list(self._prefix)]
        return ["" if name == "%" else unquote(name) for name, *deeper in paths if not deeper]

    def num_keys(self) -> int:
        return len(self.list_keys())

    deleteKey, getNumKeys = delete_key, num_keys  # torch's C++ looks for these two by such names.

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return list(map(self.get, keys))

    def multi_set(self, keys: Sequence[str], values: Sequence[bytes | str]) -> None:
        for key, value in list(zip(keys, values, strict=True)):
            self.set(key, value)

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> "Store":
        """An agent serves any number of threads, so only the time-out is the clone's own."""
        other = Store(self._agent, self._prefix)
        other.set_timeout(self.timeout)
        return other

    @_with_torch_errors
    def queue_push(self, key: str, value: bytes | str) -> None:
        position = self._agent.increment(f"{self._queue(key)}/pushed")
        self._agent.insert(f"{self._queue(key)}/items/{position:020}", value)

    @_with_torch_errors
    def queue_pop(self, key: str, block: bool = True) -> bytes:
        """Whoever deletes an item has it."""
        items = f"{self._queue(key)}/items"
        if not block:
            for item, value in self._agent.list(items).items():
                if self._agent.delete(item):
                    return value
            raise distributed.QueueEmptyError(f"The queue {key!r} is empty.")
        with self._agent.watch(items, timeout=self._seconds(None)) as events:
            return next(event.value for event in events if event.value is not None and self._agent.delete(event.key))

    @_with_torch_errors
    def queue_len(self, key: str) -> int:
        return len(self._agent.list(f"{self._queue(key)}/items"))

    def _path(self, key: str) -> str:
        return f"{self._prefix}/{_escaped(key)}"

    def _queue(self, key: str) -> str:
        return f"{self._prefix}/{_QUEUES}/{_escaped(key)}"

    def _seconds(self, timeout: timedelta | None) -> float | None:
        """To torch, 0 means no limit."""
        return (self.timeout if timeout is None else timeout).total_seconds() or None


def _escaped(key: str) -> str:
    return quote(key, safe=" :,=@+") or "%"


def _bytes(value: bytes | str) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)
