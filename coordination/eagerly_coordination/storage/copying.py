"""Copies a store's records while commits continue, for `eagerly backup`.

A *record* is one serialized piece of the coordinator's state. It is identified by its kind, its name and its *run*,
which is one namespace of keys, locks, members and barriers.

Stopping commits during a copy would stall every agent, and a snapshot would need as much space as the state. So the
store is scanned one page at a time between commits, and every commit since the start of the scan is forwarded too. The
copy is a sequence of *parts*, each a `Commit` message, which the receiver applies in order to an empty store:

- A record that no commit touches has the same value whenever the scan reads it.
- Any other record ends with its latest value, because the changes that follow a page are never older than that page.

The result is therefore exactly the stored state at the moment when the last changes were taken. Only the changes that
wait to be forwarded use extra memory, and a copy fails if they exceed `limits.MAX_BACKUP_LAG_BYTES`.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from typing import TypeVar

from eagerly_coordination import limits
from eagerly_coordination.machine.effects import Record
from eagerly_core.errors import ResourceExhaustedError
from eagerly_protos.state_pb2 import Commit

Write = tuple[str, str, str, bytes | None]
"""A `Record` to write, or one to delete if its data is None."""

W = TypeVar("W", bound=Write)

PAGE_BYTES = 2 << 20
_OVERHEAD_BYTES = 512  # Added to each record's size, so that limits on bytes also bound the number of records.


class Copies:
    """The copies of one store that are in progress. Only the coordinator's event loop may use it."""

    def __init__(self) -> None:
        self._unsent: list[_UnsentChanges] = []

    def forward(self, dropped_runs: Iterable[str], writes: Iterable[Write]) -> None:
        """Add a commit to every copy. The store must call this before a page that reflects the commit is returned."""
        if self._unsent:
            dropped_runs, writes = list(dropped_runs), list(writes)
            for unsent in self._unsent:
                unsent.add(dropped_runs, writes)

    async def copy(self, scan: AsyncIterator[list[Record]]) -> AsyncGenerator[Commit, None]:
        """Yield the parts of one copy.

        Args:
            scan: Yields pages of records with their current values. It must not start until it is iterated, and must
                include every record that stays unchanged from then on.

        Raises:
            ResourceExhaustedError: The store changes faster than the caller takes the parts.
        """
        unsent = _UnsentChanges()
        self._unsent.append(unsent)
        try:
            async for page in scan:
                yield _part(page)
                for part in unsent.take():
                    yield part
            for part in unsent.take():
                yield part
        finally:
            self._unsent.remove(unsent)


class _UnsentChanges:
    """The combined effect of the commits that one copy has yet to forward."""

    def __init__(self) -> None:
        self._dropped_runs: set[str] = set()
        self._writes: dict[str, dict[tuple[str, str], Write]] = {}  # Keyed by run, and then by kind and name.
        self._size_bytes = 0
        self._has_overflowed = False

    def add(self, dropped_runs: Iterable[str], writes: Iterable[Write]) -> None:
        """Add a commit. Past the limit, free the memory at once, and make the next `take` raise."""
        if self._has_overflowed:
            return
        for run in dropped_runs:
            self._dropped_runs.add(run)
            self._size_bytes += len(run) + _OVERHEAD_BYTES
            obsolete_writes = self._writes.pop(run, {})
            self._size_bytes -= sum(map(_size, obsolete_writes.values()))
        for write in writes:
            run, kind, name, _ = write
            run_writes = self._writes.setdefault(run, {})
            if earlier_write := run_writes.get((kind, name)):
                self._size_bytes -= _size(earlier_write)
            run_writes[kind, name] = write
            self._size_bytes += _size(write)
        if self._size_bytes > limits.MAX_BACKUP_LAG_BYTES:
            self._dropped_runs, self._writes = set(), {}
            self._has_overflowed = True

    def take(self) -> Iterator[Commit]:
        """Remove the changes as they are when iteration starts, and yield them as parts."""
        if self._has_overflowed:
            raise ResourceExhaustedError(
                f"The backup fell more than {limits.MAX_BACKUP_LAG_BYTES >> 20} MiB behind the coordinator's writes. "
                "Take it over a faster link, or when agents write less."
            )
        dropped_runs, writes = self._dropped_runs, self._writes
        self._dropped_runs, self._writes, self._size_bytes = set(), {}, 0
        # Each dropped run is wrapped as an empty write, so that `pages` can limit the size of these parts too.
        for page in pages((run, "", "", None) for run in dropped_runs):
            yield Commit(dropped_runs=[run for run, *_ in page])
        yield from map(_part, pages(write for run_writes in writes.values() for write in run_writes.values()))


def pages(records: Iterable[W]) -> Iterator[list[W]]:
    """Group records into pages of about `PAGE_BYTES`. No record is read before its page is asked for."""
    page, size_bytes = [], 0
    for record in records:
        page.append(record)
        size_bytes += _size(record)
        if size_bytes >= PAGE_BYTES:
            yield page
            page, size_bytes = [], 0
    if page:
        yield page


def _size(write: Write) -> int:
    run, _, name, data = write
    return len(run) + len(name) + len(data or b"") + _OVERHEAD_BYTES


def _part(writes: Iterable[Write]) -> Commit:
    part = Commit()
    for run, kind, name, data in writes:
        part.records.add(run=run, kind=kind, name=name, data=data)
    return part


def writes_of(commit: Commit) -> Iterator[Write]:
    """Yield the records that a commit writes or deletes."""
    for record in commit.records:
        yield record.run, record.kind, record.name, record.data if record.HasField("data") else None
