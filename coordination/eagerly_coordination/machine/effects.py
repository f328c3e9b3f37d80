"""All that comes out of the machine: replies to send, and records to store before they are sent."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from google.protobuf.message import Message

from eagerly_protos.coordination_pb2 import Reply


class Stream(NamedTuple):
    """One connection of one agent."""

    agent: str
    attempt: int


class Kind(StrEnum):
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


@dataclass
class Changes:
    """To be committed as one: first drop the runs, then write the records. None deletes a record."""

    dropped_runs: set[str] = field(default_factory=set)
    records: dict[tuple[str, str, str], Message | None] = field(default_factory=dict)


class Outgoing(NamedTuple):
    stream: Stream
    reply: Reply
    pushed: bool  # A watch's event, which can pile up without the agent asking for anything.


class Effects(NamedTuple):
    changes: Changes | None
    writers: list[tuple[Stream, int]]  # The requests that made the changes, to be refused if the commit fails.
    outgoing: list[Outgoing]
    news: list[tuple[str, str]]  # For the log: a run, and what happened in it.
    commands: list[str]  # For metrics, as are the commands that have finished waiting, with their seconds.
    waits: list[tuple[str, float]]


class Collector:
    def __init__(self) -> None:
        self.write_count = 0
        self.writers: list[tuple[Stream, int]] = []
        self.outgoing: list[Outgoing] = []
        self.news: list[tuple[str, str]] = []
        self.commands: list[str] = []
        self.waits: list[tuple[str, float]] = []
        self._changes = Changes()

    def store(self, run: str, kind: Kind, name: str, record: Message | None) -> None:
        self._changes.records[run, kind, name] = record
        self.write_count += 1

    def discard(self, run: str, kind: Kind, name: str) -> None:
        """Deletes a record that does no harm if it stays, so the deletion can wait for the next commit."""
        self._changes.records[run, kind, name] = None

    def drop_run(self, run: str) -> None:
        changes = self._changes
        changes.records = {key: record for key, record in changes.records.items() if key[0] != run}
        changes.dropped_runs.add(run)
        self.write_count += 1

    def take(self) -> Effects:
        effects = Effects(
            self._changes if self.write_count else None,
            self.writers,
            self.outgoing,
            self.news,
            self.commands,
            self.waits,
        )
        if self.write_count:
            self._changes = Changes()
        self.write_count, self.writers, self.outgoing, self.news, self.commands, self.waits = 0, [], [], [], [], []
        return effects
