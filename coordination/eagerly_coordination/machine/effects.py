"""The state machine's output, its *effects*: replies to send, and records to store before those replies are sent.

A *run* is one namespace of keys, locks, members and barriers. An *agent* is a client of the coordinator, and a *stream*
is one connection of an agent.
"""

import copy
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from google.protobuf.message import Message

from eagerly_protos.coordination_pb2 import Reply, Request


class StreamId(NamedTuple):
    """Identifies one connection of one agent. `attempt` counts the agent's connections."""

    agent: str
    attempt: int


class BackupRequest(NamedTuple):
    """A request for one part of a backup. The machine cannot read storage, so its driver answers the request."""

    stream: StreamId
    number: int
    part: int


class RecordKind(StrEnum):
    """The types of stored record. These strings are stored, so they must never change."""

    RUN = "run"
    JOURNAL = "journal"
    EVENT = "event"
    AGENT = "agent"
    REPLY = "reply"
    MEMBER = "member"
    KEY = "key"
    LOCK = "lock"
    ITEM = "item"
    DELIVERY = "delivery"
    BARRIER = "barrier"
    MISSED = "missed"
    NOTICE = "notice"
    PARTICIPANT = "participant"
    HISTORY = "history"
    BACKUP = "backup"
    FLOOR = "floor"


NO_RUN = ""
"""The run's name in the BACKUP and FLOOR records, which describe the whole state. No run has an empty name."""

Record = tuple[str, str, str, bytes]
"""A stored record: its run's name, its `RecordKind`, its own name and its serialized message."""

FinalRequest = tuple[str, Request]
"""An agent's id and its `report_error` or `leave` request. A closing agent does not send either request again."""

_DEFERRABLE_KINDS = frozenset(
    {RecordKind.AGENT, RecordKind.BARRIER, RecordKind.MISSED, RecordKind.JOURNAL, RecordKind.HISTORY}
)
"""Records that may wait in the backlog while storage is full, as may error replies and the removal of an empty run.

A commit is deferred only if all of its writes may wait. A new revision (JOURNAL) is always committed with a key, a lock
or a member, and a barrier that passes (BARRIER) with successful replies. So neither of those is ever deferred.
"""


@dataclass(slots=True)
class Changes:
    """The writes of one atomic commit. Storage first deletes the dropped runs, and then writes the records.

    Attributes:
        dropped_runs: The runs whose records are all deleted.
        records: The messages to store, keyed by run, `RecordKind` and name. None deletes the record.
    """

    dropped_runs: set[str] = field(default_factory=set)
    records: dict[tuple[str, str, str], Message | None] = field(default_factory=dict)

    def snapshot(self) -> "Changes":
        """Return a deep copy. The machine goes on modifying the messages that it has asked to store."""
        return Changes(self.dropped_runs, {key: copy.deepcopy(record) for key, record in self.records.items()})


Outgoing = tuple[StreamId, Reply, bool]
"""A stream, a reply to send on it, and whether the reply is *pushed*: a watch's event, which needs no new request."""


@dataclass(slots=True)
class Effects:
    """Everything that a batch of inputs produced.

    Attributes:
        changes: The writes to commit before any reply is sent, or None if there are none.
        writers: The stream and number of each request that made the changes, to be refused if the commit fails.
        outgoing: The replies to send, in order.
        log_entries: Pairs of a run's name and a description of what happened in that run.
        commands: The command of each request that was handled, for metrics.
        waits: The command and the duration in seconds of each wait that ended, for metrics.
        is_deferrable: Whether the replies may be sent even if storage has no space for the changes.
        final_requests: The requests to pass to the machine that is rebuilt from storage if the commit fails.
        backup_requests: The requests that the driver must answer after the commit.
    """

    changes: Changes | None
    writers: list[tuple[StreamId, int]]
    outgoing: list[Outgoing]
    log_entries: list[tuple[str, str]]
    commands: list[str]
    waits: list[tuple[str, float]]
    is_deferrable: bool
    final_requests: list[FinalRequest]
    backup_requests: list[BackupRequest]


class EffectCollector:
    """Accumulates the effects of the machine's inputs until the server calls `take`.

    A write is *deferrable* if `_DEFERRABLE_KINDS` allows it to wait while storage is full, and *essential* otherwise.
    """

    def __init__(self) -> None:
        self._changes = Changes()
        self._start_batch()

    @property
    def write_counts(self) -> tuple[int, int]:
        """The number of writes in this batch, and the number of those that cannot be deferred."""
        return self._writes, self._essential_writes

    def attribute_writes(self, stream: StreamId, number: int, counts_before: tuple[int, int]) -> None:
        """Attribute to a request the writes, if any, that were made since `write_counts` gave `counts_before`."""
        writes_before, essential_writes_before = counts_before
        if self._essential_writes != essential_writes_before:
            self._essential_writers.append((stream, number))
        elif self._writes != writes_before:
            self._deferrable_writers.append((stream, number))

    def store(self, run: str, kind: RecordKind, name: str, record: Message | None) -> None:
        """Write a record, or delete it if `record` is None."""
        self._changes.records[run, kind, name] = record
        self._writes += 1
        if kind not in _DEFERRABLE_KINDS and not (isinstance(record, Reply) and record.HasField("error")):
            self._essential_writes += 1

    def discard(self, run: str, kind: RecordKind, name: str) -> None:
        """Delete a record that is harmless if it stays. The deletion causes no commit, but joins the next one."""
        self._changes.records[run, kind, name] = None

    def store_with_next_commit(self, run: str, kind: RecordKind, name: str, record: Message) -> None:
        """Write a record that the stored records imply. The write causes no commit, but joins the next one."""
        self._changes.records[run, kind, name] = record

    def drop_run(self, run: str, is_empty: bool) -> None:
        """Delete all of a run's records. The deletion is deferrable only if the run is empty."""
        changes = self._changes
        changes.records = {key: record for key, record in changes.records.items() if key[0] != run}
        changes.dropped_runs.add(run)
        self._writes += 1
        self._essential_writes += not is_empty

    def take(self) -> Effects:
        """Return this batch of effects, and start the next."""
        changes, is_deferrable = self._changes if self._writes else None, not self._essential_writes
        # A deferrable request that shares a failed commit with others is not refused. Its agent sends it again.
        writers = self._deferrable_writers if is_deferrable else self._essential_writers
        effects = Effects(
            changes,
            writers,
            self.outgoing,
            self.log_entries,
            self.commands,
            self.waits,
            is_deferrable,
            self.final_requests,
            self.backup_requests,
        )
        if self._writes:
            self._changes = Changes()
        self._start_batch()
        return effects

    def _start_batch(self) -> None:
        self._writes = self._essential_writes = 0
        self._essential_writers: list[tuple[StreamId, int]] = []
        self._deferrable_writers: list[tuple[StreamId, int]] = []
        self.outgoing: list[Outgoing] = []
        self.log_entries: list[tuple[str, str]] = []
        self.commands: list[str] = []
        self.waits: list[tuple[str, float]] = []
        self.final_requests: list[FinalRequest] = []
        self.backup_requests: list[BackupRequest] = []
