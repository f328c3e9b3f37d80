"""The failures that tasks have reported and nobody has read. Each is raised once by `sync`, unless it was read."""

import threading
from collections.abc import Collection

import numpy as np

from eagerly.streams.sites import describe_site, tag_of
from eagerly_core.errors import EagerlyError, InvalidArgumentError, class_for
from eagerly_protos.worker_pb2 import Failure

MAX_KEPT = 10_000
MAX_SHOWN = 5

_lock = threading.Lock()
_unread: dict[int, tuple[Failure, object]] = {}
_read: dict[int, None] = {}  # A report can come after the read, by way of another task.


def report(failure: Failure, stream: object) -> None:
    with _lock:
        if failure.id not in _read and len(_unread) < MAX_KEPT:
            _unread.setdefault(failure.id, (failure, stream))


def read(failure: Failure) -> EagerlyError:
    """The error to raise for it."""
    with _lock:
        _unread.pop(failure.id, None)
        _read[failure.id] = None
        if len(_read) > MAX_KEPT:
            del _read[next(iter(_read))]
    return as_error(failure)


def was_read(failure: Failure) -> bool:
    return failure.id in _read


def has_unread(stream: object) -> bool:
    with _lock:
        return any(reporter is stream for _, reporter in _unread.values())


def read_all(streams: Collection[object], tag: int = 0) -> EagerlyError | None:
    """One error for all that is unread from these streams: the first, with a note of the others.

    With a thread's tag, it leaves those of other threads' ops.
    """
    with _lock:
        found = [
            it for it, stream in _unread.values() if stream in streams and (not tag or tag_of(it.site) in (0, tag))
        ]
    if not found:
        return None
    first, *others = map(read, found)
    if others:
        first.add_note(f"{len(others):,} more failed too:\n" + "\n".join(map(str, others[:MAX_SHOWN])))
    return first


def as_error(failure: Failure) -> EagerlyError:
    site = describe_site(failure.site)
    error_class = _LinAlgError if failure.is_singular else class_for(failure.error.code)
    return error_class(failure.error.message + (site and f"\nThe op was issued here:\n{site}"))


class _LinAlgError(InvalidArgumentError, np.linalg.LinAlgError):
    """Array code catches NumPy's."""
