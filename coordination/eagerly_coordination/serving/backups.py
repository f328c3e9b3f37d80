"""Serves the parts of backups. `storage/copying.py` explains why the parts add up to a consistent copy.

An *agent* is a client of the coordinator, and a *stream* is one connection of an agent. An agent asks for one part at a
time, so a slow agent makes no replies queue up. A backup belongs to its stream, and ends when that stream closes.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from eagerly_coordination import limits
from eagerly_coordination.machine.effects import NO_RUN, BackupRequest, RecordKind, StreamId
from eagerly_coordination.storage import FORMAT_VERSION, Storage
from eagerly_core import errors
from eagerly_core.error_wire import encode_error
from eagerly_protos import state_pb2
from eagerly_protos.coordination_pb2 import Reply


class _Backup(NamedTuple):
    task: asyncio.Task[None]
    requests: asyncio.Queue[BackupRequest]  # It holds at most one request, which the task has not yet taken.


class Backups:
    """The backups that are being taken. Only the coordinator's event loop may call it.

    Args:
        storage: The storage to copy.
        send: Sends a reply on a stream, if that stream is still open.
        now: Returns the time in seconds since 1970.
    """

    def __init__(self, storage: Storage, send: Callable[[StreamId, Reply], None], now: Callable[[], float]) -> None:
        self._storage = storage
        self._send = send
        self._now = now
        self._open: dict[StreamId, _Backup] = {}

    def handle(self, request: BackupRequest) -> None:
        """Answer a request for a part, now or later. A request for part 0 starts a backup."""
        backup = self._open.get(request.stream)
        if backup is None and request.part == 0:
            if len(self._open) >= limits.MAX_BACKUPS:
                self._refuse(request, _too_many_error())
            else:
                requests = asyncio.Queue[BackupRequest](maxsize=1)
                self._open[request.stream] = _Backup(asyncio.create_task(self._serve(request, requests)), requests)
        elif backup is None or backup.requests.full():
            self._refuse(request, _interrupted_error())
        else:
            backup.requests.put_nowait(request)

    def cancel(self, stream: StreamId) -> None:
        """End the backup of a stream that has closed, if it has one."""
        if backup := self._open.pop(stream, None):
            backup.task.cancel()

    async def close(self) -> None:
        """End all backups, and wait until they no longer use the storage."""
        tasks = [backup.task for backup in self._open.values()]
        for stream in list(self._open):
            self.cancel(stream)
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, request: BackupRequest, requests: asyncio.Queue[BackupRequest]) -> None:
        """Answer one stream's requests with the parts of a copy, and finally with the record that marks a backup."""
        generation = self._storage.generation
        try:
            async with contextlib.aclosing(self._storage.copy()) as parts:
                async for part in parts:
                    self._check_storage(generation)
                    self._answer(request, part, is_last=False)
                    expected_part = request.part + 1
                    request = await requests.get()
                    if request.part != expected_part:
                        raise _interrupted_error()
                    self._check_storage(generation)
            self._check_storage(generation)
            last_part = state_pb2.Commit()
            mark = state_pb2.Backup(taken=self._now()).SerializeToString()
            last_part.records.add(run=NO_RUN, kind=RecordKind.BACKUP, name="", data=mark)
            self._answer(request, last_part, is_last=True)
        except errors.EagerlyError as error:
            self._refuse(request, error)
        finally:
            self._open.pop(request.stream, None)

    def _check_storage(self, generation: int) -> None:
        """Raise if the storage may hold changes that the copy has not seen."""
        if self._storage.generation != generation or not self._storage.is_current():
            raise _interrupted_error()

    def _answer(self, request: BackupRequest, part: state_pb2.Commit, is_last: bool) -> None:
        reply = Reply(number=request.number)
        reply.backup.commit = part.SerializeToString()
        reply.backup.format_version = FORMAT_VERSION
        reply.backup.is_last = is_last
        self._send(request.stream, reply)

    def _refuse(self, request: BackupRequest, error: errors.EagerlyError) -> None:
        self._send(request.stream, Reply(number=request.number, error=encode_error(error)))


def _too_many_error() -> errors.EagerlyError:
    return errors.ResourceExhaustedError(
        f"This coordinator is at its limit of {limits.MAX_BACKUPS} backups at a time. Try again when one has finished."
    )


def _interrupted_error() -> errors.EagerlyError:
    return errors.AbortedError(
        "The backup was interrupted, because its connection broke or the coordinator reloaded its state. Take it again."
    )
