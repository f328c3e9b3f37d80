"""A run's history, which `eagerly events` shows: who joined and departed, what failed, and when.

A *run* is one namespace of keys, locks, members and barriers, and a *member* is a client that has registered as a task.

The history is bounded, but the entries that explain a failure must outlast the others. So joins and normal departures,
of which a large job makes thousands, are kept in one queue, and all other entries in a second. Each queue drops its own
oldest entry. The run's first failure is kept outside both queues, and is never dropped.

Each entry is one stored record. A new entry in a full queue takes over the record of the entry that it drops, so it
costs one write and no deletion.
"""

from collections import deque
from collections.abc import Iterable, Mapping

from eagerly_coordination import limits
from eagerly_coordination.machine.clock import Clock
from eagerly_coordination.machine.effects import EffectCollector, RecordKind
from eagerly_core.text import shortened
from eagerly_protos.coordination_pb2 import HistoryEntry, Member, RunHistory

_ROUTINE_KINDS = frozenset({HistoryEntry.JOINED, HistoryEntry.LEFT})
_FAILURE_KINDS = frozenset(
    {HistoryEntry.DIED, HistoryEntry.FAILED, HistoryEntry.BARRIER_FAILED, HistoryEntry.RUN_FAILED}
)
_KIND_OF_STATE = {
    Member.ALIVE: HistoryEntry.JOINED,
    Member.LEFT: HistoryEntry.LEFT,
    Member.DEAD: HistoryEntry.DIED,
    Member.FAILED: HistoryEntry.FAILED,
}
_FIRST_FAILURE = "first failure"  # The name of that entry's record. The other records have numbers as their names.

_Queue = deque[tuple[str, HistoryEntry]]  # Each entry, with the name of its record, from the oldest to the newest.


class History:
    """The kept entries of one run.

    Attributes:
        first_failure: The run's first death, reported error or failed barrier, or None if there has been none.
    """

    def __init__(self, run: str, effects: EffectCollector, clock: Clock) -> None:
        self._run = run
        self._effects = effects
        self._clock = clock
        self.first_failure: HistoryEntry | None = None
        self._routine: _Queue = deque()
        self._notable: _Queue = deque()
        self._last_number = 0

    def restore(self, records: Mapping[str, bytes], members: Iterable[Member]) -> None:
        """Load the stored entries.

        Args:
            records: The stored entries, keyed by the names of their records.
            members: Every stored state of a member. State in format version 1 has no history, so its history starts
                with the failures among these.
        """
        named_entries = [(name, HistoryEntry.FromString(data)) for name, data in records.items()]
        for name, entry in sorted(named_entries, key=lambda item: item[1].number):
            self._last_number = entry.number  # The newest entry is always kept.
            if name == _FIRST_FAILURE:
                self.first_failure = entry
            else:
                self._queue_for(entry).append((name, entry))
        if not named_entries:
            failures = {
                (member.since, member.task, member.incarnation): member
                for member in members
                if member.state in (Member.DEAD, Member.FAILED)
            }
            for key in sorted(failures):
                name, entry = self._add(_entry_for(failures[key]))
                self._effects.store_with_next_commit(self._run, RecordKind.HISTORY, name, entry)

    def record(self, kind: HistoryEntry.Kind.ValueType, detail: str, task: str = "") -> None:
        """Add an entry with the current time. `detail` says what happened, and `task` to whom, if to one task."""
        entry = HistoryEntry(
            time=self._clock.now, kind=kind, task=task, detail=shortened(detail, limits.MAX_HISTORY_DETAIL_CHARACTERS)
        )
        self._effects.store(self._run, RecordKind.HISTORY, *self._add(entry))

    def record_member(self, member: Member) -> None:
        """Add an entry which says that the member has entered its current state."""
        self._effects.store(self._run, RecordKind.HISTORY, *self._add(_entry_for(member)))

    def describe(self) -> RunHistory:
        """Return the kept entries from the oldest to the newest, and the number of entries that were dropped."""
        entries = [entry for _, entry in (*self._routine, *self._notable)]
        if self.first_failure is not None:
            entries.append(self.first_failure)
        entries.sort(key=lambda entry: entry.number)
        return RunHistory(entries=entries, dropped=self._last_number - len(entries), first_failure=self.first_failure)

    def _queue_for(self, entry: HistoryEntry) -> _Queue:
        return self._routine if entry.kind in _ROUTINE_KINDS else self._notable

    def _add(self, entry: HistoryEntry) -> tuple[str, HistoryEntry]:
        """Number and keep an entry, and return it with the name under which the caller must store it."""
        self._last_number += 1
        entry.number = self._last_number
        if self.first_failure is None and entry.kind in _FAILURE_KINDS:
            self.first_failure = entry
            name = _FIRST_FAILURE
        else:
            queue = self._queue_for(entry)
            if len(queue) >= limits.KEPT_HISTORY_ENTRIES:
                name, _ = queue.popleft()  # The new entry overwrites the record of the oldest one.
            else:
                name = str(entry.number)
            queue.append((name, entry))
        return name, entry


def _entry_for(member: Member) -> HistoryEntry:
    """Return the entry which says that the member has entered its current state."""
    kind = _KIND_OF_STATE[member.state]
    entry = HistoryEntry(
        time=member.since, kind=kind, task=member.task, incarnation=member.incarnation, host=member.host
    )
    if kind in _FAILURE_KINDS:  # A member that joins or leaves may still carry the error of an earlier incarnation.
        entry.detail = shortened(member.error, limits.MAX_HISTORY_DETAIL_CHARACTERS)
    return entry
