"""The instruction buffer: what has been issued to one task and is not yet part of a batch.

The buffer is one list. Issuing an op, defining one and releasing a tensor each append to it in a single C call, so they
need no lock and cannot be split by an interrupt. Most entries are *words*, the 64-bit integers that make up
instructions. The others are scalar operands, op definitions, function partitions and the addresses of peers, which
`take_batches` moves into their own fields of the batch.

A batch's *cost* is its size in words, plus any `ExtraCost`. `Stream` uses the cost for flow control.
"""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from eagerly_core.execution import programs
from eagerly_core.interrupts import Effect, OptimisticLock
from eagerly_core.ops.specs import Scalar
from eagerly_protos import worker_pb2 as pb

_MAX_BATCH_DEFINITION_BYTES = 8 << 20


class ExtraCost(NamedTuple):
    """Counts work against the stream's credit beyond the words of its instruction, as for a transfer or a call."""

    cost: int


Literal = tuple[Scalar]
"""A scalar operand. In the batch it becomes the negated position of the scalar among the batch's literals."""

BufferEntry = int | Literal | ExtraCost | pb.Definition | pb.Partition | pb.Peer


class InstructionBuffer:
    """Collects the instructions for one task. Any thread may append to `entries` or take batches.

    Attributes:
        entries: The pending entries. The list is never replaced, because finalizers hold its `append` method.
        issued_cost: The total cost of all batches that have been taken.
    """

    def __init__(self) -> None:
        self.entries: list[BufferEntry] = []
        self.issued_cost = 0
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


def _fill_batch(batch: pb.Batch, entries: list[Any]) -> tuple[int, int]:
    """Write as many entries as fit into the batch, and return their number and their cost."""
    try:
        programs.pack(batch.program, entries, ())
        return len(entries), len(entries)
    except struct.error:  # Some entries are not words, so they must be sorted one by one.
        pass
    words: list[int] = []
    literals: list[Scalar] = []
    extra_cost = size_bytes = 0
    for count, entry in enumerate(entries, 1):  # noqa: B007
        entry_type = type(entry)
        if entry_type is int:
            words.append(entry)
        elif entry_type is tuple:
            literals += entry
            words.append(-len(literals))
        elif entry_type is ExtraCost:
            extra_cost += entry.cost
        elif entry_type is pb.Peer:
            batch.peers.append(entry)
        else:
            (batch.partitions if entry_type is pb.Partition else batch.program.definitions).append(entry)
            size_bytes += entry.ByteSize()
            if size_bytes > _MAX_BATCH_DEFINITION_BYTES:  # A batch can end here, between two instructions.
                break
    programs.pack(batch.program, words, literals)
    return count, len(words) + extra_cost + size_bytes // programs.BYTES_PER_WORD
