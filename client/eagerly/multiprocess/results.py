"""Turns the outcomes of task processes into results, and decides which failure was the root cause."""

from __future__ import annotations

import pickle
import sys
import unittest
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from eagerly.multiprocess import reports
from eagerly.multiprocess.messages import Raised, Returned
from eagerly.multiprocess.task_process import TaskProcess
from eagerly_core import errors
from eagerly_core.cluster.names import fold_tasks

# A crashed process's sockets close before the parent sees its exit, so a peer may raise just before the recorded time
# of the crash. Crashes are backdated by this much when failures are sorted.
_CRASH_HEAD_START_S = 0.05


@dataclass(frozen=True)
class Result:
    """How one task ended, as returned by `MultiProcessRunner.join`.

    Attributes:
        value: The function's return value, or None if it did not return.
        error: The task's exception, or an `UnavailableError` if its process crashed. It is None if the task succeeded,
            or if the test or the runner stopped it.
        exit_code: The process's exit status, or -N if signal N killed it. It is None for a pool's process that is
            still running.
        output: The last 4 MiB that the process wrote to stdout and stderr.
    """

    value: Any
    error: BaseException | None
    exit_code: int | None
    output: str


def has_failed(process: TaskProcess) -> bool:
    """Return whether a task failed by itself, rather than being stopped by the test or the runner.

    A process that exits before its function returns has failed, even if its exit status is 0.
    """
    outcome = process.outcome
    if isinstance(outcome, Raised) and not outcome.is_exit:
        return True
    if process.was_killed_on_request or process.stacks is not None:  # The runner captures stacks before a stop.
        return False
    return isinstance(outcome, Raised) or (process.exit_code is not None and bool(process.exit_code or not outcome))


def collect_results(processes: Mapping[str, TaskProcess], timed_out_s: float | None, check: bool) -> dict[str, Result]:
    """Return each task's result, or raise the root cause of a failure or a timeout.

    The raised error has the results as `.results` and the report's text as `.report`. If a task failed and the others
    timed out, the failure is raised, because it probably caused the timeout.

    Args:
        processes: Each task's most recent process.
        timed_out_s: The timeout that expired, or None if none did.
        check: Whether to raise a task's failure even if there was no timeout.
    """
    results = {task: _result(process) for task, process in processes.items()}
    failed = [processes[task] for task, result in results.items() if result.error is not None]
    failed.sort(key=lambda process: _failure_order(process, results))
    if failed and (check or timed_out_s is not None):
        report = reports.failure_report(failed, list(processes.values()))
        error = results[failed[0].task].error
        assert error is not None
        if getattr(error, "is_placeholder", False):  # `_result` made this error, so the report replaces its message.
            error = type(error)(report)
        else:
            vars(error)["__notes__"] = [*getattr(error, "__notes__", []), f"\n{report}"]
    elif timed_out_s is not None:
        hung = [process.task for process in processes.values() if process.stacks is not None]
        headline = f"Timed out after {timed_out_s:g} s waiting for {fold_tasks(hung)}."
        report = reports.timeout_report(headline, list(processes.values()))
        error = errors.DeadlineExceededError(report, missing=dict.fromkeys(hung, "still running"))
    else:
        return results
    vars(error).update(results=results, report=report)
    raise error


def _result(process: TaskProcess) -> Result:
    """Build a task's result. A failure with no exception that can be unpickled gets a placeholder error."""
    outcome, value, error = process.outcome, None, None
    if has_failed(process):
        error = _raised_error(outcome) if isinstance(outcome, Raised) else None
        if error is None:
            error_class = errors.UnknownError if isinstance(outcome, Raised) else errors.UnavailableError
            error = error_class(f"{process.task} {reports.describe_outcome(process)}")
            vars(error)["is_placeholder"] = True
    if isinstance(outcome, Returned):
        value = pickle.loads(outcome.value)
    return Result(value, error, process.exit_code, process.output)


def _raised_error(outcome: Raised) -> BaseException | None:
    """Unpickle a task's exception, or return None if that is impossible.

    pytest's skip, xfail and fail exceptions arrive as a name and a message, and are constructed again here.
    """
    try:
        error = pickle.loads(outcome.error or b"")
        if isinstance(error, tuple):
            name, message = error
            error = getattr(sys.modules["pytest"], name).Exception(message)
    except Exception:
        return None
    return error if isinstance(error, BaseException) else None


def _failure_order(process: TaskProcess, results: Mapping[str, Result]) -> tuple[bool, bool, float]:
    """Return a sort key that puts the root cause first.

    Real failures come before skips, and both come before errors that only report another task's failure. Within each
    group, the earliest comes first.
    """
    error, outcome = results[process.task].error, process.outcome
    # A wait that fails because a participant died raises InternalError, which names that task in `missing`.
    missing = error.missing if isinstance(error, errors.InternalError) else {}
    is_consequence = any(task in results and results[task].error is not None for task in missing)
    is_skip = isinstance(error, unittest.SkipTest) or type(error).__name__ in ("Skipped", "XFailed")
    return (
        is_consequence,
        is_skip,
        outcome.raised_at if isinstance(outcome, Raised) else process.ended_at - _CRASH_HEAD_START_S,
    )
