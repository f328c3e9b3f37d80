"""The phrases that a report's findings and tables share.

Their arguments are parts of the dictionary that `document` in `report.py` builds. That module defines the terms.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from eagerly_coordination.monitoring.report import Document
from eagerly_core.cluster.names import TaskName, fold_tasks

MAX_LISTED = 10
"""The most items that one phrase lists. It says how many more there are."""


def first_few(items: Sequence[str], total: int | None = None) -> list[str]:
    """Return the first items, followed by a note of how many of the `total` are left out."""
    shown = list(items[:MAX_LISTED])
    omitted_count = (len(items) if total is None else total) - len(shown)
    return [*shown, f"and {omitted_count:,} more"] if omitted_count else shown


def process(client: Document) -> str:
    """Name the process of a member or of a lock's holder, as in "node7, pid 4021". It is empty if that is unknown."""
    return f"{client['host']}, pid {client['pid']}" if client["host"] else ""


def with_process(label: str, client: Document) -> str:
    """Return the label of a member or of a lock's holder, followed by its process if that is known."""
    return f"{label} on {client['host']} (pid {client['pid']})" if client["host"] else label


def waiters(labels: Sequence[str]) -> str:
    """List who waits: first the tasks, as ranges, and then the clients that have no task."""
    # Only a task's name, such as "/job:worker/task:0", starts with a slash.
    tasks = [label for label in labels if label.startswith("/")]
    others = [label for label in labels if not label.startswith("/")]
    return ", ".join(filter(None, [fold_tasks(tasks), *first_few(others)]))


def missing(reasons: Mapping[str, str]) -> str:
    """Describe the tasks that a barrier is missing, with one line for each reason."""
    tasks_by_reason = defaultdict[str, list[str]](list)
    for task in sorted(reasons, key=TaskName.parse):
        tasks_by_reason[reasons[task]].append(task)
    return "\n".join(first_few([f"{fold_tasks(tasks)} ({reason})" for reason, tasks in tasks_by_reason.items()]))


def event(entry: Document) -> str:
    """Describe an entry of the run's history, as in "/job:worker/task:0 failed: out of memory"."""
    if entry["kind"] == "joined":
        return f"{entry['task']} joined as incarnation {entry['incarnation']}"
    if entry["kind"] in ("left", "died", "failed"):
        host = f" on {entry['host']}" if entry["host"] else ""
        return f"{entry['task']} {entry['kind']}{host}" + (f": {entry['detail']}" if entry["detail"] else "")
    return str(entry["detail"] or entry["kind"])
