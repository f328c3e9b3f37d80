"""Records in etcd, for several coordinators of which one leads.

A transaction there is small, so a commit is an entry in a log, cut into chunks. It counts once `head` names it.
When the log outweighs the state, the whole state is written as one entry, which becomes the base.
"""

import time
from collections import defaultdict
from collections.abc import Iterable

from google.protobuf.message import DecodeError

from eagerly_coordination.machine.effects import Changes, Record
from eagerly_coordination.storage.etcd_client import EtcdClient
from eagerly_coordination.storage.etcd_lease import Term
from eagerly_core import VERSION, errors
from eagerly_protos import etcd_pb2 as pb
from eagerly_protos.state_pb2 import Commit

FORMAT_VERSION = 1
CHUNK_BYTES = 1 << 20
MIN_LOG_BYTES = 4 << 20
ENTRY_OVERHEAD_BYTES = 1 << 10  # Bounds the number of entries too.
FIRST_CONTACT_S = 10.0

_FORMAT = b"eagerly "
_Equals, _Step = pb.Transaction.Equals, pb.Transaction.Step


class EtcdStorage:
    durable = is_shared = True

    def __init__(self, url: str) -> None:
        self._etcd = EtcdClient(url)
        self._term = Term(self._etcd)
        self._head_key = self._etcd.prefix + b"head"
        self._runs = defaultdict[str, dict[tuple[str, str], bytes]](dict)
        self._base = self._last = self._base_bytes = self._log_bytes = 0

    def is_ours(self) -> bool:
        return self._term.holds()

    async def check(self) -> None:
        until, prefix, key = time.monotonic() + FIRST_CONTACT_S, self._etcd.prefix, self._etcd.prefix + b"format"
        everything = pb.Span(key=prefix, end=prefix[:-1] + b"0", limit=1)
        look = pb.Transaction(then=[_Step(get=everything), _Step(get=pb.Span(key=key))])
        anything, stated = (
            it.found.pairs
            for it in (await self._etcd.call("KV/Txn", look, pb.Outcome, lambda: time.monotonic() < until)).results
        )
        if not anything:
            puts = [_put(key, _FORMAT + b"%d" % FORMAT_VERSION), _put(self._head_key, b"0 0")]
            start = pb.Transaction(conditions=[_Equals(target=_Equals.CREATED, key=key, created=0)], then=puts)
            await self._etcd.call("KV/Txn", start, pb.Outcome, lambda: time.monotonic() < until)
        elif (
            not stated
            or not stated[0].value.startswith(_FORMAT)
            or not (version := stated[0].value[len(_FORMAT) :]).isdigit()
        ):
            raise errors.InvalidArgumentError(
                f"{self._etcd.label} holds something else, and was left as it is. Choose another prefix."
            )
        elif int(version) > FORMAT_VERSION:
            raise errors.FailedPreconditionError(
                f"{self._etcd.label} has format version {int(version)}, and eagerly {VERSION} reads up to version "
                f"{FORMAT_VERSION}. Upgrade eagerly."
            )

    async def load(self) -> Iterable[Record]:
        if not self._term.holds():
            await self._term.end()
            self._term = Term(self._etcd)
            try:
                await self._term.win()
                await self.check()
                await self._read_log()
            except BaseException:
                self._term.lapse()
                raise
        return self._records()

    async def commit(self, changes: Changes) -> None:
        entry = Commit(dropped_runs=changes.dropped_runs)
        for (run, kind, name), record in changes.records.items():
            entry.records.add(
                run=run, kind=kind, name=name, data=None if record is None else record.SerializeToString()
            )
        try:
            if self._log_bytes > max(self._base_bytes, MIN_LOG_BYTES):
                whole = [
                    Commit.Record(run=run, kind=kind, name=name, data=data) for run, kind, name, data in self._records()
                ]
                await self._append(Commit(records=whole).SerializeToString(), is_base=True)
            await self._append(entry.SerializeToString(), is_base=False)
        except errors.UnavailableError:
            self._term.lapse()  # Only a new term can be sure that this write will not yet arrive.
            raise
        self._apply(entry)

    async def close(self) -> None:
        await self._term.end()
        await self._etcd.close()

    def _records(self) -> list[Record]:
        return [(run, *key, data) for run, records in self._runs.items() for key, data in records.items()]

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
        entries = defaultdict[bytes, list[bytes]](list)
        head = await self._etcd.call("KV/Range", pb.Span(key=self._head_key), pb.Pairs, self._term.holds)
        self._runs.clear()
        try:
            self._base, self._last = map(int, head.pairs[0].value.split())
            async for pair in self._etcd.scan(self._key(self._base), self._key(self._last + 1), self._term.holds):
                entries[pair.key.rpartition(b"/")[0]].append(pair.value)
            if len(entries) != self._last - max(self._base - 1, 0):
                raise ValueError
            sizes_bytes = [sum(map(len, chunks)) + ENTRY_OVERHEAD_BYTES for chunks in entries.values()]
            self._base_bytes, self._log_bytes = sum(sizes_bytes[:1]), sum(sizes_bytes[1:])
            for chunks in entries.values():
                self._apply(Commit.FromString(b"".join(chunks)))
        except (ValueError, IndexError, DecodeError):
            raise errors.DataLossError(
                f"The state in {self._etcd.label} is damaged. Restore it, or choose another prefix."
            ) from None

    async def _append(self, data: bytes, is_base: bool) -> None:
        number, starts = self._last + 1, range(0, len(data) or 1, CHUNK_BYTES)
        *early, final = [
            _put(self._key(number, at), data[start : start + CHUNK_BYTES]) for at, start in enumerate(starts)
        ]
        base = number if is_base else self._base
        head = b"%d %d" % (base, number)
        unfinished = pb.Span(key=self._key(number, len(starts)), end=self._key(number + 1))
        obsolete = [_Step(delete=pb.Span(key=self._key(0), end=self._key(number)))] if is_base else []
        for steps in [
            *([it] for it in early),
            [final, _put(self._head_key, head), _Step(delete=unfinished), *obsolete],
        ]:
            await self._write(steps, head)
        self._base, self._last = base, number
        self._base_bytes, self._log_bytes = (
            (len(data), 0) if is_base else (self._base_bytes, self._log_bytes + len(data) + ENTRY_OVERHEAD_BYTES)
        )

    async def _write(self, steps: list[pb.Transaction.Step], next_head: bytes) -> None:
        fence = self._term.fence
        unchanged = _Equals(target=_Equals.VALUE, key=self._head_key, value=b"%d %d" % (self._base, self._last))
        look = [_Step(get=pb.Span(key=key)) for key in (fence.key, self._head_key)]
        request = pb.Transaction(conditions=[fence, unchanged], then=steps, otherwise=look)
        outcome = await self._etcd.call("KV/Txn", request, pb.Outcome, self._term.holds)
        found = [pair.value for result in outcome.results for pair in result.found.pairs]
        if not outcome.held and found != [fence.value, next_head]:  # Which would be our own first try.
            raise errors.UnavailableError(f"This coordinator no longer leads in {self._etcd.label}")


def _put(key: bytes, value: bytes) -> pb.Transaction.Step:
    return _Step(put=pb.Put(key=key, value=value))
