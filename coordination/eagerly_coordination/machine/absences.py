"""Builds the lists of absent tasks that errors carry, cheaply enough for clusters of 100,000 tasks.

The lists are *folded*: tasks with the same job and reason become ranges, as in `/job:worker/task:0-99`. Task names
inside the coordinator always have the form `/job:NAME/task:N`, so they are split here without being validated again.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping

from eagerly_core.cluster.names import spans
from eagerly_core.errors import EagerlyError
from eagerly_protos.errors_pb2 import Absence, Error, Span

NEVER_REGISTERED = "never registered"


def fold(reasons: Mapping[str, str]) -> list[Absence]:
    """Given the reason for each task, group the tasks by job and reason, and fold their indices into ranges."""
    groups = defaultdict[tuple[str, str], list[int]](list)
    for task, reason in reasons.items():
        job, _, index = task.partition("/task:")
        groups[job, reason].append(int(index))
    return [
        Absence(
            job=job.removeprefix("/job:"),
            reason=reason,
            tasks=[Span(first=first, last=last) for first, last in spans(indices)],
        )
        for (job, reason), indices in groups.items()
    ]


@functools.lru_cache(maxsize=2)
def fold_unregistered(tasks: frozenset[str]) -> tuple[Absence, ...]:
    """Fold tasks that never registered. The result is cached, because each waiter that times out needs it."""
    return tuple(fold(dict.fromkeys(tasks, NEVER_REGISTERED)))


def error(error_class: type[EagerlyError], summary: str, absences: list[Absence]) -> Error:
    """Build an error whose message is the summary, followed by the absent tasks grouped by reason."""
    by_reason = defaultdict[str, list[str]](list)
    for absence in absences:
        ranges = (f"{span.first}-{span.last}" if span.first < span.last else f"{span.first}" for span in absence.tasks)
        by_reason[absence.reason].append(f"/job:{absence.job}/task:{','.join(ranges)}")
    listing = "; ".join(f"{', '.join(jobs)} ({reason})" for reason, jobs in by_reason.items())
    message = f"{summary}. Missing: {listing}." if listing else f"{summary}."
    return Error(code=error_class.code.value[0], message=message, missing=absences)


def in_order(absences: Iterable[Absence]) -> list[Absence]:
    """Sort absences by their first task."""
    return sorted(absences, key=lambda absence: (absence.job, absence.tasks[0].first))
