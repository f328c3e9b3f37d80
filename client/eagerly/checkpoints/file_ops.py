"""Waiting for the ops with which tasks read and write checkpoint files, and cancelling them after an error.

A failure is the record of an op's error. `failures.read` marks one as reported, so that `Context.sync` does not raise
it later.
"""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence

from eagerly.runtime.cancellation import CancellationToken, failure_of
from eagerly.runtime.copies import try_fetch
from eagerly.runtime.state import CURRENT
from eagerly.streams import failures
from eagerly.tensors.tensor import Tensor, handle_of
from eagerly_core.errors import DeadlineExceededError, FailedPreconditionError
from eagerly_protos.worker_pb2 import Failure

PROGRESS_BAR_DELAY_S = 0.5


@contextlib.contextmanager
def cancel_on_error(verb: str, token: CancellationToken) -> Iterator[list[Tensor]]:
    """Yield a list in which the block collects its file ops' results. If the block raises, cancel those ops.

    After an ordinary exception, this also waits for the ops to end, and marks their failures as read so that a later
    `sync` does not raise them again. After an interrupt such as Ctrl-C, it does not wait.

    Args:
        verb: "save" or "load", for the error message.
        token: The token that cancels the ops. The caller must enter it around this block. If this generator entered
            it, an interrupt could skip the generator's exit, and the token would apply to all later ops.

    Raises:
        FailedPreconditionError: A function is being traced.
    """
    refuse_tracing(verb)
    results: list[Tensor] = []
    try:
        yield results
    except BaseException as error:
        token.cancel()
        failures.read(failure_of(token))
        for result in results if isinstance(error, Exception) else ():
            if isinstance(outcome := try_fetch(handle_of(result), timeout=None), Failure):
                failures.read(outcome)
        raise


def refuse_tracing(verb: str) -> None:
    """Raise `FailedPreconditionError` if a function is being traced. `verb` names the action in the message."""
    if CURRENT.get().trace is not None:
        raise FailedPreconditionError(f"A traced function cannot {verb} a checkpoint. Do that outside it.")


def wait_with_progress(results: Sequence[Tensor], sizes_bytes: Sequence[int], label: str) -> None:
    """Wait for the results of file ops, and raise the first error. On a terminal, a long wait shows a progress bar.

    Args:
        results: A small tensor for each op, which becomes available when the op has finished.
        sizes_bytes: How many bytes each op reads or writes.
        label: The text beside the bar.
    """
    began, progress = time.monotonic(), None
    with contextlib.ExitStack() as stack:
        for index, result in enumerate(results):
            if progress is None and sys.stderr.isatty() and not _finishes_by(result, began + PROGRESS_BAR_DELAY_S):
                from rich.console import Console
                from rich.progress import DownloadColumn, Progress

                columns = *Progress.get_default_columns(), DownloadColumn()
                progress = stack.enter_context(Progress(*columns, console=Console(stderr=True), transient=True))
                bar = progress.add_task(label, total=sum(sizes_bytes), completed=sum(sizes_bytes[:index]))
            result.numpy()
            if progress is not None:
                progress.advance(bar, sizes_bytes[index])


def _finishes_by(result: Tensor, deadline_s: float) -> bool:
    """Wait for a result until a `time.monotonic()` value, and return whether its op ended, even by failing."""
    if (remaining_s := deadline_s - time.monotonic()) > 0:
        with contextlib.suppress(DeadlineExceededError):
            return try_fetch(handle_of(result), remaining_s) is not None
    return False
