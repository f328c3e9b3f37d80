"""What the local task's stream and a worker's have in common: the batch being written, credit and waiters."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import NamedTuple

from eagerly.streams import failures
from eagerly_core import errors
from eagerly_core.bells import Bell
from eagerly_core.error_wire import encode_error
from eagerly_core.execution import programs
from eagerly_core.execution.transfers import Delivery, Key, new_failure
from eagerly_core.network import forks
from eagerly_core.ops.specs import Scalar
from eagerly_core.waiting import Deadline, Latch
from eagerly_protos import worker_pb2 as pb

RELEASE_EVERY_S = 0.2
"""A finalizer wakes nobody, so an idle sender looks for releases this often."""

BATCH_WORDS = 2048
"""A busy client sends so much at a time itself, since the sender's thread would wait 5 ms for the GIL."""
LIGHT_WEIGHT = 2 * BATCH_WORDS

LOCK = threading.RLock()
next_id = itertools.count(programs.FIRST_ID).__next__

_streams: "weakref.WeakSet[Stream]" = weakref.WeakSet()
_busy: set["Stream"] = set()  # Those that may have something that is yet to be sent.


class Lease:
    """An id on a task, which is released when this object goes.

    The finalizer is a slot that holds a C callable: `words.append`, bound to the release. So it takes no lock and
    runs no Python, in which a Ctrl-C would be swallowed.
    """

    __slots__ = ("__del__", "__weakref__", "id")

    def __init__(self, stream: "Stream") -> None:
        self.id = next_id()
        self.__del__ = MethodType(stream.release, -self.id)


class Definition(NamedTuple):
    """The fields of the message, but for its id."""

    op: str
    attributes: str
    device: str
    reuses: bool
    widens: bool


class Waiter(Latch[Delivery]):
    __slots__ = ("covers_work",)
    covers_work: bool  # Work was issued between the previous waiter and this one.


class Stream:
    _frame: pb.Frame
    _batch: pb.Batch
    _literals: list[Scalar]

    def __init__(self, label: str, number: int, bell: Bell) -> None:
        self.label = label
        self.number = number
        self.bell = bell
        self.words: list[int] = []  # Always this one list, since finalizers append to it.
        self.release = self.words.append
        self.room = BATCH_WORDS  # How long `words` may grow before `wait_for_room`.
        self.is_heavy = False  # The batch has something that may take long.
        self._credit = programs.WINDOW
        self.is_unsettled = False  # Work was issued that nobody has waited for since.
        self.loss: pb.Failure | None = None
        self.lost_work = False  # It was lost with work that may not have been done.
        self.mirrors_valid_from = 0
        self._start_batch()
        self._definitions: weakref.WeakValueDictionary[Definition, Lease] = weakref.WeakValueDictionary()
        self._issued = self._finished = 0
        self._waiters: dict[int, Waiter] = {}
        self._progress = threading.Condition(LOCK)
        _streams.add(self)

    @property
    def trouble(self) -> str:
        """Why it cannot be reached at the moment, if so."""
        return ""

    @property
    def has_news(self) -> bool:
        return failures.has_unread(self) or (
            self.loss is not None and self.lost_work and not failures.was_read(self.loss)
        )

    def post(self, key: Key, value: Delivery) -> None:
        """Delivers a value from this process to the task."""
        raise NotImplementedError

    def reaches(self, target: "Stream") -> bool:
        """Whether this task can send straight to that one. If so, it is told the way."""
        raise NotImplementedError

    def hurry(self) -> None:
        """Has what has entered sent now."""
        raise NotImplementedError

    def abandon(self, notice: pb.Abandon) -> None:
        raise NotImplementedError

    def cancel(self, notice: pb.Cancel) -> None:
        raise NotImplementedError

    @property
    def definition_count(self) -> int:
        return len(self._definitions)

    def define(self, definition: Definition) -> Lease:
        with LOCK:
            lease = self._definitions.get(definition)
            if lease is None:
                lease = Lease(self)
                self._batch.program.definitions.add(id=lease.id, **definition._asdict())
                self._definitions[definition] = lease
            return lease

    def register(self, part: pb.Part) -> Lease:
        with LOCK:
            lease = Lease(self)
            part.id = lease.id
            self._batch.parts.append(part)
            return lease

    def literal(self, value: Scalar) -> int:
        """The operand for a scalar. Hold the lock from here until the instruction has entered."""
        self._literals.append(programs.checked_literal(value))
        return -len(self._literals)

    def ring(self) -> None:
        """Has the sender look within a nap. Call it after an instruction has entered, or under the lock."""
        self.is_unsettled = True
        if not self.bell.is_watched:
            _busy.add(self)
            self.bell.nudge()

    def weigh(self, weight: int) -> None:
        """Counts work that is heavier than its words. Hold the lock."""
        self._issued += weight
        self.is_heavy |= weight > LIGHT_WEIGHT
        self._measure_room()

    def wait_for_room(self) -> None:
        if len(self.words) < self.room:
            return
        self._hurry_all()
        for pause in Deadline(None).slices(lambda: f"{self.label} to catch up with the ops sent to it"):
            with self._progress:
                if self._progress.wait_for(lambda: len(self.words) < self._credit or self.loss, pause):
                    self._measure_room()
                    break
        if self.loss:
            raise failures.read(self.loss)

    def request(self, code: int, *operands: int) -> Waiter:
        """Enters an instruction that delivers something to this process."""
        number, waiter = next_id(), Waiter()
        with LOCK:
            if self.loss:
                waiter.set(self.loss)
            else:
                waiter.covers_work = self.is_unsettled
                self._waiters[number] = waiter
                self.ring()
                self.words += code, 0, number, len(operands), *operands
                self.is_unsettled = False
        return waiter

    def wait(self, waiter: Waiter, subject: str, timeout: float | None = None) -> Delivery:
        self._hurry_all()
        return waiter.wait(self._pauses(subject, timeout))

    def cut(self) -> pb.Frame | None:
        """Takes all that has entered, as a frame of one batch."""
        with LOCK:
            length = len(self.words)
            if not length:
                return None
            words, literals, frame, batch = self.words[:length], self._literals, self._frame, self._batch
            del self.words[:length]
            self._start_batch()
            self.weigh(length)
            batch.issued, batch.is_light, self.is_heavy = self._issued, not self.is_heavy, False
        programs.pack(batch.program, words, literals)
        return frame

    def report_failure(self, failure: pb.Failure) -> None:
        failures.report(failure, self)

    def report_finished(self, weight: int) -> None:
        with self._progress:
            self._finished = weight
            self._measure_room()
            self._progress.notify_all()

    def answer(self, key: Key, value: Delivery) -> bool:
        """Hands a delivery to its waiter, if it is for one."""
        waiter = None if key[0] else self._waiters.pop(key[1], None)
        if waiter is not None:
            waiter.set(value)
        return waiter is not None

    def lose(self, error: errors.EagerlyError) -> pb.Failure:
        """Fails all that waits for this task, now and from now on."""
        with self._progress:
            if self.loss is None:
                self.loss = new_failure(error)
                waiters = list(self._waiters.values())
                self.lost_work = self.is_unsettled or any(waiter.covers_work for waiter in waiters)
                self.is_unsettled = False
                self._measure_room()
                self._progress.notify_all()
                for number in list(self._waiters):
                    self.answer((0, number), self.loss)
            return self.loss

    def restate_loss(self, error: errors.EagerlyError) -> None:
        """For when the cause becomes clear later. It stays the same failure, read or unread."""
        if self.loss is not None:
            self.loss = pb.Failure(id=self.loss.id, error=encode_error(error))

    def _hurry_all(self) -> None:
        """This task may be waiting for what the others have yet to be told."""
        for other in list(_busy):
            if other.loss or not other.bell.is_watched:
                _busy.discard(other)
            elif other.words and other.is_unsettled and other is not self:
                other.hurry()
        if self.loss is None:
            self.hurry()

    def _start_batch(self) -> None:
        self._frame = pb.Frame()
        self._batch = self._frame.batches.add()
        self._literals = []

    def _pauses(self, subject: str, timeout: float | None) -> Iterator[float]:
        if timeout is None:
            yield 1.0  # Most waits end here, spared the rest.

        def describe() -> str:
            busy = sorted(other.label for other in list(_streams) if other.is_unsettled and other is not self)
            trouble = self.trouble and f" ({self.trouble})"
            return f"{subject} on {self.label}{trouble}" + (f", which may depend on {', '.join(busy)}" if busy else "")

        yield from Deadline(timeout).slices(describe)
        raise errors.DeadlineExceededError(f"Timed out after {timeout:g} s waiting for {describe()}.")

    def _measure_room(self) -> None:
        self._credit = -1 if self.loss else programs.WINDOW - (self._issued - self._finished)
        self.room = min(self._credit, len(self.words) + BATCH_WORDS)


def enter(streams: Sequence[Stream], instructions: Sequence[Sequence[int]]) -> None:
    """Puts one instruction in each stream: all of them or, if Ctrl-C comes, none. Hold the lock."""
    for stream in streams:
        stream.ring()
    # Python looks for signals only between its own instructions, and this loop runs in C.
    list(map(list.extend, [stream.words for stream in streams], instructions))


def _after_fork() -> None:
    LOCK.release()
    for stream in list(_streams):
        stream.loss, stream.room = new_failure(forks.forked_error()), -1


os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=_after_fork)
