"""Values on the move: up from the user, between tasks, and back. A copy is kept as a mirror of its source."""

import numpy as np

from eagerly.runtime.handles import Handle, Snapshot, kind_of
from eagerly.runtime.topology import Place, current_topology
from eagerly.streams import failures
from eagerly.streams.local import LocalStream
from eagerly.streams.stream import LOCK, enter
from eagerly_core.execution.programs import CLIENT, RECEIVE, SEND, transfer_weight
from eagerly_core.ops.specs import Array
from eagerly_protos.worker_pb2 import Failure


def bring(value: Handle | Snapshot, place: Place) -> Handle:
    """A handle to the value on that device's task. It does not wait for the copy."""
    target = place.stream
    if isinstance(value, Handle) and value.stream is target:
        return value
    mirrors = value.mirrors = value.mirrors or {}
    mirror = mirrors.get(target)
    if mirror is None or mirror.id < target.mirrors_valid_from:
        target.wait_for_room()
        mirror = mirrors[target] = _upload(value, place) if isinstance(value, Snapshot) else _move(value, place)
    return mirror


def fetch(handle: Handle, timeout: float | None) -> Array:
    """The value, as an array that is the caller's own."""
    outcome = try_fetch(handle, timeout)
    if isinstance(outcome, Failure):
        raise failures.read(outcome)
    return outcome


def try_fetch(handle: Handle, timeout: float | None) -> Array | Failure:
    stream = handle.stream
    outcome = stream.wait(stream.request(SEND, CLIENT, handle.id), "a tensor", timeout)
    if isinstance(outcome, Failure):
        return outcome
    return np.array(outcome, order="C") if isinstance(stream, LocalStream) else np.asarray(outcome)


def _upload(snapshot: Snapshot, place: Place) -> Handle:
    target, weight = place.stream, transfer_weight(snapshot.kind.spec)
    copy = Handle(kind_of(snapshot.kind.spec, place), target)
    with LOCK:
        target.post((0, copy.id), snapshot.array)
        target.weigh(weight)
        enter([target], [(RECEIVE, 0, copy.id, 2, CLIENT, weight)])
    return copy


def _move(handle: Handle, place: Place) -> Handle:
    source, target, weight = handle.stream, place.stream, transfer_weight(handle.kind.spec)
    source.wait_for_room()
    if not source.reaches(target):  # Filters keep them apart, or they belong to two contexts.
        return _move(_move(handle, current_topology().local[0]), place)
    with LOCK:
        copy = Handle(kind_of(handle.kind.spec, place), target)
        target.weigh(weight)
        enter(
            [source, target],
            [
                (SEND, 0, copy.id, 2, target.number, handle.id),
                (RECEIVE, 0, copy.id, 2, source.number, weight),
            ],
        )
    return copy
