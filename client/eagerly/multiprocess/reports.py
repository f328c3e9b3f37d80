"""Formats the report of a failed or timed-out multi-process test."""

import os
import re
from collections.abc import Sequence

from eagerly.multiprocess.messages import Raised, Returned
from eagerly.multiprocess.task_process import TaskProcess
from eagerly.processes.children import describe_exit
from eagerly_core.cluster.names import fold_tasks

MAX_OUTPUT_LINES = 30
MAX_SUMMARY_CHARACTERS = 300

# A background thread whose frames all match this pattern is left out of a report.
_LIBRARY_FRAME = re.compile(r'File ".*/(threading\.py|grpc/\w+\.py|eagerly(_[a-z]+)?/\w+/\w+\.py)"')
# These frames only lead up to the user's function, so they are left out of every stack that faulthandler prints.
_RUNNER_FRAME = re.compile(r'File "(<frozen runpy>|.*/(eagerly/multiprocess|_pytest|pluggy)/[\w/]+\.py)", line \d+ in ')


def describe_outcome(process: TaskProcess) -> str:
    """Describe how a task ended, as a phrase that follows the task's name."""
    outcome = process.outcome
    if isinstance(outcome, Raised):
        return f"raised {outcome.summary.partition(os.linesep)[0]}"
    if process.stacks is not None:  # Stacks are captured only from a process that the parent is about to stop.
        return "was still running, and was stopped"
    if process.was_killed_on_request and process.exit_code:
        return f"{describe_exit(process.exit_code)}, as the test asked"
    if isinstance(outcome, Returned):
        return f"returned, but then {describe_exit(process.exit_code)}" if process.exit_code else "returned"
    return f"{describe_exit(process.exit_code)} before its function returned"


def failure_report(failed: Sequence[TaskProcess], processes: Sequence[TaskProcess]) -> str:
    """Format the first failure in full, followed by a summary of how the other tasks ended.

    Args:
        failed: The processes that failed, with the root cause first.
        processes: All processes, including those that failed.
    """
    first = failed[0]
    parts = [f"{first.task} {describe_outcome(first)}"]
    if isinstance(first.outcome, Raised):
        parts.append(first.outcome.traceback.rstrip())
    if first.stacks:
        parts.append(f"It then hung, and was stopped here (most recent call first):\n{_user_stacks(first.stacks)}")
    parts.append(_last_output(first))
    tasks_by_outcome: dict[str, list[str]] = {}
    for process in dict.fromkeys([*failed, *processes]):  # Each process appears once, with the failed ones first.
        if process is not first:
            tasks_by_outcome.setdefault(describe_outcome(process)[:MAX_SUMMARY_CHARACTERS], []).append(process.task)
    if tasks_by_outcome:
        parts.append(
            "The other tasks:\n"
            + "\n".join(f"  {fold_tasks(tasks)} {outcome}" for outcome, tasks in tasks_by_outcome.items())
        )
    return "\n\n".join(filter(None, parts))


def timeout_report(headline: str, processes: Sequence[TaskProcess]) -> str:
    """Format the stacks of the tasks that were still running, then how the others ended, each with its last output."""
    parts = [headline]
    for process in sorted(processes, key=lambda process: process.stacks is None):
        if process.stacks is None:
            parts.append(f"{process.task} {describe_outcome(process)}.")
        else:
            parts.append(f"{process.task} was here (most recent call first):\n{_user_stacks(process.stacks)}")
        parts.append(_last_output(process))
    return "\n\n".join(filter(None, parts))


def _last_output(process: TaskProcess) -> str:
    lines = [line for line in process.output.splitlines() if not _RUNNER_FRAME.search(line)][-MAX_OUTPUT_LINES:]
    return "\n".join(["Its last output:", *(f"  [{process.task}] {line}" for line in lines)]) if lines else ""


def _user_stacks(dump: str) -> str:
    """Reduce a faulthandler dump to the main thread and the other threads that are running the user's code.

    The dump has one paragraph for each thread, with the main thread last. A paragraph's first line is a heading.
    """
    threads = [block.splitlines()[1:] for block in reversed(dump.strip().split("\n\n"))]
    shown = [
        "\n".join(line for line in frames if not _RUNNER_FRAME.search(line))
        for index, frames in enumerate(threads)
        if index == 0 or not all(_LIBRARY_FRAME.search(line) or "File" not in line for line in frames)
    ]
    return "\n  and in another thread:\n".join(shown) or "  (It was starting or ending, and gave no stack.)"
