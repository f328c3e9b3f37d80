"""A run's key-value store, and the `get` requests that wait for a key to appear.

A *run* is one namespace of keys, locks, members and barriers. An *ephemeral* key is deleted when its owner departs. The
owner is the *agent*, or client, that inserted it. A reply that is sent with `remember=True` is stored, so that a resent
request gets it again and has no second effect.

A key may have a *ttl*, or time to live. Every write of such a key starts its countdown again, and the key is deleted if
the countdown ends. An insert sets the key's owner and ttl afresh. Every other write keeps both.
"""

import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from sortedcontainers import SortedDict

from eagerly_coordination import limits
from eagerly_coordination.checks import (
    checked_page_start,
    checked_transaction,
    checked_ttl,
    checked_value,
    normal_directory,
    normal_key,
)
from eagerly_coordination.machine.calls import Call, WaitQueues
from eagerly_coordination.machine.clock import Clock
from eagerly_coordination.machine.countdowns import Countdowns
from eagerly_coordination.machine.effects import EffectCollector, RecordKind
from eagerly_coordination.machine.journal import Journal
from eagerly_coordination.machine.quota import Quota
from eagerly_core import errors
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos import state_pb2

_DECIMAL = re.compile(rb"\s*[-+]?[0-9]{1,30}\s*")


class _StoredKey(NamedTuple):
    value: bytes
    revision: int
    owner: str  # The id of the agent that owns an ephemeral key, or the empty string.
    ttl: float  # In seconds, or 0 if the key does not expire.


_NEW_KEY = _StoredKey(value=b"0", revision=0, owner="", ttl=0.0)
"""What a write other than an insert starts from if the key does not exist. Only an increment uses the value."""


class Keys:
    """The keys of one run. Each method that takes a `Call` handles the request of the same name."""

    def __init__(self, run: str, effects: EffectCollector, clock: Clock, journal: Journal, quota: Quota) -> None:
        self._run = run
        self._effects = effects
        self._journal = journal
        self._quota = quota
        self._entries: SortedDict[str, _StoredKey] = SortedDict()
        self.size_bytes = 0
        self._ephemeral = defaultdict[str, set[str]](set)  # The ephemeral keys, keyed by the id of their owner.
        self._countdowns = Countdowns(clock, on_expiry=self._erase)
        self.waiting = WaitQueues()

    def __len__(self) -> int:
        return len(self._entries)

    def restore(self, records: Mapping[str, bytes]) -> None:
        """Load the stored keys, and start their countdowns again."""
        for key, data in records.items():
            record = state_pb2.Key.FromString(data)
            self._add(key, _StoredKey(record.value, record.revision, record.owner, record.ttl))
            if record.ttl:
                self._countdowns.restore(key, record.ttl)

    def cancel_timers(self) -> None:
        """Stop all keys from expiring, because the run is being removed."""
        self._countdowns.cancel_all()

    def insert(self, call: Call, command: pb.Insert, ttl: float = 0.0) -> None:
        """Write a key. An existing key is replaced only if the request allows it."""
        key = normal_key(command.key)
        if key in self._entries and not command.overwrite:
            raise errors.AlreadyExistsError(
                f"The key {key!r} exists already. To replace it, pass overwrite=True (--overwrite)."
            )
        self._write(key, command.value, call.agent.id if command.ephemeral else "", ttl)
        call.answer(pb.Reply(), remember=True)

    def insert_with_ttl(self, call: Call, command: pb.InsertWithTtl) -> None:
        """Insert a key that expires unless it is written again."""
        self.insert(call, command.insert, checked_ttl(command.ttl))

    def get(self, call: Call, command: pb.Key) -> None:
        """Reply with the key's value, or hold the call until the key is written."""
        key = normal_key(command.name)
        if key in self._entries:
            call.answer(pb.Reply(value=self._entries[key].value))
        else:
            self.waiting.hold(
                key, call, f"waiting for the key {key!r}", lambda: call.fail(self._get_timeout_error(key))
            )

    def try_get(self, call: Call, command: pb.Key) -> None:
        """Reply at once with the key's value, or with no value if the key does not exist."""
        entry = self._entries.get(normal_key(command.name))
        call.answer(pb.Reply(value=entry.value if entry else None))

    def list(self, call: Call, command: pb.Key) -> None:
        """Reply with all keys below a directory, and their values."""
        call.send_events(self.snapshot(normal_directory(command.name)), self._journal.revision)

    def list_page(self, call: Call, command: pb.ListPage) -> None:
        """Reply with a limited number of the keys below a directory that sort after a given key."""
        directory = normal_directory(command.directory)
        events = self.snapshot(directory, checked_page_start(directory, command.after))
        limit = min(command.limit, len(self)) if command.HasField("limit") else None
        call.send_events(itertools.islice(events, limit), self._journal.revision)

    def delete(self, call: Call, command: pb.Key) -> None:
        """Delete a key and all keys below it, and reply with the number that were deleted."""
        key = normal_key(command.name)
        deleted_keys = [*([key] if key in self._entries else []), *self._keys_below(key)]
        for deleted_key in deleted_keys:
            self._erase(deleted_key)
        call.answer(pb.Reply(integer=len(deleted_keys)), remember=True)

    def increment(self, call: Call, command: pb.Increment) -> None:
        """Add to a key that holds a decimal integer, and reply with the sum. A missing key counts as 0."""
        key = normal_key(command.key)
        entry = self._entries.get(key, _NEW_KEY)
        if not _DECIMAL.fullmatch(entry.value):
            raise errors.FailedPreconditionError(
                f"Cannot increment the key {key!r}: it holds {entry.value[:40]!r}, which is not a decimal integer."
            )
        total = int(entry.value) + command.by
        if not -(2**63) <= total < 2**63:
            raise errors.OutOfRangeError(f"Cannot increment the key {key!r}: {total} does not fit in 64 bits.")
        self._write(key, b"%d" % total, entry.owner, entry.ttl)
        call.answer(pb.Reply(integer=total), remember=True)

    def compare_and_swap(self, call: Call, command: pb.CompareAndSwap) -> None:
        """Write the key if it has the expected value, and reply with whether it was written."""
        key = normal_key(command.key)
        matches = self._value_of(key) == (command.expected if command.HasField("expected") else None)
        if matches:
            entry = self._entries.get(key, _NEW_KEY)
            self._write(key, command.value, entry.owner, entry.ttl)
        call.answer(pb.Reply(integer=int(matches)), remember=matches)

    def transaction(self, call: Call, command: pb.Transaction) -> None:
        """Make all of the writes if every key has its expected value, and reply with whether they were made."""
        expect, write = checked_transaction(_items(command.expect), _items(command.write))
        matches = all(self._value_of(key) == value for key, value in expect.items())
        if matches:
            self._write_together(write)
        # A transaction without writes is only a read, so it must not need storage, which may be full.
        call.answer(pb.Reply(integer=int(matches)), remember=matches and bool(write))

    def snapshot(self, directory: str, after: str = "") -> Iterator[pb.Event]:
        """Yield an event with the current value of each key below the directory that follows `after`, in order."""
        for key in self._keys_below(directory, after):
            entry = self._entries[key]
            yield pb.Event(revision=entry.revision, key=key, value=entry.value)

    def positions(self, prefix: str) -> range:
        """Return the positions, in the sorted order of all keys, of the keys that start with the prefix."""
        beyond_last_key = prefix + chr(sys.maxunicode) * limits.MAX_NAME_BYTES
        return range(self._entries.bisect_left(prefix), self._entries.bisect_left(beyond_last_key))

    def size_at(self, position: int) -> tuple[str, int]:
        """Return the key at this position in the sorted order, and the number of bytes in its value."""
        key, entry = self._entries.peekitem(position)
        return key, len(entry.value)

    def drop_ephemeral(self, agent_id: str) -> None:
        """Delete the ephemeral keys that this agent owns."""
        for key in sorted(self._ephemeral.get(agent_id, ())):
            self._erase(key)
        self._ephemeral.pop(agent_id, None)

    def _value_of(self, key: str) -> bytes | None:
        entry = self._entries.get(key)
        return entry.value if entry else None

    def _keys_below(self, directory: str, after: str = "") -> Iterator[str]:
        """Iterate lazily over a directory's keys. `after` must be empty, or a key below the directory."""
        # "0" is the character after "/", so this range holds exactly the keys that start with `directory + "/"`.
        start, end = (directory + "/", directory + "0") if directory else ("", None)
        return self._entries.irange(after or start, end, inclusive=(False, False))

    def _write(self, key: str, value: bytes, owner: str, ttl: float) -> None:
        """Set a key within the run's limits, and notify its watches and waiting `get` calls."""
        old = self._entries.get(key)
        growth = len(checked_value(value)) + (-len(old.value) if old else len(key))
        self._quota.check(0 if old else 1, growth)
        revision = self._journal.record(pb.Event(key=key, value=value))
        self._put(key, old, _StoredKey(value, revision, owner, ttl))

    def _write_together(self, write: Mapping[str, bytes | None]) -> None:
        """Set or delete several keys. The limits apply to the end result, and are checked before anything changes."""
        old_sizes = [len(key) + len(self._entries[key].value) for key in write if key in self._entries]
        new_sizes = [len(key) + len(value) for key, value in write.items() if value is not None]
        self._quota.check(len(new_sizes) - len(old_sizes), sum(new_sizes) - sum(old_sizes))
        # Deleting a key that does not exist is no change, so it has no event.
        events = [
            pb.Event(key=key, value=value) for key, value in write.items() if value is not None or key in self._entries
        ]
        self._journal.record_together(events)
        for event in events:
            if (value := write[event.key]) is None:
                self._remove(event.key)
            else:
                old = self._entries.get(event.key)
                self._put(event.key, old, (old or _NEW_KEY)._replace(value=value, revision=event.revision))

    def _put(self, key: str, old: _StoredKey | None, entry: _StoredKey) -> None:
        """Store an entry whose event is in the journal already, and answer the `get` calls that wait for it."""
        value, revision, owner, ttl = entry
        if old:
            self._remove_accounting(key, old)
        self._add(key, entry)
        record = state_pb2.Key(value=value, revision=revision, owner=owner)
        if ttl:
            record.ttl = ttl
            self._countdowns.start(key, ttl)
        self._effects.store(self._run, RecordKind.KEY, key, record)
        if key in self.waiting.queues:
            for call in self.waiting.calls(key):
                call.answer(pb.Reply(value=value))

    def _erase(self, key: str) -> None:
        """Delete a key, and notify its watches."""
        self._remove(key)
        self._journal.record(pb.Event(key=key))  # An event with no value reports a deletion.

    def _remove(self, key: str) -> None:
        """Delete a key from memory and storage. The caller records the event."""
        self._remove_accounting(key, self._entries.pop(key))
        self._effects.store(self._run, RecordKind.KEY, key, record=None)

    def _add(self, key: str, entry: _StoredKey) -> None:
        self._entries[key] = entry
        self.size_bytes += (size_bytes := len(key) + len(entry.value))
        self._quota.add(1, size_bytes)
        if entry.owner:
            self._ephemeral[entry.owner].add(key)

    def _remove_accounting(self, key: str, entry: _StoredKey) -> None:
        """Remove an entry from the run's size and from its owner's ephemeral keys, and stop its countdown."""
        self.size_bytes -= (size_bytes := len(key) + len(entry.value))
        self._quota.add(-1, -size_bytes)
        if entry.owner:
            self._ephemeral[entry.owner].remove(key)
        if entry.ttl:
            self._countdowns.cancel(key)

    def _get_timeout_error(self, key: str) -> errors.EagerlyError:
        return errors.DeadlineExceededError(
            f"Timed out waiting for the key {key!r}: nobody inserted it in the run {self._run!r}."
        )


def _items(entries: Iterable[pb.Transaction.Entry]) -> Iterator[tuple[str, bytes | None]]:
    return ((entry.key, entry.value if entry.HasField("value") else None) for entry in entries)
