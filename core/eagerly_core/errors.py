"""One exception class for each gRPC status code. Each is also the built-in that a caller would think of."""

import difflib
from collections.abc import Iterable, Mapping
from typing import ClassVar

from grpc import StatusCode


class EagerlyError(Exception):
    """The base of every error that eagerly raises.

    `code` is the gRPC status code. After a failed wait for tasks, `missing` gives each absent task's reason.
    """

    code: ClassVar[StatusCode] = StatusCode.UNKNOWN

    def __init__(self, message: str = "", *, missing: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.missing = dict(missing or {})

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put it in quotes.


class CancelledError(EagerlyError, RuntimeError):
    """Somebody cancelled the operation."""

    code = StatusCode.CANCELLED


class UnknownError(EagerlyError, RuntimeError):
    """An error that no other code describes, such as a task's own exception."""

    code = StatusCode.UNKNOWN


class InvalidArgumentError(EagerlyError, ValueError):
    """The request is wrong whatever the state of the system."""

    code = StatusCode.INVALID_ARGUMENT


class InvalidTypeError(InvalidArgumentError, TypeError):
    """An argument has the wrong type or dtype."""


class DeadlineExceededError(EagerlyError, TimeoutError):
    """A wait ran out of time."""

    code = StatusCode.DEADLINE_EXCEEDED


class NotFoundError(EagerlyError, KeyError):
    """What was named does not exist."""

    code = StatusCode.NOT_FOUND


class AlreadyExistsError(EagerlyError, ValueError):
    """What was to be made exists already."""

    code = StatusCode.ALREADY_EXISTS


class PermissionDeniedError(EagerlyError, PermissionError):
    """The caller may not do this."""

    code = StatusCode.PERMISSION_DENIED


class ResourceExhaustedError(EagerlyError, MemoryError):
    """Memory or disk ran out, or a stated limit was reached."""

    code = StatusCode.RESOURCE_EXHAUSTED


class FailedPreconditionError(EagerlyError, RuntimeError):
    """The system is not in a state that allows this."""

    code = StatusCode.FAILED_PRECONDITION


class AbortedError(EagerlyError, RuntimeError):
    """The state that the caller relied on is gone, so it must start again."""

    code = StatusCode.ABORTED


class OutOfRangeError(EagerlyError, IndexError):
    """An index or a number is past the valid range."""

    code = StatusCode.OUT_OF_RANGE


class UnimplementedError(EagerlyError, NotImplementedError):
    """The operation is not supported."""

    code = StatusCode.UNIMPLEMENTED


class InternalError(EagerlyError, RuntimeError):
    """Something that the operation depended on broke, such as a barrier's participant."""

    code = StatusCode.INTERNAL


class UnavailableError(EagerlyError, ConnectionError):
    """A task or the coordinator cannot be reached."""

    code = StatusCode.UNAVAILABLE


class DataLossError(EagerlyError, OSError):
    """Stored data is damaged."""

    code = StatusCode.DATA_LOSS


class UnauthenticatedError(EagerlyError, PermissionError):
    """The token is missing or wrong."""

    code = StatusCode.UNAUTHENTICATED


_CLASSES = {error_class.code.value[0]: error_class for error_class in EagerlyError.__subclasses__()}

for _class in (EagerlyError, *_CLASSES.values()):
    _class.__module__ = "eagerly.errors"  # Tracebacks show the name by which to catch it.


def class_for(code: int) -> type[EagerlyError]:
    """The exception class for the number of a gRPC status code."""
    return _CLASSES.get(code, UnknownError)


def class_like(error: BaseException, default: type[EagerlyError]) -> type[EagerlyError]:
    """Our class for an exception from a kernel."""
    if isinstance(error, EagerlyError):
        return type(error)
    if isinstance(error, MemoryError):
        return ResourceExhaustedError
    if isinstance(error, IndexError | OverflowError):
        return OutOfRangeError
    return InvalidArgumentError if isinstance(error, ValueError | TypeError) else default


def copy(error: EagerlyError) -> EagerlyError:
    """For an error that is raised many times: each raise needs a traceback of its own."""
    return type(error)(str(error), missing=error.missing)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, to end a message with, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
