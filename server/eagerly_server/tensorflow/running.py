"""Runs kernels, on the I/O thread if they are small and otherwise on another thread, and applies the memory limit.

Waking a thread costs more than a small kernel does, so a kernel with small inputs starts *inline*, on the I/O thread.
If it then reserves a large array, it is stopped before it has changed anything, and starts again on another thread.

One large kernel runs at a time. While it does, a kernel that takes a variable is not run inline, but waits for its
turn. So two kernels never use variables at once, and variables need no locks.
"""

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from eagerly_core import errors
from eagerly_core.transport import io_loop
from eagerly_server.engine.budgets import Budget
from eagerly_server.tensorflow.attributes import BoundKernel
from eagerly_server.tensorflow.memory import ALLOWANCE, INLINE_BYTES, Allowance, TooLargeForInline
from eagerly_server.tensorflow.variables import ResourceVariable

T = TypeVar("T")


class KernelRunner:
    """Runs the kernels of all of a worker's TensorFlow contexts. The I/O thread owns it.

    Attributes:
        op_count: The number of kernels that have been started.
    """

    def __init__(self, task: str, budget: Budget | None) -> None:
        self._task, self._budget = task, budget
        self._inline, self._unrestricted = Allowance(budget, is_inline=True), Allowance(budget, is_inline=False)
        self._large_kernel_turn, self._file_turn = asyncio.Lock(), asyncio.Lock()
        self.op_count = 0

    def try_inline(self, kernel: BoundKernel, inputs: Sequence[Any]) -> list[Any] | None:
        """Run a kernel now and return its results, or return None if it must be passed to `run_on_thread`."""
        self.op_count += 1
        op, size_bytes = kernel.op, 0
        for value in inputs:
            if type(value) is np.ndarray:
                size_bytes += value.nbytes
            elif self._large_kernel_turn.locked():
                return None
        if op.is_blocking or (size_bytes > INLINE_BYTES and not op.is_cheap):
            return None
        try:
            return self._run(kernel, inputs, self._inline)
        except TooLargeForInline:
            return None

    async def run_on_thread(self, kernel: BoundKernel, inputs: Sequence[Any]) -> list[Any]:
        """Wait for the kernel's turn, run it on another thread, and return its results."""
        turn = self._file_turn if kernel.op.is_blocking else self._large_kernel_turn
        await turn.acquire()
        # A kernel cannot be interrupted, so the turn lasts until it returns, even if the caller is cancelled.
        running = io_loop.spawn(io_loop.run_blocking(functools.partial(self._run, kernel, inputs, self._unrestricted)))
        running.add_done_callback(lambda _: turn.release())
        return await asyncio.shield(running)

    def within_limit(self, decode: Callable[..., T], *arguments: Any) -> T:
        """Call a function that decodes tensors, with the memory limit in force."""
        token = ALLOWANCE.set(self._unrestricted)
        try:
            result = decode(*arguments)
            self._charge([result])
            return result
        finally:
            ALLOWANCE.reset(token)

    def _run(self, kernel: BoundKernel, inputs: Sequence[Any], allowance: Allowance) -> list[Any]:
        token = ALLOWANCE.set(allowance)
        try:
            with np.errstate(all="ignore"):
                returned = kernel.function(*inputs)
            listed = () if returned is None else returned if isinstance(returned, list | tuple) else (returned,)
            results = [np.asarray(value) if isinstance(value, np.generic) else value for value in listed]
            if self._budget is not None:
                self._charge([*results, *(value.array for value in inputs if type(value) is ResourceVariable)])
            return results
        except Exception as error:
            error_class = errors.class_like(error, errors.InternalError)
            if isinstance(error, IndexError | OverflowError):  # TensorFlow keeps OutOfRangeError for the end of data.
                error_class = errors.InvalidArgumentError
            elif error_class is errors.UnavailableError:  # The client would take this task for lost.
                error_class = errors.UnknownError
            raise error_class(f"{kernel.op.name} failed on {self._task}: {error}") from None
        finally:
            ALLOWANCE.reset(token)

    def _charge(self, values: Sequence[Any]) -> None:
        for value in values:
            if self._budget is not None and isinstance(value, np.ndarray):
                self._budget.accept(value, value)
