"""Runs kernels, on the I/O thread if they are small and otherwise on another thread, and applies the memory limit.

Waking a thread costs more than a small kernel does, so a kernel with small inputs starts *inline*, on the I/O thread.
If it then reserves a large array, it is stopped before it has changed anything, and starts again on another thread.

One large kernel runs at a time. While it does, a kernel that takes a variable is not run inline, but waits for its
turn. So two kernels never use variables at once, and variables need no locks. Kernels that read or write files take no
variables, so they have a separate turn, and a slow file does not delay computation.

The *I/O thread* runs the asyncio loop that serves every request. The `Budget` is the worker's one count of memory in
use against its limit. An `Allowance` tells a running kernel which budget applies, and whether the kernel is inline.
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

    Args:
        task_name: The name of this task of the cluster, for messages.
        budget: The worker's memory limit, if it has one.

    Attributes:
        op_count: The number of kernels that have been started.
    """

    def __init__(self, task_name: str, budget: Budget | None) -> None:
        self._task_name = task_name
        self._budget = budget
        self._inline_allowance = Allowance(budget, is_inline=True)
        self._thread_allowance = Allowance(budget, is_inline=False)
        self._large_kernel_turn = asyncio.Lock()
        self._file_kernel_turn = asyncio.Lock()
        self.op_count = 0

    def try_inline(self, kernel: BoundKernel, inputs: Sequence[Any]) -> list[Any] | None:
        """Run a kernel now and return its results, or return None if it must be passed to `run_on_thread`."""
        self.op_count += 1
        op = kernel.op
        input_bytes = 0
        for value in inputs:
            if type(value) is np.ndarray:
                input_bytes += value.nbytes
            elif self._large_kernel_turn.locked():  # An input that is not an array may be a variable.
                return None
        if op.is_blocking or (input_bytes > INLINE_BYTES and not op.is_cheap):
            return None
        try:
            return self._run(kernel, inputs, self._inline_allowance)
        except TooLargeForInline:
            return None

    async def run_on_thread(self, kernel: BoundKernel, inputs: Sequence[Any]) -> list[Any]:
        """Wait for the kernel's turn, run it on another thread, and return its results."""
        turn = self._file_kernel_turn if kernel.op.is_blocking else self._large_kernel_turn
        await turn.acquire()
        # A kernel cannot be interrupted, so the turn lasts until it returns, even if the caller is cancelled.
        call = functools.partial(self._run, kernel, inputs, self._thread_allowance)
        running = io_loop.spawn(io_loop.run_blocking(call))
        running.add_done_callback(lambda _: turn.release())
        return await asyncio.shield(running)

    def within_limit(self, decode: Callable[..., T], *arguments: Any) -> T:
        """Call a function that decodes tensors, with the memory limit in force."""
        # Decoding cannot be restarted on another thread, so it is never stopped for being too large to run inline.
        token = ALLOWANCE.set(self._thread_allowance)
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
            if returned is None:
                returned = ()
            elif not isinstance(returned, list | tuple):
                returned = (returned,)
            results = [np.asarray(value) if isinstance(value, np.generic) else value for value in returned]
            if self._budget is not None:
                self._charge([*results, *(value.array for value in inputs if type(value) is ResourceVariable)])
            return results
        except Exception as error:  # TooLargeForInline is not an Exception, so it reaches `try_inline`.
            error_class = errors.class_like(error, errors.InternalError)
            if isinstance(error, IndexError | OverflowError):  # TensorFlow keeps OutOfRangeError for the end of data.
                error_class = errors.InvalidArgumentError
            elif error_class is errors.UnavailableError:  # The client would conclude that this task has died.
                error_class = errors.UnknownError
            raise error_class(f"{kernel.op.name} failed on {self._task_name}: {error}") from None
        finally:
            ALLOWANCE.reset(token)

    def _charge(self, values: Sequence[Any]) -> None:
        """Count the arrays among these values against the memory limit, for as long as they live."""
        for value in values:
            if self._budget is not None and isinstance(value, np.ndarray):
                # `accept` takes an array and the backend's form of it. Here, the two are the same NumPy array.
                self._budget.accept(value, value)
