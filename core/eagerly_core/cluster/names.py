"""Names of tasks and devices, in every spelling that TensorFlow accepts."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from eagerly_core.errors import InvalidArgumentError, InvalidTypeError

MAX_TASK_INDEX = 2**31 - 1

EVALUATOR = "evaluator"
"""The job that TensorFlow runs beside a training cluster. The other tasks need not list it, and do not wait for it."""

_JOB = r"[^/:\s*\x00-\x1f]+"
_NUMBER = r"[0-9]{1,10}|\*"
_FIELD = re.compile(
    rf"job:(?P<job>{_JOB}|\*)|replica:(?P<replica>{_NUMBER})|task:(?P<task>{_NUMBER})"
    rf"|(?:device:(?P<type>[A-Za-z]\w*|\*)|(?P<short_type>(?i:cpu|gpu|tpu)))(?::(?P<index>{_NUMBER}))?"
)


class DeviceName(NamedTuple):
    """A full or partial device name. A field that is None matches anything."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    type: str | None = None
    number: int | None = None

    @staticmethod
    def parse(text: str) -> "DeviceName":
        """Parse a name such as '/job:worker/task:1/device:CPU:0'. Any field may be omitted, or be '*'."""
        if not isinstance(text, str):
            raise InvalidTypeError(f"A task or device is named by a string such as '/job:worker/task:0', not {text!r}.")
        return _parse_device_name(str(text))

    def within(self, outer: "DeviceName") -> "DeviceName":
        """Return this name with its omitted fields taken from the enclosing device scope, `outer`.

        If both names have a job, nothing is inherited, because a task index in the outer job means nothing in another.
        """
        if self.job is not None and outer.job is not None:
            return self
        return DeviceName._make(default if value is None else value for value, default in zip(self, outer, strict=True))

    def matches(self, full: "DeviceName") -> bool:
        """Return whether every field that this name specifies has the same value in `full`."""
        return all(wanted in (None, actual) for wanted, actual in zip(self, full, strict=True))

    def __str__(self) -> str:
        fields = {"job": self.job, "replica": self.replica, "task": self.task}
        if self.type is not None or self.number is not None:
            fields["device"] = f"{self.type or '*'}:{'*' if self.number is None else self.number}"
        return "".join(f"/{field}:{value}" for field, value in fields.items() if value is not None)


@lru_cache(maxsize=65536)
def _parse_device_name(text: str) -> DeviceName:
    values: dict[str, str] = {}
    for field in filter(None, text.split("/")):
        match = _FIELD.fullmatch(field)
        if match is None or any(value and name in values for name, value in match.groupdict().items()):
            raise InvalidArgumentError(
                f"Cannot read {field!r} in the name {text!r}. Write a name like '/job:worker/task:1' "
                "or '/job:worker/task:1/device:CPU:0'."
            )
        values |= {name: value for name, value in match.groupdict().items() if value not in (None, "*")}
    replica, task, index = (int(values[name]) if name in values else None for name in ("replica", "task", "index"))
    device_type = values.get("type") or values.get("short_type")
    return DeviceName(values.get("job"), replica, task, device_type and device_type.upper(), index)


class TaskName(NamedTuple):
    """A task's job, and its index in that job."""

    job: str
    number: int

    @staticmethod
    def parse(text: str) -> "TaskName":
        """Parse a name such as '/job:worker/task:1'. A device in the name is ignored."""
        name = DeviceName.parse(text)
        if name.job is None or name.task is None or name.replica or name.task > MAX_TASK_INDEX:
            raise InvalidArgumentError(f"{text!r} does not name one task. Write it like '/job:worker/task:1'.")
        return TaskName(name.job, name.task)

    def __str__(self) -> str:
        return f"/job:{self.job}/task:{self.number}"


def canonical_task(text: str) -> str:
    """Return a task's name in the form '/job:worker/task:1'. Names are stored and compared only in this form."""
    return str(TaskName.parse(text))


def is_evaluator(task: str) -> bool:
    """Return whether a canonical task name belongs to the job `evaluator`."""
    return task.startswith(f"/job:{EVALUATOR}/")


def check_job_name(job: object) -> str:
    """Return `job` if it is a valid job name, and otherwise raise InvalidArgumentError."""
    if not isinstance(job, str) or not re.fullmatch(_JOB, job):
        raise InvalidArgumentError(f"{job!r} cannot be a job's name. Use a word without '/', ':', '*' or spaces.")
    return job


def tasks_of(jobs: Mapping[str, int]) -> list[str]:
    """Return the names of all tasks in jobs of the given sizes."""
    check_job_sizes(jobs)
    return [str(TaskName(job, index)) for job, size in jobs.items() for index in range(size)]


def check_job_sizes(jobs: Mapping[str, int]) -> None:
    """Raise InvalidArgumentError unless `jobs` maps valid job names to numbers of tasks."""
    if not isinstance(jobs, Mapping) or not all(type(size) is int and size >= 0 for size in jobs.values()):
        raise InvalidArgumentError(
            f"jobs must give the number of tasks in each job, like {{'worker': 2}}, not {jobs!r}."
        )
    for job in jobs:
        check_job_name(job)


def spans(indices: Iterable[int]) -> list[tuple[int, int]]:
    """Group numbers into ranges of consecutive values, and return the first and last value of each range."""
    ranges: list[tuple[int, int]] = []
    for index in sorted(indices):
        first = ranges.pop()[0] if ranges and ranges[-1][1] == index - 1 else index
        ranges.append((first, index))
    return ranges


def fold_numbers(indices: Iterable[int]) -> str:
    """Format numbers as ranges, such as '0-3,7'."""
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans(indices))


def fold_tasks(tasks: Iterable[str]) -> str:
    """Format task names compactly, such as '/job:worker/task:0-3,7'."""
    jobs = defaultdict[str, list[int]](list)
    for job, index in map(TaskName.parse, tasks):
        jobs[job].append(index)
    return ", ".join(f"/job:{job}/task:{fold_numbers(indices)}" for job, indices in sorted(jobs.items()))


def describe_missing(missing: Mapping[str, str]) -> str:
    """Format absent tasks grouped by reason, such as '/job:worker/task:1-2 (never registered); ...'."""
    by_reason = defaultdict[str, list[str]](list)
    for task in sorted(missing, key=TaskName.parse):
        by_reason[missing[task]].append(task)
    return "; ".join(f"{fold_tasks(tasks)} ({reason})" for reason, tasks in by_reason.items())
