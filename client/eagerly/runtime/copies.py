"""Copies of values: from the user's memory to a task, from one task to another, and from a task to the user.

A value's copy on another task is called a *mirror*. The source holds its mirrors for as long as it lives, so a value
crosses to each task only once.

A handle is the client's reference to a value on a task, and a stream is the ordered queue of instructions to one task.
The peer number `CLIENT` denotes this process, which is also a task.
"""

import numpy as np

from eagerly.runtime.handles import Handle, HostArray, TensorMeta, meta_of
from eagerly.runtime.topology import PhysicalDevice, current_topology
from eagerly.streams import failures
from eagerly.streams.stream import Stream
from eagerly_core.execution.programs import CLIENT, RECEIVE, SEND, transfer_cost
from eagerly_core.execution.transfers import INLINE_BYTES
from eagerly_core.interrupts import run_atomically
from eagerly_core.ops.specs import Array
from eagerly_core.transport import io_loop
from eagerly_protos.worker_pb2 import Failure


def ensure_on_device(value: Handle | HostArray, device: PhysicalDevice) -> Handle:
    """Return a handle to the value on the device's task. If a copy is needed, start it without waiting for it."""
    target = device.stream
    if isinstance(value, Handle) and value.stream is target:
        return value
    mirror = find_mirror(value, target)
    if mirror is None:
        target.wait_for_credit()
        mirror = upload(value.array, value.meta, device) if isinstance(value, HostArray) else _transfer(value, device)
        if not value.meta.is_shared:  # Memory that another library shares can change, so its copy is not reused.
            value.mirrors = {**(value.mirrors or {}), target: mirror}
    return mirror


def find_mirror(value: Handle | HostArray, target: Stream) -> Handle | None:
    """Return the value's existing copy on the target task, or None if it has no copy that is still valid."""
    mirror = value.mirrors.get(target) if value.mirrors else None
    # When a connection between workers breaks, the copies issued before then may never have arrived.
    return mirror if mirror is not None and mirror.id >= target.mirrors_valid_from else None


def fetch(handle: Handle, timeout: float | None) -> Array:
    """Wait for a value, and return it as an array that the caller may modify. Raises if the value's op failed."""
    outcome = try_fetch(handle, timeout)
    if isinstance(outcome, Failure):
        raise failures.read(outcome)
    return outcome


async def fetch_async(handle: Handle) -> Array:
    """Like `fetch`, but suspend the calling coroutine instead of blocking its thread."""
    outcome = await handle.stream.request_async(SEND, CLIENT, handle.id)
    if isinstance(outcome, Failure):
        raise failures.read(outcome)
    return np.array(outcome, order="C") if handle.stream.number == CLIENT else np.asarray(outcome)


def try_fetch(handle: Handle, timeout: float | None) -> Array | Failure:
    """Like `fetch`, but return the failure of the value's op instead of raising it. A timeout still raises."""
    outcome = fetch_without_copy(handle, timeout)
    if isinstance(outcome, Failure):
        return outcome
    return np.array(outcome, order="C") if handle.stream.number == CLIENT else outcome


def fetch_without_copy(handle: Handle, timeout: float | None) -> Array | Failure:
    """Like `try_fetch`, but a local value is returned as the local task's own array, which must not be modified."""
    stream = handle.stream
    outcome = stream.wait(stream.request(SEND, CLIENT, handle.id), "a tensor", timeout)
    return outcome if isinstance(outcome, Failure) else np.asarray(outcome)


def upload(array: Array, meta: TensorMeta, device: PhysicalDevice) -> Handle:
    """Start sending an array from this process to a device, and return the handle of the copy."""
    target, cost = device.stream, transfer_cost(meta.spec)
    copy = Handle(meta_of(meta.spec, device), target)
    # The words of an instruction are its code, source location, result id, operand count and operands.
    receive = RECEIVE, 0, copy.id, 2, CLIENT, cost
    transfer_key = 0, copy.id  # The 0 means that the transfer belongs to no function call.
    # An effect is a deferred change. Applying both atomically keeps an interrupt from queueing only one of them.
    run_atomically(target.delivery_effect(transfer_key, array), target.enqueue_effect(receive, cost))
    target.note_work()
    if array.nbytes > INLINE_BYTES:
        io_loop.call_soon(target.flush)
    return copy


def _transfer(handle: Handle, device: PhysicalDevice) -> Handle:
    """Issue a send on the handle's task and a receive on the device's task, and return the handle of the copy."""
    source, target, cost = handle.stream, device.stream, transfer_cost(handle.meta.spec)
    source.wait_for_credit()
    if not source.reaches(target):
        # Device filters separate the tasks, or they belong to different contexts, so relay through the client.
        return _transfer(_transfer(handle, current_topology().local[0]), device)
    copy = Handle(meta_of(handle.meta.spec, device), target)
    # The words are laid out as in `upload`. The copy's id identifies the transfer on both tasks.
    send = SEND, 0, copy.id, 2, target.number, handle.id
    receive = RECEIVE, 0, copy.id, 2, source.number, cost
    run_atomically(source.enqueue_effect(send), target.enqueue_effect(receive, cost))
    source.note_work()
    target.note_work()
    return copy
