"""A run's key-value store, and the `get` requests that wait for a key to appear.

A *run* is one namespace of keys, locks, members and barriers. An *ephemeral* key is deleted when its owner departs. The
owner is the *agent*, or client, that inserted it. A reply that is sent with `remember=True` is stored, so that a resent
request gets it again and has no second effect.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sortedcontainers import SortedDict

from eagerly_coordination import limits
from eagerly_coordination.checks import checked_value, normal_directory, normal_key
from eagerly_coordination.machine.calls import Call, WaitQueues
from eagerly_coordination.machine.effects import EffectCollector, RecordKind
from eagerly_coordination.machine.journal import Journal
from eagerly_core import errors
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos import state_pb2

_DECIMAL = re.compile(rb"\s*[-+]?[0-9]{1,30}\s*")


class _StoredKey(NamedTuple):
    value: bytes
    revision: int
    owner: str  # The id of the agent that owns an ephemeral key, or the empty string.


class Keys:
    """The keys of one run. Each method that takes a `Call` handles the request of the same name."""

    def __init__(self, run: str, effects: EffectCollector, journal: Journal) -> None:
        self._run = run
        self._effects = effects
        self._journal = journal
        self._entries: SortedDict[str, _StoredKey] = SortedDict()
        self.size_bytes = 0
        self._ephemeral = defaultdict[str, set[str]](set)  # The ephemeral keys, keyed by the id of their owner.
        self.waiting = WaitQueues()

    def __len__(self) -> int:
        return len(self._entries)

    def restore(self, records: Mapping[str, bytes]) -> None:
        """Load the stored keys."""
        for key, data in records.items():
            record = state_pb2.Key.FromString(data)
            self._add(key, _StoredKey(record.value, record.revision, record.owner))

    def insert(self, call: Call, command: pb.Insert) -> None:
        """Write a key. An existing key is replaced only if the request allows it."""
        key = normal_key(command.key)
        if key in self._entries and not command.overwrite:
            raise errors.AlreadyExistsError(
                f"The key {key!r} exists already. To replace it, pass overwrite=True (--overwrite)."
            )
        self._write(key, command.value, owner=call.agent.id if command.ephemeral else "")
        call.answer(pb.Reply(), remember=True)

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
        entry = self._entries.get(key) or _StoredKey(value=b"0", revision=0, owner="")
        if not _DECIMAL.fullmatch(entry.value):
            raise errors.FailedPreconditionError(
                f"Cannot increment the key {key!r}: it holds {entry.value[:40]!r}, which is not a decimal integer."
            )
        total = int(entry.value) + command.by
        if not -(2**63) <= total < 2**63:
            raise errors.OutOfRangeError(f"Cannot increment the key {key!r}: {total} does not fit in 64 bits.")
        self._write(key, b"%d" % total, entry.owner)
        call.answer(pb.Reply(integer=total), remember=True)

    def compare_and_swap(self, call: Call, command: pb.CompareAndSwap) -> None:
        """Write the key if it has the expected value, and reply with whether it was written."""
        key = normal_key(command.key)
        entry = self._entries.get(key)
        matches = (entry.value if entry else None) == (command.expected if command.HasField("expected") else None)
        if matches:
            self._write(key, command.value, owner=entry.owner if entry else "")
        call.answer(pb.Reply(integer=int(matches)), remember=matches)

    def snapshot(self, directory: str) -> Iterator[pb.Event]:
        """Yield an event with the current value of each key below the directory, in sorted order."""
        for key in self._keys_below(directory):
            entry = self._entries[key]
            yield pb.Event(revision=entry.revision, key=key, value=entry.value)

    def positions(self, prefix: str) -> range:
        """Return the positions, in the sorted order of all keys, of the keys that start with the prefix."""
        last_possible_key = prefix + chr(sys.maxunicode) * limits.MAX_NAME_BYTES
        return range(self._entries.bisect_left(prefix), self._entries.bisect_left(last_possible_key))

    def size_at(self, position: int) -> tuple[str, int]:
        """Return the key at this position in the sorted order, and the number of bytes in its value."""
        key, entry = self._entries.peekitem(position)
        return key, len(entry.value)

    def drop_ephemeral(self, agent_id: str) -> None:
        """Delete the ephemeral keys that this agent owns."""
        for key in sorted(self._ephemeral.get(agent_id, ())):
            self._erase(key)
        self._ephemeral.pop(agent_id, None)

    def _keys_below(self, directory: str) -> Iterator[str]:
        if not directory:
            return iter(self._entries)
        # "0" is the character after "/", so this range holds exactly the keys that start with `directory + "/"`.
        return self._entries.irange(directory + "/", directory + "0", inclusive=(True, False))

    def _write(self, key: str, value: bytes, owner: str) -> None:
        """Set a key within the run's limits, and notify its watches and waiting `get` calls."""
        old = self._entries.get(key)
        growth = len(checked_value(value)) + (-len(old.value) if old else len(key))
        if self.size_bytes + growth > limits.MAX_BYTES_PER_RUN or (not old and len(self) >= limits.MAX_KEYS_PER_RUN):
            raise errors.ResourceExhaustedError(
                f"The run {self._run!r} is at its limit of {limits.MAX_KEYS_PER_RUN:,} keys or "
                f"{limits.MAX_BYTES_PER_RUN >> 30} GiB. Delete the keys that are no longer needed."
            )
        revision = self._journal.record(pb.Event(key=key, value=value))
        if old:
            self._remove_accounting(key, old)
        self._add(key, _StoredKey(value, revision, owner))
        self._effects.store(self._run, RecordKind.KEY, key, state_pb2.Key(value=value, revision=revision, owner=owner))
        for call in self.waiting.calls(key):
            call.answer(pb.Reply(value=value))

    def _erase(self, key: str) -> None:
        self._remove_accounting(key, self._entries.pop(key))
        self._effects.store(self._run, RecordKind.KEY, key, record=None)
        self._journal.record(pb.Event(key=key))  # An event with no value reports a deletion.

    def _add(self, key: str, entry: _StoredKey) -> None:
        self._entries[key] = entry
        self.size_bytes += len(key) + len(entry.value)
        if entry.owner:
            self._ephemeral[entry.owner].add(key)

    def _remove_accounting(self, key: str, entry: _StoredKey) -> None:
        """Remove an entry from the run's size and from its owner's ephemeral keys."""
        self.size_bytes -= len(key) + len(entry.value)
        if entry.owner:
            self._ephemeral[entry.owner].remove(key)

    def _get_timeout_error(self, key: str) -> errors.EagerlyError:
        return errors.DeadlineExceededError(
            f"Timed out waiting for the key {key!r}: nobody inserted it in the run {self._run!r}."
        )
