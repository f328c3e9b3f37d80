"""The record of the failures that tasks have reported, which ensures that `sync` raises each failure only once.

Ops run asynchronously, so a failure arrives after the call that issued the op has returned. The failure is *unread*
until it has been raised to the user, for example by reading the op's result. `sync` raises only unread failures.
A failure is recorded with its *stream*, the client's queue of instructions for the task that reported it.
"""

from collections import OrderedDict
from collections.abc import Collection

import numpy as np

from eagerly.streams.locations import describe_location, tag_of
from eagerly_core.errors import EagerlyError, InvalidArgumentError, class_for
from eagerly_protos.worker_pb2 import Failure

MAX_RECORDED_FAILURES = 10_000
MAX_LISTED_FAILURES = 5

# Both tables are keyed by the failure's id. `_unread` holds each failure with the stream that reported it.
# Every change to them is a single dict operation, so the I/O thread never waits for a user's thread here.
_unread: dict[int, tuple[Failure, object]] = {}
_read = OrderedDict[int, None]()  # An ordered set. Another task may report a failure again after it was read.


def report(failure: Failure, stream: object) -> None:
    """Record a failure from a stream's task, unless it has been read or `MAX_RECORDED_FAILURES` are unread."""
    if len(_unread) < MAX_RECORDED_FAILURES:
        _unread.setdefault(failure.id, (failure, stream))
        if failure.id in _read:  # Checking after the insertion also catches a concurrent `read`.
            _unread.pop(failure.id, None)


def read(failure: Failure) -> EagerlyError:
    """Mark a failure as read, and return the error to raise for it."""
    _read[failure.id] = None
    _unread.pop(failure.id, None)
    if len(_read) > MAX_RECORDED_FAILURES:
        _read.popitem(last=False)
    return as_error(failure)


def was_read(failure: Failure) -> bool:
    """Return whether the failure has been raised to the user."""
    return failure.id in _read


def has_unread(stream: object) -> bool:
    """Return whether the stream's task has reported a failure that nobody has read."""
    return bool(_unread_from([stream]))


def read_all(streams: Collection[object], tag: int = 0) -> EagerlyError | None:
    """Return one error for all unread failures from these streams: the first, with a note that lists the others.

    Args:
        streams: The streams whose failures to read.
        tag: Identifies the calling thread (see `locations.thread_tag`), so that the failures of ops which other threads
            are waiting for stay unread. With 0, every failure is read.
    """
    unread = [failure for failure in _unread_from(streams) if not tag or tag_of(failure.location) in (0, tag)]
    if not unread:
        return None
    first, *others = map(read, unread)
    if others:
        first.add_note(f"{len(others):,} more failed too:\n" + "\n".join(map(str, others[:MAX_LISTED_FAILURES])))
    return first


def unread_with_tag(tag: int) -> list[Failure]:
    """Return the unread failures of the ops that were issued with this `locations.thread_tag`, on any task."""
    return [failure for failure, _ in list(_unread.values()) if tag_of(failure.location) == tag]


def as_error(failure: Failure) -> EagerlyError:
    """Return the exception for a failure, with the user's line that issued the op. The failure is not marked read."""
    location = describe_location(failure.location)
    error_class = _LinAlgError if failure.is_singular else class_for(failure.error.code)
    return error_class(failure.error.message + (location and f"\nThe op was issued here:\n{location}"))


def _unread_from(streams: Collection[object]) -> list[Failure]:
    return [failure for failure, stream in list(_unread.values()) if stream in streams and not was_read(failure)]


class _LinAlgError(InvalidArgumentError, np.linalg.LinAlgError):
    """The error for a singular matrix. It is also NumPy's LinAlgError, because array code catches that class."""
