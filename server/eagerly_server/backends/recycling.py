"""Receives a large tensor into the memory of an earlier one that has just been freed.

The C allocator returns a large block to the operating system as soon as it is freed, and the system must fill each page
of the next block with zeros. That costs about as much as reading the tensor from the socket.
"""

import asyncio
import collections
import math
import weakref

import numpy as np

from eagerly_core.ops.specs import Array, DType, Shape
from eagerly_core.transport import io_loop

MIN_BYTES = 32 << 20
"""The smallest block that is recycled. glibc's allocator reuses smaller blocks itself."""
MAX_BYTES = 512 << 20
"""The largest block that is recycled, and so the most memory that a recycler holds unused."""
KEEP_S = 0.5
"""A freed block is returned to the operating system if it has not been reused within this time."""


class Block(np.ndarray):
    """The memory of exactly one array at a time, which can be treated as if it owned that memory.

    NumPy shortens a chain of `base` references only through arrays of one type. Because this is a subclass, every view
    refers to the array and not to the block, so the array is freed only after all of its views.
    """


class Recycler:
    """Allocates arrays, and briefly keeps the memory of the large array that was freed last.

    An array can be freed on any thread, so the spare block is in a deque, whose operations are atomic. The I/O thread
    owns the timer.
    """

    def __init__(self) -> None:
        self._spare: collections.deque[Block] = collections.deque(maxlen=1)
        self._timer: asyncio.TimerHandle | None = None

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        """Return an uninitialised array. It may hold an earlier tensor's bytes, so the caller must fill all of it."""
        size_bytes = math.prod(shape) * dtype.itemsize
        if not MIN_BYTES <= size_bytes <= MAX_BYTES:
            return np.empty(shape, dtype)
        block = self._take_spare(size_bytes)
        if block is None:
            block = Block(size_bytes, np.uint8)
        array: Array = np.ndarray(shape, dtype, block)
        weakref.finalize(array, self._keep, block).atexit = False
        return array

    def _take_spare(self, size_bytes: int) -> Block | None:
        """Return the spare block if it has this size, and otherwise free it."""
        try:
            block = self._spare.pop()
        except IndexError:
            return None
        return block if block.nbytes == size_bytes else None

    def _keep(self, block: Block) -> None:
        self._spare.append(block)
        io_loop.call_soon(self._restart_timer)

    def _restart_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = io_loop.event_loop().call_later(KEEP_S, self._spare.clear)
