"""eagerly's exceptions. There is one class for each gRPC status code.

Each class also inherits from the closest built-in exception, so `except TimeoutError` catches `DeadlineExceededError`.
"""

import difflib
from collections.abc import Iterable, Mapping
from typing import ClassVar

from grpc import StatusCode


class EagerlyError(Exception):
    """The base class of every error that eagerly raises.

    Args:
        message: What went wrong, and how to fix it.
        missing: The tasks that a failed wait was still waiting for, each with the reason.

    Attributes:
        code: The gRPC status code of the class.
        missing: After a failed wait for tasks, maps each absent task's name to the reason. Otherwise it is empty.
    """

    code: ClassVar[StatusCode] = StatusCode.UNKNOWN

    def __init__(self, message: str = "", *, missing: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.missing = dict(missing or {})

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError.__str__ would put the message in quotes.


class CancelledError(EagerlyError, RuntimeError):
    """The operation was cancelled. This is also a `RuntimeError`."""

    code = StatusCode.CANCELLED


class UnknownError(EagerlyError, RuntimeError):
    """An error that fits no other code, such as an exception in user code. This is also a `RuntimeError`."""

    code = StatusCode.UNKNOWN


class InvalidArgumentError(EagerlyError, ValueError):
    """An argument is invalid, regardless of the state of the system. This is also a `ValueError`."""

    code = StatusCode.INVALID_ARGUMENT


class InvalidTypeError(InvalidArgumentError, TypeError):
    """An argument has the wrong type or dtype. This is an `InvalidArgumentError` and a `TypeError`."""


class DeadlineExceededError(EagerlyError, TimeoutError):
    """A wait did not finish before its timeout. This is also a `TimeoutError`."""

    code = StatusCode.DEADLINE_EXCEEDED


class NotFoundError(EagerlyError, KeyError):
    """The named key, variable, file or other object does not exist. This is also a `KeyError`."""

    code = StatusCode.NOT_FOUND


class AlreadyExistsError(EagerlyError, ValueError):
    """The key, variable or other object to be created already exists. This is also a `ValueError`."""

    code = StatusCode.ALREADY_EXISTS


class PermissionDeniedError(EagerlyError, PermissionError):
    """The caller is not allowed to perform the operation. This is also a `PermissionError`."""

    code = StatusCode.PERMISSION_DENIED


class ResourceExhaustedError(EagerlyError, MemoryError):
    """Memory or disk space ran out, or a documented limit was reached. This is also a `MemoryError`."""

    code = StatusCode.RESOURCE_EXHAUSTED


class FailedPreconditionError(EagerlyError, RuntimeError):
    """The system is not in a state that allows the operation. This is also a `RuntimeError`."""

    code = StatusCode.FAILED_PRECONDITION


class AbortedError(EagerlyError, RuntimeError):
    """State that the caller relied on is gone, so the caller must start again. This is also a `RuntimeError`."""

    code = StatusCode.ABORTED


class OutOfRangeError(EagerlyError, IndexError):
    """An index or a number is outside the valid range. This is also an `IndexError`."""

    code = StatusCode.OUT_OF_RANGE


class UnimplementedError(EagerlyError, NotImplementedError):
    """The operation is not supported. This is also a `NotImplementedError`."""

    code = StatusCode.UNIMPLEMENTED


class InternalError(EagerlyError, RuntimeError):
    """Something that the operation needs has failed, such as a task in a barrier. This is also a `RuntimeError`."""

    code = StatusCode.INTERNAL


class UnavailableError(EagerlyError, ConnectionError):
    """A task or the coordinator cannot be reached. This is also a `ConnectionError`."""

    code = StatusCode.UNAVAILABLE


class DataLossError(EagerlyError, OSError):
    """Stored data is damaged. This is also an `OSError`."""

    code = StatusCode.DATA_LOSS


class UnauthenticatedError(EagerlyError, PermissionError):
    """The token is missing or wrong. This is also a `PermissionError`."""

    code = StatusCode.UNAUTHENTICATED


# The classes by numeric code. The value of a `StatusCode` is a pair of its number and its name.
_CLASSES = {error_class.code.value[0]: error_class for error_class in EagerlyError.__subclasses__()}

for _class in (EagerlyError, *_CLASSES.values()):
    _class.__module__ = "eagerly.errors"  # Tracebacks then show the class's public name.


def class_for(code: int) -> type[EagerlyError]:
    """Return the exception class for a numeric gRPC status code."""
    return _CLASSES.get(code, UnknownError)


def class_like(error: BaseException, default: type[EagerlyError]) -> type[EagerlyError]:
    """Return the eagerly class that corresponds to an exception from an op's code, or `default` if none does."""
    if isinstance(error, EagerlyError):
        return type(error)
    if isinstance(error, MemoryError):
        return ResourceExhaustedError
    if isinstance(error, IndexError | OverflowError):
        return OutOfRangeError
    return InvalidArgumentError if isinstance(error, ValueError | TypeError) else default


def copy(error: EagerlyError) -> EagerlyError:
    """Return a copy of an error without its traceback. Raising one stored error repeatedly would grow its traceback."""
    return type(error)(str(error), missing=error.missing)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the choice closest to `word`, or an empty string if none is close."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
