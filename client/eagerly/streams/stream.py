"""The base class of the local task's stream and the workers' streams: buffering, flow control and requests.

Instructions collect in a buffer, which is flushed as a batch when it is full, when a thread waits for a result, or by a
timer on the I/O thread. To get something back from the task, a thread appends a request and blocks on its `Waiter`.

A method that returns an `Effect` does not make its change yet. The caller passes the effects of several streams to
`interrupts.run_atomically`, so that an interrupt cannot separate a send from its receive.
"""

import abc
import asyncio
import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from eagerly.streams import failures
from eagerly.streams.buffer import BATCH_WORDS, BufferEntry, ExtraCost, InstructionBuffer, RemoteRef, next_id
from eagerly_core import errors
from eagerly_core.error_wire import encode_error
from eagerly_core.execution import programs
from eagerly_core.execution.transfers import Delivery, TransferKey, new_failure
from eagerly_core.interrupts import Effect, WeakValues
from eagerly_core.network import forks
from eagerly_core.ops.table import OP_TABLE_VERSION
from eagerly_core.transport import io_loop
from eagerly_core.waiting import SIGNAL_CHECK_S, Deadline, Latch, Notifier
from eagerly_protos import worker_pb2 as pb

BUSY_FLUSH_S = 0.005
"""After an op is issued, the I/O thread flushes the stream this often, `BUSY_FLUSHES` times."""
BUSY_FLUSHES = 20

IDLE_FLUSH_S = 0.2
"""How often the I/O thread flushes an idle stream, to send the releases that finalizers append without waking it."""

_cost_entry = lru_cache(256)(ExtraCost)  # Finding a named tuple is several times quicker than making one.

_live_streams: set["Stream"] = set()  # The streams that are not lost.
_busy_streams: set["Stream"] = set()  # The streams to which an op was issued recently.


class OpDefinition(NamedTuple):
    """The fields of the `OpDefinition` message, except its id."""

    op: str
    attributes: str
    device: str
    reuses: bool
    widens: bool
    context: int = 0


class Waiter(Latch[Delivery]):
    """Receives the answer to a request. `covers_work` says whether ops were issued since the previous request."""

    __slots__ = ("covers_work",)
    covers_work: bool


class _AsyncWaiter(Waiter):
    """Passes the answer to a coroutine through `future`, which belongs to the event loop that created the waiter."""

    __slots__ = ("future",)

    def __init__(self) -> None:
        super().__init__()
        self.future: asyncio.Future[Delivery] = asyncio.get_running_loop().create_future()

    def set(self, value: Delivery) -> None:
        """Wake the coroutine. Any thread may call this."""
        with contextlib.suppress(RuntimeError):  # The loop has been closed, so nothing waits for the answer.
            self.future.get_loop().call_soon_threadsafe(self._resolve, value)

    def _resolve(self, value: Delivery) -> None:
        if not self.future.cancelled():
            self.future.set_result(value)


class Stream(InstructionBuffer, abc.ABC):
    """The client's end of one task's instructions. Any thread may call its methods, unless they say otherwise.

    The task reports the cost of the work that it has finished. The client may be ahead of it by a cost of
    `programs.WINDOW`, and the unused part of that window is the client's *credit*.

    Attributes:
        label: Names the task in messages.
        number: Names the task in instructions.
        failure: None until the stream is lost. From then on, the failure of everything that needs the task.
        lost_work: Whether the stream was lost with ops that may not have run.
        mirrors_valid_from: Copies with lower ids may have been lost on their way to the task.
    """

    def __init__(self, label: str, number: int) -> None:
        super().__init__()
        self.label = label
        self.number = number
        self.lost_work = False
        self.failure: pb.Failure | None = None
        self.mirrors_valid_from = 0
        self._definitions = WeakValues[OpDefinition, RemoteRef]()
        self._finished_cost = self._busy_flushes = 0
        self._waiters: dict[int, Waiter] = {}
        self._progress = Notifier()
        self._flush_timer: asyncio.TimerHandle | None = None

    @abc.abstractmethod
    def delivery_effect(self, key: TransferKey, value: Delivery) -> Effect:
        """Return the effect that queues a value from this process for the task. It leaves at the next flush."""

    @abc.abstractmethod
    def reaches(self, target: "Stream") -> bool:
        """Return whether this task can send straight to the target. If so, the task is told the target's address."""

    @abc.abstractmethod
    def abandon(self, notice: pb.Abandon) -> None:
        """Tell the task that some transfers will never arrive."""

    @abc.abstractmethod
    def cancel(self, notice: pb.Cancel) -> None:
        """Tell the task that a cancellation token was cancelled."""

    @abc.abstractmethod
    def _send_batch(self) -> None:
        """Move the buffer's entries into a batch, and start sending everything that is queued, without blocking."""

    @property
    def outage(self) -> str:
        """Why the task cannot be reached at the moment, or the empty string."""
        return ""

    @property
    def op_table_version(self) -> int:
        """The version of the op table that the task has."""
        return OP_TABLE_VERSION

    @property
    def has_unread_failures(self) -> bool:
        """Whether `sync` would raise because of this stream."""
        has_unread_loss = self.failure is not None and self.lost_work and not failures.was_read(self.failure)
        return has_unread_loss or failures.has_unread(self)

    @property
    def definition_count(self) -> int:
        """The number of ops that are defined on the task."""
        return len(self._definitions.values())

    def define(self, definition: OpDefinition) -> RemoteRef:
        """Return the id of an op with its attributes, first defining the op on the task if necessary."""
        remote_ref = self._definitions.get(definition)
        if remote_ref is None:
            remote_ref = RemoteRef(self)
            self.entries.append(pb.Definition(id=remote_ref.id, **definition._asdict()))
            self.flush_at -= len(definition.attributes) // programs.BYTES_PER_WORD
            self._definitions.setdefault(definition, remote_ref)
        return remote_ref

    def register(self, partition: pb.Partition) -> RemoteRef:
        """Register the task's partition of a function, and return its id."""
        remote_ref = RemoteRef(self)
        partition.id = remote_ref.id
        self.entries.append(partition)
        self.flush_at -= partition.ByteSize() // programs.BYTES_PER_WORD
        return remote_ref

    def enqueue_effect(self, instruction: Sequence[BufferEntry], extra_cost: int = 0) -> Effect:
        """Return the effect that appends an instruction. Call `note_work` after applying it."""
        if extra_cost:
            self.flush_at -= extra_cost
            instruction = (*instruction, _cost_entry(extra_cost))
        return partial(self.entries.extend, instruction)

    def note_work(self) -> None:
        """Record that an instruction was appended, and have the I/O thread flush it soon."""
        self.has_unsynced_work = True
        if not self.is_busy:
            _busy_streams.add(self)
            self.is_busy = True
            io_loop.call_soon(self._flush_periodically)

    def flush(self) -> None:
        """Send what has been issued, without blocking."""
        if self.failure is None:
            self._send_batch()
            self._update_flush_at()

    def wait_for_credit(self) -> None:
        """Flush a full batch, and wait while the task is too far behind. Raises if the stream is lost."""
        if len(self.entries) < self.flush_at:
            return
        self._flush_busy_streams()
        if self._credit() <= 0:
            self._forbid_deadlock()
            for interval_s in Deadline(None).wait_intervals(
                lambda: f"{self.label} to catch up with the ops sent to it"
            ):
                if self._progress.wait_for(lambda: self._credit() > 0 or self.failure, interval_s):
                    break
        if self.failure:
            raise failures.read(self.failure)

    def request(self, code: int, *operands: int, waiter: Waiter | None = None) -> Waiter:
        """Append an instruction that makes the task send something to this process, and return its waiter."""
        self._forbid_deadlock()
        request_id, waiter = next_id(), waiter or Waiter()
        waiter.covers_work = self.has_unsynced_work
        self._waiters[request_id] = waiter
        self.has_unsynced_work = False
        self.entries.extend((code, 0, request_id, len(operands), *operands))
        if self.failure:  # `lose` may have failed the waiters before this one was added.
            self.answer((0, request_id), self.failure)
        return waiter

    async def request_async(self, code: int, *operands: int) -> Delivery:
        """Make a request, flush, and return the answer, which may be a failure. The wait occupies no thread."""
        waiter = _AsyncWaiter()
        self.request(code, *operands, waiter=waiter)
        self._flush_busy_streams()
        return await waiter.future

    def wait(self, waiter: Waiter, subject: str, timeout: float | None = None) -> Delivery:
        """Flush, and wait for a request's answer, which may be a failure. `subject` names it in messages."""
        self._flush_busy_streams()
        if timeout is None and waiter.is_set_within(SIGNAL_CHECK_S):  # Most waits end here, and need no `Deadline`.
            return waiter.read()
        return waiter.wait(self._wait_intervals(subject, timeout))

    def report_failure(self, failure: pb.Failure) -> None:
        """Record that an op failed on the task."""
        failures.report(failure, self)

    def report_finished(self, cost: int) -> None:
        """Record the total cost of the work that the task has finished, which returns credit."""
        self._finished_cost = cost
        self._progress.notify_all()

    def answer(self, key: TransferKey, value: Delivery) -> bool:
        """Hand a delivery to its waiter, and return whether it had one."""
        # A key is a call's id and a transfer's id. Requests belong to no function call, so their call id is 0.
        waiter = None if key[0] else self._waiters.pop(key[1], None)
        if waiter is not None:
            waiter.set(value)
        return waiter is not None

    def lose(self, error: errors.EagerlyError) -> pb.Failure:
        """Fail everything that waits for this task, now and from now on. Call this on the I/O thread."""
        if self.failure is None:
            self.lost_work = self.has_unsynced_work or any(
                waiter.covers_work for waiter in list(self._waiters.values())
            )
            self.failure, self.flush_at, self.has_unsynced_work = new_failure(error), -1, False
            _live_streams.discard(self)
            self._progress.notify_all()
            for request_id in list(self._waiters):
                self.answer((0, request_id), self.failure)
        return self.failure

    def restate_failure(self, error: errors.EagerlyError) -> None:
        """Replace a lost stream's error with a more precise one. Its id stays, so it remains read or unread."""
        if self.failure is not None:
            self.failure = pb.Failure(id=self.failure.id, error=encode_error(error))

    def _start(self) -> None:
        """Begin the periodic flushes. A subclass calls this once it is fully constructed."""
        _live_streams.add(self)
        io_loop.call_soon(self._flush_periodically)

    def _forbid_deadlock(self) -> None:
        """Raise if the calling thread is one that the task's progress depends on."""
        io_loop.forbid_waiting()

    def _flush_periodically(self) -> None:
        """Flush the stream and schedule the next flush, which comes sooner if it is busy. Runs on the I/O thread."""
        if self._flush_timer is not None:
            self._flush_timer.cancel()
        self._busy_flushes += self.is_busy
        if self._busy_flushes >= BUSY_FLUSHES or self.failure:
            _busy_streams.discard(self)
            self._busy_flushes, self.is_busy = 0, False
        if self.failure is None:
            delay_s = BUSY_FLUSH_S if self.is_busy else IDLE_FLUSH_S
            self._flush_timer = asyncio.get_running_loop().call_later(delay_s, self._flush_periodically)
            self.flush()

    def _flush_busy_streams(self) -> None:
        """Flush this stream and the other busy ones, because this task may be waiting for a value from their tasks."""
        for other in list(_busy_streams):
            if other.has_unsynced_work and other.entries and other is not self:
                other.flush()
        self.flush()

    def _credit(self) -> int:
        """Return how much more cost the client may issue before it must wait for the task."""
        return programs.WINDOW - (self.issued_cost - self._finished_cost)

    def _update_flush_at(self) -> None:
        """Set the buffer length at which the next flush and credit check are due. -1 makes every op check."""
        self.flush_at = min(self._credit(), BATCH_WORDS)
        if self.failure:  # It may have been lost just now.
            self.flush_at = -1

    def _wait_intervals(self, subject: str, timeout: float | None) -> Iterator[float]:
        """Yield the lengths of short waits, between which signal handlers can run. Raise once the timeout passes."""

        def describe() -> str:
            busy = sorted(other.label for other in list(_live_streams) if other.has_unsynced_work and other is not self)
            outage = self.outage and f" ({self.outage})"
            return f"{subject} on {self.label}{outage}" + (f", which may depend on {', '.join(busy)}" if busy else "")

        yield from Deadline(timeout).wait_intervals(describe)
        raise errors.DeadlineExceededError(f"Timed out after {timeout:g} s waiting for {describe()}.")


def _lose_all_after_fork() -> None:
    """Make every stream fail in a forked child, which has neither the I/O thread nor connections of its own."""
    for stream in _live_streams:
        stream.failure, stream.flush_at = new_failure(forks.forked_error()), -1


os.register_at_fork(after_in_child=_lose_all_after_fork)
