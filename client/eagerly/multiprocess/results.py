"""How each task ended, and which of the failures came first."""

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

# A crash closes its sockets before we can reap it, so a peer may raise a moment before we see the cause.
_CRASH_HEAD_START_S = 0.05


@dataclass(frozen=True)
class Result:
    """`error` is None unless the task failed. `exit_code` is negative for a signal. `output` has stderr too."""

    value: Any
    error: BaseException | None
    exit_code: int | None
    output: str


def has_failed(process: TaskProcess) -> bool:
    """Of its own accord. A result is needed to pass: a process that exits with 0 and none has failed."""
    outcome = process.outcome
    if isinstance(outcome, Raised) and not outcome.is_exit:
        return True
    if process.was_killed_on_request or process.stacks is not None:
        return False
    return isinstance(outcome, Raised) or (process.exit_code is not None and bool(process.exit_code or not outcome))


def collect_results(processes: Mapping[str, TaskProcess], timed_out_s: float | None, check: bool) -> dict[str, Result]:
    """Raises the first cause, if asked to check, and else any time-out. An error carries `.results` and `.report`."""
    results = {task: _result(process) for task, process in processes.items()}
    failed = [processes[task] for task, result in results.items() if result.error is not None]
    failed.sort(key=lambda process: _failure_order(process, results))
    if failed and (check or timed_out_s is not None):
        report = reports.failure_report(failed, list(processes.values()))
        error = results[failed[0].task].error
        assert error is not None
        if getattr(error, "is_placeholder", False):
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
    try:
        error = pickle.loads(outcome.error or b"")
        if isinstance(error, tuple):
            name, message = error
            error = getattr(sys.modules["pytest"], name).Exception(message)
    except Exception:
        return None
    return error if isinstance(error, BaseException) else None


def _failure_order(process: TaskProcess, results: Mapping[str, Result]) -> tuple[bool, bool, float]:
    """Real failures come before skips, and both before those that only waited for a task that failed."""
    error, outcome = results[process.task].error, process.outcome
    missing = error.missing if isinstance(error, errors.InternalError) else {}
    is_consequence = any(task in results and results[task].error is not None for task in missing)
    is_skip = isinstance(error, unittest.SkipTest) or type(error).__name__ in ("Skipped", "XFailed")
    return (
        is_consequence,
        is_skip,
        outcome.raised_at if isinstance(outcome, Raised) else process.ended_at - _CRASH_HEAD_START_S,
    )
