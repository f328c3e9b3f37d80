"""Stores records in etcd, for several coordinators of which one leads.

A *record* is one serialized piece of the coordinator's state. It is identified by its kind, its name and its *run*,
which is one namespace of keys, locks, members and barriers.

An etcd transaction has a small size limit, so each commit is an *entry* in a log, split into chunks. The key `head`
holds the numbers of the first and last entries, and an entry is committed once `head` includes it. When the log grows
larger than the state, the whole state is written as one entry, the *base*, and all earlier entries are deleted.

An error from etcd does not mean that a write was not applied. A request that timed out may arrive later, and etcd
applies the write that crosses its quota and then answers "database space exceeded". Three rules keep the log
consistent:

- Every write puts `head`, and is conditional on the version of `head` and on the leader's key. So a write is applied at
  most once, and a late copy of it can never overwrite a later write.
- After etcd has answered a write with an error, the version of `head` is read back to learn what happened.
- If the outcome is still unknown, this coordinator ends its term as leader (`etcd_lease.py`). The leader's key
  changes before the next term reads the log again, so the write cannot be applied after that read.

The key `format` is raised by the leader, in the transaction of its first write. A standby checks that key again each
time it wins the lease, so it never reads a log that is too new for it.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterable

from google.protobuf.message import DecodeError

from eagerly_coordination.machine.effects import Changes, Record
from eagerly_coordination.storage import FORMAT_VERSION
from eagerly_coordination.storage.copying import Copies, pages, writes_of
from eagerly_coordination.storage.etcd_client import EtcdClient
from eagerly_coordination.storage.etcd_lease import Term
from eagerly_core import VERSION, errors
from eagerly_protos import etcd_pb2 as pb
from eagerly_protos.state_pb2 import Commit

CHUNK_BYTES = 1 << 20
MIN_LOG_BYTES = 4 << 20  # A log is not compacted into a new base until it has this size.
ENTRY_OVERHEAD_BYTES = 1 << 10  # Added to each entry's size, so that the number of entries is bounded too.
FIRST_CONTACT_S = 10.0

_FORMAT = b"eagerly "
_CURRENT_FORMAT = _FORMAT + b"%d" % FORMAT_VERSION
_Equals, _Step = pb.Transaction.Equals, pb.Transaction.Step
_log = logging.getLogger("eagerly.coordinator")


class EtcdStorage:
    """The `Storage` for an etcd:// URL. It keeps a copy of all records in memory."""

    durable = is_shared = True

    def __init__(self, url: str) -> None:
        self._etcd = EtcdClient(url)
        self._term = Term(self._etcd)
        self._head_key = self._etcd.prefix + b"head"
        self._format_key = self._etcd.prefix + b"format"
        self._set_format = _put(self._format_key, _CURRENT_FORMAT)
        self._has_old_format = False
        self._copies = Copies()
        self._runs = defaultdict[str, dict[tuple[str, str], bytes]](dict)  # Keyed by run, and then by kind and name.
        # `_base` and `_last` are the entry numbers in `head`. `_log_bytes` counts the entries after the base.
        self._base = self._last = self._base_bytes = self._log_bytes = self._head_version = 0
        self.generation = 0  # Rises with each term, because another coordinator may have written between terms.

    def is_current(self) -> bool:
        """Return whether this coordinator's lease is certain not to have expired."""
        return self._term.is_valid()

    async def check(self) -> None:
        """Initialize an unused prefix, and raise if the prefix holds other data or a newer format."""
        deadline, prefix, key = time.monotonic() + FIRST_CONTACT_S, self._etcd.prefix, self._format_key

        def has_time() -> bool:
            return time.monotonic() < deadline

        # The prefix ends in "/", and "0" is the next character, so this span covers every key under the prefix.
        first_key = pb.Span(key=prefix, end=prefix[:-1] + b"0", limit=1)
        if not (await self._etcd.call("KV/Range", first_key, pb.Pairs, has_time)).pairs:
            puts = [self._set_format, _put(self._head_key, b"0 0")]
            # In etcd, a creation revision of 0 means that the key does not exist.
            start = pb.Transaction(conditions=[_Equals(target=_Equals.CREATED, key=key, created=0)], then=puts)
            await self._etcd.call("KV/Txn", start, pb.Outcome, has_time)
        format_value = (await self._etcd.get(key, has_time)).value
        if not format_value.startswith(_FORMAT) or not (version := format_value.removeprefix(_FORMAT)).isdigit():
            raise errors.InvalidArgumentError(
                f"{self._etcd.label} holds something else, and was left as it is. Choose another prefix."
            )
        if int(version) > FORMAT_VERSION:
            raise errors.FailedPreconditionError(
                f"{self._etcd.label} has format version {int(version)}, and eagerly {VERSION} reads up to version "
                f"{FORMAT_VERSION}. Upgrade eagerly."
            )
        self._has_old_format = int(version) < FORMAT_VERSION

    async def load(self) -> Iterable[Record]:
        """Return all records. Unless this coordinator still leads, first wait to lead and then read the log."""
        if not self._term.is_valid():
            await self._term.end()
            self._term = Term(self._etcd)
            self.generation += 1
            try:
                await self._term.campaign(_Equals(target=_Equals.VALUE, key=self._format_key, value=_CURRENT_FORMAT))
                _log.info("Won the lease, and loading the state from %s", self._etcd.label)
                await self.check()
                await self._read_log()
            except BaseException:
                await self._term.end()  # The log was not read, so let a standby coordinator try.
                raise
        return await asyncio.to_thread(self._records)

    async def commit(self, changes: Changes) -> None:
        """Append the changes to the log as `Storage.commit` specifies, after compacting a log that is too long."""
        entry = Commit(dropped_runs=changes.dropped_runs)
        for (run, kind, name), record in changes.records.items():
            entry.records.add(
                run=run, kind=kind, name=name, data=None if record is None else record.SerializeToString()
            )
        try:
            if self._log_bytes > max(self._base_bytes, MIN_LOG_BYTES):
                await self._append(await asyncio.to_thread(self._serialize_state), is_base=True)
            await self._append(entry.SerializeToString(), is_base=False)
        except errors.UnavailableError:
            self._term.invalidate()  # This write may still arrive, and only a new term makes etcd reject it.
            raise
        self._apply(entry)
        self._copies.forward(entry.dropped_runs, writes_of(entry))

    def copy(self) -> AsyncGenerator[Commit, None]:
        """Return the parts of a consistent copy, as `Storage.copy` specifies. This sends no request to etcd."""
        return self._copies.copy(self._scan())

    async def close(self) -> None:
        """Give up the leadership and close the connection to etcd."""
        await self._term.end()
        await self._etcd.close()

    async def _scan(self) -> AsyncIterator[list[Record]]:
        """Yield the records in pages. Commits change the dicts between pages, so this walks lists of their keys."""
        records = (
            (run, *key, data)
            for run in list(self._runs)
            for key in list(self._runs.get(run, ()))
            if (data := self._runs.get(run, {}).get(key)) is not None
        )
        for page in pages(records):
            yield page

    def _records(self) -> list[Record]:
        return [(run, *key, data) for run, records in self._runs.items() for key, data in records.items()]

    def _serialize_state(self) -> bytes:
        """Return all records as one entry. This runs off the event loop, which must go on renewing the lease."""
        entry = Commit()
        for run, kind, name, data in self._records():
            entry.records.add(run=run, kind=kind, name=name, data=data)
        return entry.SerializeToString()

    def _replay(self, entries: Iterable[list[bytes]]) -> None:
        self._runs.clear()
        for chunks in entries:
            self._apply(Commit.FromString(b"".join(chunks)))

    def _apply(self, entry: Commit) -> None:
        for run in entry.dropped_runs:
            self._runs.pop(run, None)
        for record in entry.records:
            if record.HasField("data"):
                self._runs[record.run][record.kind, record.name] = record.data
            elif record.run in self._runs:
                self._runs[record.run].pop((record.kind, record.name), None)

    def _key(self, number: int, chunk: int = 0) -> bytes:
        return self._etcd.prefix + b"log/%020d/%06d" % (number, chunk)

    async def _read_log(self) -> None:
        """Rebuild the in-memory records from the committed entries."""
        entries = defaultdict[bytes, list[bytes]](list)
        head = await self._etcd.get(self._head_key, self._term.is_valid)
        self._head_version = head.version
        try:
            self._base, self._last = map(int, head.value.split())
            async for pair in self._etcd.scan(self._key(self._base), self._key(self._last + 1), self._term.is_valid):
                entries[pair.key.rpartition(b"/")[0]].append(pair.value)
            # Entries are numbered from 1, and `_base` is 0 until the first base is written.
            if len(entries) != self._last - max(self._base - 1, 0):
                raise ValueError
            sizes_bytes = [sum(map(len, chunks)) + ENTRY_OVERHEAD_BYTES for chunks in entries.values()]
            self._base_bytes, self._log_bytes = sum(sizes_bytes[:1]), sum(sizes_bytes[1:])
            await asyncio.to_thread(self._replay, entries.values())
        except (ValueError, DecodeError):
            raise errors.DataLossError(
                f"The state in {self._etcd.label} is damaged. Restore it, or choose another prefix."
            ) from None

    async def _append(self, data: bytes, is_base: bool) -> None:
        """Write one entry with a transaction for each chunk. Only the last transaction advances `head`."""
        number, starts = self._last + 1, range(0, len(data) or 1, CHUNK_BYTES)
        *early, final = [
            _put(self._key(number, index), data[start : start + CHUNK_BYTES]) for index, start in enumerate(starts)
        ]
        base = number if is_base else self._base
        # An earlier attempt at this entry may have failed and left more chunks than this one has.
        stale_chunks = pb.Span(key=self._key(number, len(starts)), end=self._key(number + 1))
        obsolete = [_Step(delete=pb.Span(key=self._key(0), end=self._key(number)))] if is_base else []
        for step in early:
            await self._write([step], self._base, self._last)
        await self._write([final, _Step(delete=stale_chunks), *obsolete], base, number)
        self._base, self._last = base, number
        self._base_bytes, self._log_bytes = (
            (len(data), 0) if is_base else (self._base_bytes, self._log_bytes + len(data) + ENTRY_OVERHEAD_BYTES)
        )

    async def _write(self, steps: list[pb.Transaction.Step], base: int, last: int) -> None:
        """Apply the steps exactly once, and make `head` name the entries from `base` to `last`.

        Raises:
            UnavailableError: The outcome is unknown, and the caller must end the term.
            EagerlyError: Any other class means that the steps were not applied, and never will be.
        """
        if self._has_old_format:
            steps = [*steps, self._set_format]
        unchanged = _Equals(target=_Equals.VERSION, key=self._head_key, version=self._head_version)
        request = pb.Transaction(
            conditions=[self._term.fence, unchanged], then=[*steps, _put(self._head_key, b"%d %d" % (base, last))]
        )
        try:
            outcome = await self._etcd.call("KV/Txn", request, pb.Outcome, self._term.is_valid)
        except (errors.ResourceExhaustedError, errors.FailedPreconditionError):
            if not await self._was_applied():
                raise
        else:
            # The conditions also fail when an earlier attempt was applied and its answer was lost.
            if not outcome.held and not await self._was_applied():
                raise self._lost_leadership_error()
        self._head_version += 1
        self._has_old_format = False

    async def _was_applied(self) -> bool:
        """Read back whether the last write was applied. Raise UnavailableError if that cannot be known."""
        try:
            head = await self._etcd.get(self._head_key, self._term.is_valid)
            # The leader's key never returns to an earlier term. If it still names this term after `head` was read, no
            # other coordinator wrote `head`.
            leader = await self._etcd.get(self._term.fence.key, self._term.is_valid)
        except errors.EagerlyError as error:
            raise errors.UnavailableError(str(error)) from None
        if leader.value != self._term.fence.value or head.version - self._head_version not in (0, 1):
            raise self._lost_leadership_error()
        return head.version > self._head_version

    def _lost_leadership_error(self) -> errors.UnavailableError:
        return errors.UnavailableError(f"This coordinator no longer leads in {self._etcd.label}")


def _put(key: bytes, value: bytes) -> pb.Transaction.Step:
    return _Step(put=pb.Put(key=key, value=value))
