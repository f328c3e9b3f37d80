"""Converts exceptions to and from the protobuf `Error` message.

An error from a failed wait, such as a barrier's, has a mapping called `missing`. It gives the name of each task that
did not arrive, and the reason.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from eagerly_core.cluster.names import TaskName, spans
from eagerly_core.errors import EagerlyError, class_for
from eagerly_protos.errors_pb2 import Absence, Error, Span

MAX_MESSAGE_CHARACTERS = 1_000_000


def encode_error(error: EagerlyError) -> Error:
    """Return an error as a message. Its text may quote a user's input, so it is cut short and made valid UTF-8."""
    text = str(error)[:MAX_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode()
    code_number, _code_name = error.code.value
    return Error(code=code_number, message=text, missing=encode_missing(error.missing))


def decode_error(message: Error) -> EagerlyError:
    """Return the exception that an `Error` message describes."""
    return class_for(message.code)(message.message, missing=decode_missing(message.missing))


def encode_missing(missing: Mapping[str, str]) -> list[Absence]:
    """Group missing tasks by job and reason into index ranges, so that thousands of tasks take a few bytes."""
    groups = defaultdict[tuple[str, str], list[int]](list)
    for task, reason in missing.items():
        job, index = TaskName.parse(task)
        groups[job, reason].append(index)
    return [
        Absence(reason=reason, job=job, tasks=[Span(first=first, last=last) for first, last in spans(indices)])
        for (job, reason), indices in groups.items()
    ]


def decode_missing(absences: Iterable[Absence]) -> dict[str, str]:
    """Expand the result of `encode_missing` back to a reason for each task name."""
    return {
        str(TaskName(absence.job, index)): absence.reason
        for absence in absences
        for span in absence.tasks
        for index in range(span.first, span.last + 1)
    }
