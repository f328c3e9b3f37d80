"""Where a coordinator keeps its records."""

import os
from collections.abc import Iterable
from typing import Protocol

from eagerly_coordination.machine.effects import Changes, Record
from eagerly_coordination.storage.memory import MemoryStorage
from eagerly_core.errors import InvalidArgumentError


class Storage(Protocol):
    @property
    def durable(self) -> bool:
        """Whether records outlive the process. If not, the coordinator does not bother to commit them."""

    @property
    def is_shared(self) -> bool:
        """Whether other coordinators use it too, of which one at a time leads."""

    @property
    def generation(self) -> int:
        """A number that rises whenever the store may hold changes other than the commits that succeeded here."""

    def is_current(self) -> bool:
        """Whether what was loaded is surely still the whole truth."""

    async def check(self) -> None:
        """Raises if a shared store cannot be reached, or is not one that we can use."""

    async def load(self) -> Iterable[Record]:
        """Every record, as of the last commit that succeeded. On a shared store it first waits to lead."""

    async def commit(self, changes: Changes) -> None:
        """Returns once all of the changes are durable, or raises an EagerlyError with none of them made.

        UnavailableError means that the outcome is unknown: all of the changes may have been made. The caller must
        then call `load`, which settles it. A commit with no changes still writes, so it tests whether there is room.
        The messages in `changes` may be altered as soon as this first yields, so serialise them before that.
        """

    async def close(self) -> None: ...


def open_storage(state: str | os.PathLike[str] | None) -> Storage:
    """Touches nothing until the first `load`."""
    if state is None or state == "memory":
        return MemoryStorage()
    if isinstance(state, str) and state.startswith("etcd://"):
        from eagerly_coordination.storage.etcd import EtcdStorage

        return EtcdStorage(state)
    if "://" in os.fspath(state) or not state:
        raise InvalidArgumentError(f"state is {state!r}. Give the path of a SQLite file, 'memory' or 'etcd://...'.")
    from eagerly_coordination.storage.sqlite import SqliteStorage

    return SqliteStorage(state)
