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

    async def load(self) -> Iterable[Record]:
        """Every record, as of the last commit that succeeded."""

    async def commit(self, changes: Changes) -> None:
        """Returns once all of the changes are durable, or raises an EagerlyError with none of them made.

        The messages in `changes` may be altered as soon as this first yields, so serialise them before that.
        """

    async def close(self) -> None: ...


def open_storage(state: str | os.PathLike[str] | None) -> Storage:
    """Touches nothing until the first `load`."""
    if state is None or state == "memory":
        return MemoryStorage()
    if "://" in os.fspath(state) or not state:
        raise InvalidArgumentError(f"state is {state!r}. Give the path of a SQLite file, or 'memory'.")
    from eagerly_coordination.storage.sqlite import SqliteStorage

    return SqliteStorage(state)
