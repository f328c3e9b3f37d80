"""Waiting for what the tasks do to files."""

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
    """Yield a list for the results of the block's file ops. If the block raises, cancel them and read their errors.

    The caller enters `token` around this block. A generator must not hold it, since an interrupt could leave it open.
    """
    if CURRENT.get().trace is not None:
        raise FailedPreconditionError(f"A traced function cannot {verb} a checkpoint. Do that outside it.")
    results: list[Tensor] = []
    try:
        yield results
    except BaseException as error:
        token.cancel()
        failures.read(failure_of(token))
        for result in results if isinstance(error, Exception) else ():
            if isinstance(outcome := try_fetch(handle_of(result), None), Failure):
                failures.read(outcome)
        raise


def wait_with_progress(results: Sequence[Tensor], sizes_bytes: Sequence[int], label: str) -> None:
    """A terminal gets a bar, once the wait has been long."""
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
    if (remaining_s := deadline_s - time.monotonic()) > 0:
        with contextlib.suppress(DeadlineExceededError):
            return try_fetch(handle_of(result), remaining_s) is not None
    return False
