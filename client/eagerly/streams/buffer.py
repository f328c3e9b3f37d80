"""The instruction buffer: what has been issued to one task and is not yet part of a batch.

The buffer is one list. Issuing an op, defining one and releasing a tensor each append to it in a single C call, so they
need no lock and cannot be split by an interrupt. Most entries are *words*, the 64-bit integers that make up
instructions. The others are scalar operands, op definitions, function partitions and the addresses of peers, which
`take_batches` moves into their own fields of the batch.

A batch's *cost* is its size in words, plus any `ExtraCost`. `Stream` uses the cost for flow control.
"""

import itertools
import operator
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from eagerly_core import compiled
from eagerly_core.execution import programs
from eagerly_core.interrupts import Effect, OptimisticLock
from eagerly_core.ops.specs import Scalar
from eagerly_protos import worker_pb2 as pb

BATCH_WORDS = 4096
"""A user's thread flushes the buffer itself at this length, because the I/O thread would wait 5 ms for the GIL."""

_MAX_BATCH_DEFINITION_BYTES = 8 << 20
_IS_COMPILED = compiled.current_folder() is not None

next_id = itertools.count(programs.FIRST_ID).__next__
"""Returns a new id for a value, definition, request, token or stream. Ids are never reused in a process."""


class ExtraCost(NamedTuple):
    """Counts work against the stream's credit beyond the words of its instruction, as for a transfer or a call."""

    cost: int


Literal = tuple[Scalar]
"""A scalar operand. In the batch it becomes the negated position of the scalar among the batch's literals."""

BufferEntry = int | Literal | ExtraCost | pb.Definition | pb.Partition | pb.Peer


class InstructionBuffer:
    """Collects the instructions for one task. Any thread may append to `entries` or take batches.

    This is the base class of `Stream`. It has the fields that every op touches, so that they can be C fields.

    Attributes:
        entries: The pending entries. The list is never replaced, because each `RemoteRef` holds it.
        issued_cost: The total cost of all batches that have been taken.
        flush_at: The length of `entries` from which an op must call `wait_for_credit`. It is only an estimate.
        is_busy: Whether the I/O thread is flushing the buffer every `BUSY_FLUSH_S`.
        has_unsynced_work: Whether ops were issued that nobody has waited for since.
    """

    def __init__(self) -> None:
        self.entries: list[BufferEntry] = []
        self.issued_cost = 0
        self.flush_at = BATCH_WORDS
        self.is_busy = self.has_unsynced_work = False
        self._lock = OptimisticLock()

    def take_batches(self, queue_effect: Callable[[pb.Frame], Effect]) -> None:
        """Empty the buffer into one batch, or into several if the entries are large, and queue each for the task.

        Removing the entries and queueing their frame are one atomic step. If another thread takes the entries first,
        this thread discards its frame and starts again.

        Args:
            queue_effect: Given a frame that holds one batch, returns the `Effect` that queues the frame.
        """
        while True:
            version, entries = self._lock.begin(), self.entries[:]
            if not entries:
                return
            frame = pb.Frame()
            batch = frame.batches.add()
            count, cost = _fill_batch(batch, entries)
            batch.issued = issued_cost = self.issued_cost + cost
            remove_entries = partial(self.entries.__delitem__, slice(count))
            count_cost = partial(setattr, self, "issued_cost", issued_cost)
            if self._lock.commit(version, remove_entries, count_cost, queue_effect(frame)) and count == len(entries):
                return


class RemoteRef:
    """An id on a task, which is released when this object is finalized. A release is the negated id, as one word."""

    __slots__ = ("__weakref__", "_entries", "_release", "id")

    def __init__(self, buffer: InstructionBuffer) -> None:
        self._allocate(buffer)

    def _allocate(self, buffer: InstructionBuffer) -> None:
        """Take a new id on the buffer's task."""
        self.id = next_id()
        self._entries = buffer.entries
        if not _IS_COMPILED:
            self._release = partial(buffer.entries.append, -self.id)

    def __del__(self) -> None:
        if self._entries is not None:
            self._entries.append(-self.id)


if not _IS_COMPILED:
    # Python discards an exception that a signal handler raises inside a finalizer, so a finalizer must be a C function.
    # Compiled, `__del__` is one already. Uncompiled, this property replaces it with the equivalent `_release`.
    setattr(RemoteRef, "__del__", property(operator.attrgetter("_release")))  # noqa: B010


def _fill_batch(batch: pb.Batch, entries: list[Any]) -> tuple[int, int]:
    """Write as many entries as fit into the batch, and return their number and their cost."""
    storage = array("q", bytes(8 * len(entries)))
    words = storage  # Compiled, this is a typed view, which stores a word without a call.
    literals: list[Scalar] = []
    # A scalar is sent once in each batch. Others than integers are found by `id()`, because 0.0, -0.0 and False are
    # equal.
    integer_words: dict[int, int] = {}
    other_words: dict[int, int] = {}
    count = word_count = extra_cost = size_bytes = 0
    for entry in entries:
        count += 1
        if type(entry) is int:
            words[word_count] = entry
            word_count += 1
        elif type(entry) is tuple:
            scalar = entry[0]
            known, key = (integer_words, scalar) if type(scalar) is int else (other_words, id(scalar))
            word = known.get(key)
            if word is None:
                literals.append(scalar)
                word = known[key] = -len(literals)
            words[word_count] = word
            word_count += 1
        elif type(entry) is ExtraCost:
            extra_cost += entry.cost
        elif type(entry) is pb.Peer:
            batch.peers.append(entry)
        else:
            (batch.partitions if type(entry) is pb.Partition else batch.program.definitions).append(entry)
            size_bytes += entry.ByteSize()
            if size_bytes > _MAX_BATCH_DEFINITION_BYTES:  # A batch can end here, between two instructions.
                break
    programs.pack(batch.program, storage[:word_count], literals)
    return count, word_count + extra_cost + size_bytes // programs.BYTES_PER_WORD
