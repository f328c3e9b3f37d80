"""The check that a kernel makes before it allocates an array which may be much larger than its inputs.

The check serves two purposes. It enforces the worker's memory limit before the memory is taken. And it stops a kernel
that began on the I/O thread, because its inputs were small, so that `running.py` can start it again on another thread.
"""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import Array, DType
from eagerly_server.engine.budgets import Budget

INLINE_BYTES = 256 << 10
"""A kernel may run on the I/O thread if its inputs, and each array that it allocates, are no larger than this."""


class TooLargeForInline(BaseException):
    """A kernel must run again on another thread. This is not an `Exception`, so that no kernel catches it."""


class Allowance(NamedTuple):
    """What the running kernel may allocate.

    Attributes:
        budget: The worker's memory limit, if it has one.
        is_inline: Whether the kernel is running on the I/O thread.
    """

    budget: Budget | None
    is_inline: bool


ALLOWANCE = ContextVar("allowance", default=Allowance(None, is_inline=False))  # noqa: B039


def reserve(shape: Sequence[int], dtype: DType) -> None:
    """Check that the running kernel may allocate such an array. Call this before the kernel changes any variable.

    Raises:
        InvalidArgumentError: A length is negative.
        ResourceExhaustedError: The array would exceed the worker's memory limit.
        TooLargeForInline: The kernel is running on the I/O thread, and the array is large.
    """
    lengths = list(map(int, shape))
    if min(lengths, default=0) < 0:
        raise InvalidArgumentError(f"the shape {lengths} has a negative length")
    reserve_bytes(math.prod(lengths) * dtype.itemsize)


def reserve_bytes(size_bytes: int) -> None:
    """Check as `reserve` does, for arrays of this total size."""
    allowance = ALLOWANCE.get()
    if allowance.budget is not None:
        allowance.budget.check_room(size_bytes)
    if allowance.is_inline and size_bytes > INLINE_BYTES:
        raise TooLargeForInline


def charge(array: Array) -> Array:
    """Count a new array against the memory limit while it lives, and return it. A kernel's results need no call."""
    if (budget := ALLOWANCE.get().budget) is not None:
        # `accept` takes an array and the backend's form of it. Here, the two are the same NumPy array.
        budget.accept(array, array)
    return array
