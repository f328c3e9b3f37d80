"""The text of a failure: the first cause in full, and what followed in brief."""

import os
import re
from collections.abc import Sequence

from eagerly.multiprocess.messages import Raised, Returned
from eagerly.multiprocess.task_process import TaskProcess
from eagerly.processes.children import describe_exit
from eagerly_core.cluster.names import fold_tasks

SHOWN_LINES = 30
BRIEF_CHARACTERS = 300

_PLUMBING = re.compile(r'File ".*/(threading\.py|grpc/\w+\.py|eagerly(_[a-z]+)?/\w+/\w+\.py)"')
_LAUNCHER = re.compile(r'File "(<frozen runpy>|.*/eagerly/multiprocess/\w+\.py)"')


def how_it_ended(process: TaskProcess) -> str:
    outcome = process.outcome
    if isinstance(outcome, Raised):
        return f"raised {outcome.summary.partition(os.linesep)[0]}"
    if process.stacks is not None:
        return "was still running, and was stopped"
    if process.was_killed_on_request and process.exit_code:
        return f"{describe_exit(process.exit_code)}, as the test asked"
    if isinstance(outcome, Returned):
        return f"returned, but then {describe_exit(process.exit_code)}" if process.exit_code else "returned"
    return f"{describe_exit(process.exit_code)} before its function returned"


def of_failure(failed: Sequence[TaskProcess], everyone: Sequence[TaskProcess]) -> str:
    first = failed[0]
    parts = [f"{first.task} {how_it_ended(first)}"]
    if isinstance(first.outcome, Raised):
        parts.append(first.outcome.traceback.rstrip())
    parts.append(_last_output(first))
    by_ending: dict[str, list[str]] = {}
    for process in dict.fromkeys([*failed[1:], *everyone]):
        if process is not first:
            by_ending.setdefault(how_it_ended(process)[:BRIEF_CHARACTERS], []).append(process.task)
    if by_ending:
        parts.append(
            "The other tasks:\n" + "\n".join(f"  {fold_tasks(tasks)} {how}" for how, tasks in by_ending.items())
        )
    return "\n\n".join(filter(None, parts))


def of_hang(headline: str, everyone: Sequence[TaskProcess]) -> str:
    parts = [headline]
    for process in sorted(everyone, key=lambda process: process.stacks is None):
        if process.stacks is None:
            parts.append(f"{process.task} {how_it_ended(process)}.")
        else:
            parts.append(f"{process.task} was here (most recent call first):\n{_users_stacks(process.stacks)}")
        parts.append(_last_output(process))
    return "\n\n".join(filter(None, parts))


def _last_output(process: TaskProcess) -> str:
    lines = process.output.splitlines()[-SHOWN_LINES:]
    return "\n".join(["Its last output:", *(f"  [{process.task}] {line}" for line in lines)]) if lines else ""


def _users_stacks(dump: str) -> str:
    """The main thread, and then each other thread that is not just ours or gRPC's."""
    threads = [block.splitlines()[1:] for block in reversed(dump.strip().split("\n\n"))]
    shown = [
        "\n".join(line for line in frames if not _LAUNCHER.search(line))
        for at, frames in enumerate(threads)
        if at == 0 or not all(_PLUMBING.search(line) or "File" not in line for line in frames)
    ]
    return "\n  and in another thread:\n".join(shown) or "  (It was starting or ending, and gave no stack.)"
