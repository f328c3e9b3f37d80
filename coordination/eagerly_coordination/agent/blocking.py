"""Agent: the coordinator's client for ordinary code."""

import builtins
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from eagerly_coordination.agent import requests
from eagerly_coordination.agent.joining import DEFAULT_WAIT_S, AgentBase, await_welcome
from eagerly_coordination.agent.results import Event, Member, read_event, read_member
from eagerly_coordination.agent.watches import Watch
from eagerly_core.errors import EagerlyError


class Agent(AgentBase):
    """A client of the coordinator, for any number of threads. Times are seconds, and None means no limit."""

    def insert(self, key: str, value: bytes | str, *, overwrite: bool = False, ephemeral: bool = False) -> None:
        """Raises AlreadyExistsError if the key exists, unless `overwrite`. An ephemeral key goes with this agent."""
        self._connection.ask(requests.insert(key, value, overwrite, ephemeral))

    def get(self, key: str, timeout: float | None = DEFAULT_WAIT_S) -> bytes:
        """Waits until the key exists, and returns its value."""
        return self._connection.ask(requests.get(key, timeout))

    def try_get(self, key: str) -> bytes | None:
        return self._connection.ask(requests.try_get(key))

    def list(self, directory: str = "") -> dict[str, bytes]:
        """All keys below the directory, at any depth, by full key and in order."""
        return self._connection.ask(requests.list_keys(directory))

    def delete(self, key: str) -> int:
        """Deletes the key and everything below it, and returns how many keys that was."""
        return self._connection.ask(requests.delete(key))

    def increment(self, key: str, by: int = 1) -> int:
        """Adds to a decimal integer, which starts at 0, and returns the sum."""
        return self._connection.ask(requests.increment(key, by))

    def compare_and_swap(self, key: str, expected: bytes | str | None, value: bytes | str) -> bool:
        """Writes the value if the key holds `expected`, where None means that it is absent."""
        return self._connection.ask(requests.compare_and_swap(key, expected, value))

    def watch(self, directory: str = "", *, timeout: float | None = None) -> Watch[Event]:
        """The keys below the directory as they are now, then every change. `timeout` bounds each wait."""
        return Watch(self._connection, requests.watch_keys(directory), read_event, timeout)

    @contextmanager
    def lock(self, name: str, timeout: float | None = DEFAULT_WAIT_S) -> Iterator[int]:
        """Holds the lock for a `with` block, and gives a fencing number above that of every earlier holder."""
        lock_request = requests.lock(name, timeout)
        fence = self._connection.ask(lock_request)
        try:
            yield fence
        except BaseException:
            with suppress(EagerlyError):  # The block's own exception says more.
                self._connection.ask(requests.unlock(lock_request))
            raise
        self._connection.ask(requests.unlock(lock_request))

    def barrier(self, name: str, *, tasks: Iterable[str] | None = None, timeout: float | None = DEFAULT_WAIT_S) -> None:
        """Waits until `tasks`, by default all, have arrived. An error's `.missing` says who did not, and why."""
        self._connection.ask(requests.barrier(name, tasks, timeout))

    def cancel_barrier(self, name: str) -> None:
        """Fails the barrier's current round, for those who wait and those still to come."""
        self._connection.ask(requests.cancel_barrier(name))

    def wait_for_all(self, timeout: float | None = DEFAULT_WAIT_S) -> None:
        """Waits until every task of the declared jobs has registered."""
        self._connection.ask(requests.wait_for_all(timeout))

    def members(self) -> dict[str, Member]:
        return self._connection.ask(requests.members())

    def watch_members(self, *, timeout: float | None = None) -> Watch[Member]:
        """Every member as it is now, then each again whenever it changes. `timeout` bounds each wait."""
        return Watch(self._connection, requests.watch_members(), read_member, timeout)

    def alive_tasks(self, timeout: float | None = DEFAULT_WAIT_S) -> builtins.list[str]:
        """Waits until every live member has called this too, and gives them all the same list."""
        return self._connection.ask(requests.alive_tasks(timeout))

    def report_error(self, error: BaseException | str) -> None:
        """Marks this member as failed, and tells those who wait for it why."""
        self._connection.ask(requests.report_error(error))

    def close(self) -> None:
        """Leaves the run. Calls that other threads have under way raise CancelledError."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._connection.close(error)

    def _on_start(self) -> None:
        await_welcome(self._connection)
