"""Drives the state machine from agents' streams and the clock. No reply is sent before its changes are stored.

An *agent* is a client of the coordinator, a *stream* is one connection of an agent, and a *run* is one namespace of
keys and barriers. The machine does no I/O. It returns *effects*: the changes to store, and the replies to send.

One commit runs at a time, and takes all changes that accumulated during the previous one. When a commit fails, the
machine is ahead of the storage. The service then refuses the requests that made the changes, builds a new machine from
the stored records, and closes every stream, so that agents reconnect and resend their requests. `machine/backlog.py`
describes the *backlog*: the few *deferrable* changes that are acknowledged, and kept in memory, while storage is full.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Iterable, Mapping
from typing import Protocol

from google.protobuf.message import DecodeError

from eagerly_coordination import limits
from eagerly_coordination.machine import read_only
from eagerly_coordination.machine.backlog import Backlog
from eagerly_coordination.machine.effects import Changes, Effects, FinalRequest, Record, StreamId
from eagerly_coordination.machine.machine import Machine
from eagerly_coordination.machine.run import Run
from eagerly_coordination.serving.backups import Backups
from eagerly_coordination.storage import Storage
from eagerly_core import errors
from eagerly_core.error_wire import encode_error
from eagerly_core.network.protocol import check_protocol
from eagerly_core.text import printable
from eagerly_protos.coordination_pb2 import Hello, Reply, Requests

TICK_S = 0.05
PAUSE_S = 0.2
"""A commit, or a gap between two ticks, that lasts longer than this is a pause, in which agents are not served."""
RELOAD_EVERY_S = 1.0
PROBE_EVERY_S = 1.0
"""How often a commit is retried on full storage, while the backlog or agents' leave requests wait to be stored."""
MAX_LOG_ENTRY_CHARACTERS = 1000

_log = logging.getLogger("eagerly.coordinator")


class ReplySink(Protocol):
    """The destination of one stream's replies. A reply with the number 0 and an error is the stream's last."""

    def put(self, reply: Reply, pushed: bool = False) -> None:
        """Accept a reply without blocking. `pushed` marks a watch's event."""


class Observer(Protocol):
    """Receives the service's measurements, on the coordinator's event loop."""

    def observe_effects(self, effects: Effects) -> None:
        """Count the requests and the finished waits of effects that have been delivered."""

    def observe_commit(self, seconds: float) -> None:
        """Record the duration of a successful commit."""


class CoordinatorService:
    """Owns the machine, its storage and its backlog. Only the coordinator's event loop may call it."""

    def __init__(self, storage: Storage, grace_s: float, run_ttl_s: float | None) -> None:
        self.observer: Observer | None = None  # Set only if the coordinator serves metrics.
        self._storage = storage
        self._grace_s = grace_s
        self._stall_s = max(grace_s, PAUSE_S)
        self._run_ttl_s = run_ttl_s
        # With this offset, the monotonic clock reads like Unix time but never jumps.
        self._epoch = time.time() - time.monotonic()
        self._sinks: dict[StreamId, ReplySink] = {}
        self._read_only_streams: set[StreamId] = set()
        self._committer: asyncio.Task[None] | None = None
        self._commit_began = math.inf  # When the commit that is in progress began, or infinity if there is none.
        self._ticker: asyncio.TimerHandle | None = None
        self._is_loaded = self._stopping = False
        self._backlog = Backlog()
        self._backups = Backups(storage, self._send, lambda: self.now)
        # The storage's generation rises when it may hold changes other than this service's successful commits.
        self._generation = storage.generation
        self._next_probe = self._last_advance = self.now
        self._machine = self._build_machine(records=())

    @property
    def now(self) -> float:
        """The time in seconds since 1970, from a clock that never jumps."""
        return self._epoch + time.monotonic()

    @property
    def is_leading(self) -> bool:
        """Whether the state is loaded and no other coordinator can have changed it since."""
        return self._is_loaded and self._storage.is_current()

    def runs(self) -> Mapping[str, Run]:
        """Return the runs by name, for reading only. They may include changes that are not yet committed."""
        return self._machine.runs if self.is_leading else {}

    async def start(self) -> None:
        """Load the state and start the clock.

        With shared storage (etcd), the state is loaded later, when this coordinator becomes the leader.
        """
        await self._storage.check()
        if not self._storage.is_shared:
            await self._load()
        self._tick()

    async def stop(self) -> None:
        """Finish any commit that is in progress, close every stream and close the storage."""
        self._stopping = True
        if self._ticker:
            self._ticker.cancel()
        self._next_probe = self.now
        if self.is_leading and self._is_probe_due():  # This is the last chance to store the backlog.
            self._flush_effects()
        if committer := self._committer:
            if not self._is_loaded:
                committer.cancel()
            await asyncio.wait([committer])
        self._close_streams(self._stopped_error())
        await self._backups.close()
        await self._storage.close()

    def connect(self, hello: Hello, sink: ReplySink) -> StreamId:
        """Open a stream whose replies go to `sink`. The hello is answered after the next `receive` or tick."""
        check_protocol(hello.protocol)
        stream = StreamId(hello.agent, hello.attempt)
        if stream in self._sinks:
            raise errors.InvalidArgumentError("Each stream of an agent needs an attempt number of its own.")
        self._prepare_for_input()
        self._sinks[stream] = sink
        self._machine.connect(hello)
        return stream

    def receive(self, stream: StreamId, message: Requests) -> None:
        """Pass a message to the machine, and start committing and delivering its effects."""
        self._prepare_for_input()
        self._machine.receive(stream, message)
        self._flush_effects()

    def connect_read_only(self, hello: Hello, sink: ReplySink) -> StreamId:
        """Open a stream for an agent with a read-only token, and welcome the agent."""
        check_protocol(hello.protocol)
        read_only.check_hello(hello)
        if len(self._read_only_streams) >= limits.MAX_READ_ONLY_AGENTS:
            raise errors.ResourceExhaustedError(
                f"This coordinator is at its limit of {limits.MAX_READ_ONLY_AGENTS} read-only agents. Close some."
            )
        self._prepare_for_input()
        stream = StreamId(secrets.token_hex(16), 0)  # The id that the agent chose could be that of another agent.
        self._sinks[stream] = sink
        self._read_only_streams.add(stream)
        sink.put(Reply())
        return stream

    def receive_read_only(self, stream: StreamId, hello: Hello, message: Requests) -> None:
        """Do the same as `receive`, for a stream that `connect_read_only` opened with this hello."""
        if len(message.requests) > limits.MAX_READ_ONLY_REQUESTS:
            raise errors.ResourceExhaustedError(
                f"A read-only agent may send {limits.MAX_READ_ONLY_REQUESTS} requests at once. Wait for their replies."
            )
        self._prepare_for_input()
        self._machine.answer_read_only(stream, hello, message.requests)
        self._flush_effects()

    def disconnect(
        self, stream: StreamId, death: errors.EagerlyError | None = None, *, is_forced: bool = False
    ) -> None:
        """Close a stream. `Machine.disconnect` describes the arguments."""
        self._read_only_streams.discard(stream)
        if self._sinks.pop(stream, None) is not None:
            self._backups.cancel(stream)
            self._advance()
            self._machine.disconnect(stream, death, is_forced=is_forced)
            if death is not None and not self._stopping:
                self._flush_effects()

    def _prepare_for_input(self) -> None:
        """Raise if this coordinator is stopping or standing by, and otherwise advance the machine's clock."""
        if self._stopping:
            raise self._stopped_error()
        if self._storage.is_shared and not self.is_leading:
            raise errors.UnavailableError("that coordinator is standing by")
        self._advance()

    def _send(self, stream: StreamId, reply: Reply) -> None:
        if sink := self._sinks.get(stream):
            sink.put(reply)

    def _close_streams(self, error: errors.EagerlyError) -> None:
        for sink in list(self._sinks.values()):
            sink.put(Reply(error=encode_error(error)))

    def _tick(self) -> None:
        self._ticker = asyncio.get_running_loop().call_later(TICK_S, self._tick)
        self._advance()
        self._flush_effects()

    def _advance(self) -> None:
        """Advance the machine's clock. A long gap since the previous call means that this process was paused."""
        now = self.now
        gap_s = now - self._last_advance
        is_paused = gap_s > PAUSE_S or now - self._commit_began > PAUSE_S
        self._machine.advance(now, after_pause=is_paused, after_stall=gap_s > self._stall_s)
        self._last_advance = now

    def _flush_effects(self) -> None:
        """Start committing the machine's effects, or deliver them at once if the storage is not durable."""
        # While a commit is in progress, effects accumulate in the machine, and the next commit takes them all.
        if self._committer is None:
            if self._storage.durable:
                self._committer = asyncio.create_task(self._commit())
            else:
                self._deliver(self._machine.take_effects())

    async def _commit(self) -> None:
        """Commit and deliver batches of effects until a batch has no changes. This is the `_committer` task."""
        try:
            while not self._stopping or self.is_leading:
                effects = self._machine.take_effects()
                try:
                    if not self.is_leading:  # Another coordinator may have taken over, so even a read could be stale.
                        raise errors.UnavailableError("This coordinator does not lead")
                    if effects.changes is None and not self._is_probe_due():
                        self._deliver(effects)
                        return
                    await self._store(effects.changes or Changes(), effects.is_deferrable)
                except errors.EagerlyError as error:
                    await self._recover(effects, error)
                else:
                    self._deliver(effects)
        finally:
            self._committer = None

    def _is_probe_due(self) -> bool:
        return (bool(self._backlog) or self._machine.has_departures) and self.now >= self._next_probe

    async def _store(self, changes: Changes, is_deferrable: bool) -> None:
        """Commit the backlog and the changes. If storage is full, add deferrable changes to the backlog instead."""
        self._commit_began, snapshot = self.now, changes.snapshot() if is_deferrable else None
        try:
            await self._storage.commit(self._backlog.followed_by(changes))
        except errors.ResourceExhaustedError as error:
            self._next_probe, was_empty = self.now + PROBE_EVERY_S, not self._backlog
            if snapshot is None or not self._backlog.try_add(snapshot):
                raise
            if was_empty and self._backlog:
                _log.error("%s", error)
        else:
            if self.observer is not None:
                self.observer.observe_commit(self.now - self._commit_began)
            self._backlog = Backlog()
            self._machine.complete_departures()
        finally:
            self._commit_began = math.inf

    def _deliver(self, effects: Effects) -> None:
        # Log first, so that a user who sees a reply also finds its cause in the log.
        for run, entry in effects.log_entries:
            text = entry[:MAX_LOG_ENTRY_CHARACTERS]
            text = text if text.isprintable() else printable(text)
            _log.info("In the run %r: %s", run, text)
        for stream, reply, pushed in effects.outgoing:
            if sink := self._sinks.get(stream):
                sink.put(reply, pushed)
        for request in effects.backup_requests:
            if request.stream in self._sinks:
                self._backups.handle(request)
        if self.observer is not None:
            self.observer.observe_effects(effects)

    async def _recover(self, lost: Effects, error: errors.EagerlyError) -> None:
        """Reload the stored state after a failed commit or a loss of leadership, and make all agents reconnect.

        A coordinator with shared storage also starts here, and stands by until it becomes the leader.
        """
        if self._is_loaded:
            _log.error("%s", error)
        # UnavailableError means that the commit may have been applied, so its requests are not refused. Their agents
        # learn the outcome when they resend them.
        refused = [] if isinstance(error, errors.UnavailableError) else lost.writers
        for stream, number in refused:
            self._send(stream, Reply(number=number, error=encode_error(error)))
        self._is_loaded = False
        reload_error = errors.UnavailableError(f"the coordinator went back to its stored state: {error}")
        self._close_streams(reload_error)
        if self._storage.is_shared:
            _log.info("Standing by")
        while not self._stopping:
            try:
                await self._load(lost.final_requests)
            except errors.EagerlyError as load_error:
                _log.error("%s", load_error)
                await asyncio.sleep(RELOAD_EVERY_S)
            else:
                self._close_streams(reload_error)
                _log.info("Leading" if self._storage.is_shared else "Serving again")
                return

    async def _load(self, final_requests: Iterable[FinalRequest] = ()) -> None:
        """Replace the machine with one that is built from the stored records and the backlog.

        `final_requests` are the error reports and leave requests of a failed commit. A closing agent does not send them
        again, so the new machine inherits them.
        """
        records = await self._storage.load()
        # After a change of generation, storage may hold newer changes. The backlog would overwrite them, so drop it.
        if self._storage.generation != self._generation:
            self._backlog, self._generation = Backlog(), self._storage.generation
        # A large state takes seconds to build, and this event loop must go on renewing the etcd lease meanwhile.
        machine = await asyncio.to_thread(self._build_machine, self._backlog.applied_to(records))
        if machine.is_backup:
            await asyncio.to_thread(machine.restore_backup)
            effects = machine.take_effects()
            await self._storage.commit(effects.changes or Changes())
            self._deliver(effects)
        machine.inherit_final_requests([*final_requests, *self._machine.take_final_requests()])
        self._machine, self._is_loaded = machine, True
        self._advance()

    def _build_machine(self, records: Iterable[Record]) -> Machine:
        try:
            return Machine(records, self.now, self._grace_s, self._run_ttl_s)
        except (DecodeError, KeyError) as error:
            raise errors.DataLossError(
                f"The coordinator's stored state is damaged ({error!r}). Restore it, or start with other state."
            ) from None

    def _stopped_error(self) -> errors.EagerlyError:
        """Return the error for agents of a stopped coordinator. They retry only if the state is durable."""
        if self._storage.durable:
            return errors.UnavailableError("the coordinator was stopped")
        return errors.AbortedError("The coordinator was stopped, and its state, which was in memory, is gone.")
