"""The interface to the storage of a coordinator's records, and the choice between memory, SQLite and etcd.

A *record* is one serialized piece of the coordinator's state. It is identified by its kind, its name and its *run*,
which is one namespace of keys, locks, members and barriers.
"""

import os
from collections.abc import AsyncGenerator, Iterable
from typing import Protocol

from eagerly_coordination.machine.effects import Changes, Record
from eagerly_coordination.storage.memory import MemoryStorage
from eagerly_core.errors import InvalidArgumentError
from eagerly_protos.state_pb2 import Commit

FORMAT_VERSION = 2
"""The version of the format in SQLite and in etcd. It must rise whenever an older coordinator would ignore a record.

Every record of version 1 is valid in version 2. So a store migrates by raising its version together with its first
commit, and an older coordinator can use it until then.
"""


class Storage(Protocol):
    """A store of records with atomic commits. Only the coordinator's event loop may call it."""

    @property
    def durable(self) -> bool:
        """Whether records outlive the process. If they do not, the coordinator makes no commits."""

    @property
    def is_shared(self) -> bool:
        """Whether several coordinators use this storage, with one of them leading at a time."""

    @property
    def generation(self) -> int:
        """A number that rises whenever the store may hold changes other than the commits that succeeded here.

        That happens when another coordinator may have led, or when the outcome of a commit is unknown. The caller then
        discards the changes that it has not stored yet, because they could overwrite newer ones.
        """

    def is_current(self) -> bool:
        """Return whether it is certain that no other coordinator has written since the last `load`."""

    async def check(self) -> None:
        """Raise an EagerlyError if shared storage is unreachable, or holds data that this version cannot use."""

    async def load(self) -> Iterable[Record]:
        """Return all records as of the last successful commit. Shared storage first waits to become the leader."""

    async def commit(self, changes: Changes) -> None:
        """Make all of the changes durable, or raise an EagerlyError and make none of them.

        UnavailableError alone is different: it means that the outcome is unknown, and all of the changes may have been
        made. The caller must then call `load`, which settles the outcome. A commit with no changes still writes, so it
        tests whether there is free space.

        The caller may modify the messages in `changes` as soon as this coroutine first yields, so an implementation
        must serialize them before that.
        """

    def copy(self) -> AsyncGenerator[Commit, None]:
        """Return the parts of a consistent copy, as `copying.py` describes. Commits may continue meanwhile.

        The copy is valid only if the store stays current and keeps its generation until the last part.
        """

    async def close(self) -> None:
        """Release the file or the leadership, so that another coordinator can use the storage."""


def open_storage(state: str | os.PathLike[str] | None) -> Storage:
    """Return the storage that the coordinator's `state` option names. No file is opened and no request is sent yet."""
    if state is None or state == "memory":
        return MemoryStorage()
    if isinstance(state, str) and state.startswith("etcd://"):
        from eagerly_coordination.storage.etcd import EtcdStorage

        return EtcdStorage(state)
    if "://" in os.fspath(state) or not state:
        raise InvalidArgumentError(f"state is {state!r}. Give the path of a SQLite file, 'memory' or 'etcd://...'.")
    from eagerly_coordination.storage.sqlite import SqliteStorage

    return SqliteStorage(state)
