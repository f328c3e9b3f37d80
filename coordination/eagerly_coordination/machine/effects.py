"""All that comes out of the machine: replies to send, and records to store before they are sent."""

import copy
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from google.protobuf.message import Message

from eagerly_protos.coordination_pb2 import Reply, Request


class StreamId(NamedTuple):
    """One connection of one agent."""

    agent: str
    attempt: int


class RecordKind(StrEnum):
    """The kinds of record. These strings are stored, so they never change."""

    RUN = "run"
    JOURNAL = "journal"
    EVENT = "event"
    AGENT = "agent"
    REPLY = "reply"
    MEMBER = "member"
    KEY = "key"
    LOCK = "lock"
    BARRIER = "barrier"
    MISSED = "missed"


Record = tuple[str, str, str, bytes]
"""A run, a kind, a name and the serialised message."""

FinalRequest = tuple[str, Request]
"""An agent's id, and a `report_error` or `leave` request from it. An agent that is closing sends neither again."""

_DEFERRABLE_KINDS = frozenset({RecordKind.AGENT, RecordKind.BARRIER, RecordKind.MISSED, RecordKind.JOURNAL})
"""Records that may wait in the backlog of full storage, as may error replies and the removal of a blank run.

A new revision always comes with a key, a lock or a member, and a barrier that passes comes with successful replies.
So neither is ever deferred.
"""


@dataclass
class Changes:
    """To be committed as one: first drop the runs, then write the records. None deletes a record."""

    dropped_runs: set[str] = field(default_factory=set)
    records: dict[tuple[str, str, str], Message | None] = field(default_factory=dict)

    def snapshot(self) -> "Changes":
        """Return a copy that the machine cannot alter. The machine goes on using the messages that it stores."""
        return Changes(self.dropped_runs, {key: copy.deepcopy(record) for key, record in self.records.items()})


class Outgoing(NamedTuple):
    stream: StreamId
    reply: Reply
    pushed: bool  # A watch's event, which can pile up without the agent asking for anything.


class Effects(NamedTuple):
    changes: Changes | None
    writers: list[tuple[StreamId, int]]  # The requests that made the changes, to be refused if the commit fails.
    outgoing: list[Outgoing]
    log_entries: list[tuple[str, str]]  # For the log: a run, and what happened in it.
    commands: list[str]  # For metrics, as are the commands that have finished waiting, with their seconds.
    waits: list[tuple[str, float]]
    is_deferrable: bool  # Whether the replies may be sent even if storage has no room for the changes.
    final_requests: list[FinalRequest]  # To be given to the next machine if the commit fails.


class EffectCollector:
    """Gathers the effects of the machine's inputs until its driver takes them."""

    def __init__(self) -> None:
        self._changes = Changes()
        self._start_batch()

    @property
    def write_counts(self) -> tuple[int, int]:
        """The number of writes in this batch, and the number of those that cannot be deferred."""
        return self._writes, self._essential_writes

    def attribute_writes(self, stream: StreamId, number: int, counts_before: tuple[int, int]) -> None:
        """Attribute to a request the writes, if any, that were made since `write_counts` gave `counts_before`."""
        if self._essential_writes != counts_before[1]:
            self._essential_writers.append((stream, number))
        elif self._writes != counts_before[0]:
            self._deferrable_writers.append((stream, number))

    def store(self, run: str, kind: RecordKind, name: str, record: Message | None) -> None:
        """Write a record, or delete it if `record` is None."""
        self._changes.records[run, kind, name] = record
        self._writes += 1
        if kind not in _DEFERRABLE_KINDS and not (isinstance(record, Reply) and record.HasField("error")):
            self._essential_writes += 1

    def discard(self, run: str, kind: RecordKind, name: str) -> None:
        """Delete a record that does no harm if it stays, so the deletion can wait for the next commit."""
        self._changes.records[run, kind, name] = None

    def drop_run(self, run: str, is_empty: bool) -> None:
        """Delete all of a run's records."""
        changes = self._changes
        changes.records = {key: record for key, record in changes.records.items() if key[0] != run}
        changes.dropped_runs.add(run)
        self._writes += 1
        self._essential_writes += not is_empty

    def take(self) -> Effects:
        """Return this batch of effects, and start the next."""
        effects = Effects(
            self._changes if self._writes else None,
            # A deferrable request that shares a failed commit with others is not refused. Its agent sends it again.
            self._essential_writers if self._essential_writes else self._deferrable_writers,
            self.outgoing,
            self.log_entries,
            self.commands,
            self.waits,
            not self._essential_writes,
            self.final_requests,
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
