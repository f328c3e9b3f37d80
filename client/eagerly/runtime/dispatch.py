"""Dispatch: the function that every op passes through on its way to a task.

`dispatch` has three layers. If the op is placed on a custom device or has an operand on one, that device handles it by
issuing ordinary ops. Otherwise the op is recorded in the current trace, if there is one, or appended to the instruction
stream of its task. Finally, each open gradient tape records it.

Inferring an op's result and choosing its device cost far more than appending an instruction. Those decisions depend
only on the operation, the scope and each operand's dtype, shape and device, so they are made once and cached as a
`Plan`. An op is asynchronous: the client picks the result's id itself, and returns a handle before the op has run.

In a trace, a *symbol* takes the place of a handle. It has a dtype and a shape, but no value.
"""

import json
from collections.abc import Callable, Collection, Sequence
from sys import _getframe
from types import MethodType
from typing import Any, TypeVar

from eagerly.runtime import caches
from eagerly.runtime.cancellation import token_instruction
from eagerly.runtime.copies import ensure_on_device, fetch, find_mirror
from eagerly.runtime.handles import CustomHandle, Handle, HostArray, TensorMeta, meta_of
from eagerly.runtime.operations import COPY, DEEP_COPY, FETCH_SHAPE, Operation, operation
from eagerly.runtime.placement import choose_device
from eagerly.runtime.state import CURRENT, TAPES, DeviceHandler, Scope, route
from eagerly.runtime.topology import topology_of
from eagerly.streams import failures
from eagerly.streams.buffer import BufferEntry
from eagerly.streams.locations import LOCATION_BASES, caller_location, thread_tag
from eagerly.streams.stream import Stream, next_id
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError
from eagerly_core.execution.programs import NOTHING_MORE, SYNC, checked_literal
from eagerly_core.ops.op import EffectKind
from eagerly_core.ops.specs import DTYPE_NAMES, DTYPES, MAX_DIMENSIONS, SCALAR_TYPES, Spec, checked_spec
from eagerly_core.waiting import Deadline
from eagerly_protos.worker_pb2 import Stats

R = TypeVar("R", bound="TensorBase")

MAX_PLANS = 10_000

PLAIN_TYPES: set[type] = set()
"""The tensor classes whose `_handle` is a stored slot, and not a computed property. `binary` relies on this."""

_STACK = operation("stack", axis=0)


class TensorBase:
    """The base class of `Tensor`: all that dispatch knows of one. In a trace, `_handle` may be a symbol.

    It is defined here so that the per-op path can read and write the slot directly. Higher layers call `handle_of`.
    """

    __slots__ = ("__weakref__", "_handle")

    def __init__(self, handle: Any) -> None:
        self._handle = handle


class Plan:
    """The cached decisions for one operation, in one scope, on operands with particular `TensorMeta`s.

    Attributes:
        definition: The id under which the operation is defined on its task.
        device: The device that runs the op.
        stream: The stream of that device's task.
        meta: The dtype, shape and device of the result.
        has_result: Whether the op produces a value.
        is_sync: Whether the context has `sync=True`, so that dispatch waits for the op.
        needs_copies: Whether an operand must first be copied to the op's task.
        needs_shape_fetch: Whether the result's shape depends on data, so that dispatch must wait for the shape.
        reads_shared: Whether an operand shares its memory with another library.
        is_direct: Whether none of the four flags above is set, so that appending the instruction is all there is to do.
    """

    __slots__ = (
        "definition",
        "device",
        "has_result",
        "is_direct",
        "is_sync",
        "meta",
        "needs_copies",
        "needs_shape_fetch",
        "reads_shared",
        "stream",
    )

    def __init__(self, operation: Operation, scope: Scope, operands: Sequence[Any]) -> None:
        metas = [operand.meta for operand in operands if type(operand) not in SCALAR_TYPES]
        refuse_symbols(operands)
        spec = operation.infer(operands)
        topology = topology_of(scope)
        self.device = choose_device(operation, metas, scope.request, topology)
        self.stream = self.device.stream
        self.meta = meta_of(spec, self.device, operation.returns_resource)
        self.has_result = operation.op.has_result
        self.is_sync = (self.device.topology or topology).is_sync
        inputs_to_copy: list[TensorMeta] = [
            meta for meta in metas if meta.device is None or meta.device.stream is not self.stream
        ]
        self.needs_copies = bool(inputs_to_copy)
        self.needs_shape_fetch = not spec.is_known and operation is not FETCH_SHAPE
        self.reads_shared = any(meta.is_shared for meta in metas)
        self.is_direct = not (self.needs_copies or self.is_sync or self.needs_shape_fetch or self.reads_shared)
        if topology.is_explicit and operation is not COPY:
            for meta in inputs_to_copy:
                if meta.device is not None:
                    raise InvalidArgumentError(
                        f"{operation.op.name} runs on {self.device.name}, but an input is on {meta.device.name}, and "
                        "this context has placement='explicit'. Copy the input first, with .to_device()."
                    )
        self.definition = self.stream.define(operation.definition(operands, spec, self.device, topology))


_plans: caches.Cache[tuple[Any, ...], Plan] = caches.Cache(MAX_PLANS)


def dispatch(operation: Operation, *inputs: Any) -> Any:
    """Issue an op, and return the handle of its result or, in a trace, its symbol.

    Args:
        operation: The op with its attributes.
        *inputs: Tensors, handles, Python scalars or array-likes.
    """
    scope = CURRENT.get()
    tapes = TAPES.get()
    if not (scope.intercepts or tapes):
        return _issue(operation, inputs, scope)
    operands = [resolve(value, scope) for value in inputs]
    if custom_device := scope.custom_device or _find_custom_device(operands):
        return route(custom_device, operation, operands, scope)
    result = scope.trace.record(operation, operands, scope) if scope.trace else _issue(operation, operands, scope)
    for tape in tapes:
        tape.record(operation, operands, result)
    return result


def resolve(value: Any, scope: Scope) -> Any:
    """Convert an op's input to an operand: a Python scalar, `HostArray`, `Handle`, `CustomHandle` or symbol."""
    if type(value) in SCALAR_TYPES:
        return value
    handle = value._handle if isinstance(value, TensorBase) else _as_operand(value)
    return scope.trace.symbol_for(value, handle) if scope.trace else handle


def _as_operand(value: Any) -> Any:
    """Convert an input that is neither a tensor nor a scalar. A value that is already an operand is unchanged."""
    if type(getattr(value, "meta", None)) is TensorMeta:
        return value
    return dispatch(_STACK, *value) if holds_tensors(value) else HostArray(value)


def holds_tensors(value: Any, depth: int = 0) -> bool:
    """Return whether the value is a list or tuple that contains a tensor at any depth.

    Such a list is converted with a stack op. Converting it with NumPy would wait for each tensor, and would hide the
    tensors from a trace or a tape.
    """
    if not isinstance(value, list | tuple) or depth > MAX_DIMENSIONS:
        return depth > 0 and isinstance(value, TensorBase)
    return not set(map(type, value)) <= SCALAR_TYPES and any(holds_tensors(item, depth + 1) for item in value)


def _find_custom_device(operands: Sequence[Any]) -> DeviceHandler | None:
    """Return the device of the first operand that is on a custom device, or None."""
    return next((operand.owner for operand in operands if type(operand) is CustomHandle), None)


def _issue(operation: Operation, inputs: Sequence[Any], scope: Scope) -> Any:
    """Append an op to its task's stream, and return the result's handle, or None if the op has no result."""
    signature: list[Any] = [operation, scope]
    operands = []
    for operand in inputs:
        if isinstance(operand, TensorBase):
            operand = operand._handle
            signature.append(operand.meta)
        elif type(operand) in SCALAR_TYPES:
            signature.append(type(operand))
        else:
            operand = _as_operand(operand)
            signature.append(operand.meta)
        operands.append(operand)
    key = tuple(signature)
    plan = _plans.get(key)
    if plan is None:
        if custom_device := _find_custom_device(operands):
            return route(custom_device, operation, operands, scope)
        epoch = caches.epoch()
        plan = _plans.keep(key, Plan(operation, scope, operands), epoch)
    stream, tag = plan.stream, thread_tag() if plan.is_sync else 0
    if plan.needs_copies:
        is_first_copy = operation is COPY and not plan.reads_shared and find_mirror(operands[0], stream) is None
        operands = [
            operand if type(operand) in SCALAR_TYPES else ensure_on_device(operand, plan.device) for operand in operands
        ]
        if is_first_copy and operands[0].meta is plan.meta:  # The new mirror is already the result of the COPY op.
            if plan.is_sync:
                sync_streams([stream], tag)
            return operands[0]
    stream.wait_for_credit()
    result = Handle(plan.meta, stream) if plan.has_result else None
    instruction: list[BufferEntry] = [
        plan.definition.id,
        caller_location(2) | tag,
        result.id if result else 0,
        len(operands),
    ]
    for operand in operands:
        instruction.append(operand.id if type(operand) is Handle else (checked_literal(operand),))
    if operation.op.effect_kind is EffectKind.BLOCKING:
        instruction[:0] = token_instruction([stream])
    stream.entries += instruction
    stream.note_work()
    if plan.is_direct:
        return result
    if plan.reads_shared:
        # The other library may change the operand's memory as soon as this function returns. So the op must finish
        # first, and its result must not be a view of that memory.
        if result and operation is not DEEP_COPY and plan.meta.spec.is_known and not plan.meta.spec.parts:
            result = _issue(DEEP_COPY, [result], scope)
        drain([stream])
    if plan.is_sync:
        sync_streams([stream], tag)
    if result and plan.needs_shape_fetch:
        fetch_shape(result)
    return result


def fetch_shape(handle: Handle) -> None:
    """Wait for a value whose shape depends on data, and store the actual shape in the handle's `meta`."""
    dtypes_and_shapes = json.loads(fetch(_issue(FETCH_SHAPE, [handle], CURRENT.get().root), None).tobytes())
    specs = tuple([checked_spec(dtype, tuple(shape)) for dtype, shape in dtypes_and_shapes])
    handle.meta = meta_of(Spec(DTYPES["bool"], (), specs) if handle.meta.spec.parts else specs[0], handle.meta.device)


def unpack_tuple(tuple_value: Any) -> list[Any]:
    """Return one handle or symbol for each element of the tuple that an op with several results produced."""
    return [
        dispatch(
            operation("pick", colocated=True, at=index, shape=spec.shape, dtype=DTYPE_NAMES[spec.dtype]), tuple_value
        )
        for index, spec in enumerate(tuple_value.meta.spec.parts)
    ]


def unshared(handle: Any) -> Any:
    """Return the handle, or a deep copy if another library shares its memory. Use this before storing a value."""
    return dispatch(DEEP_COPY, handle) if handle.meta.is_shared else handle


def binary(operation: Operation, fallback: Callable[[R, Any], R]) -> Callable[[R, Any], R]:
    """Return a function that behaves like `fallback`, but takes half the time in the most common case.

    The common case is two tensors of one of the `PLAIN_TYPES`, whose plan is cached and direct. The code for it repeats
    `_issue` and `Handle.__init__` inline, so that it calls no Python function and takes no lock. Its one `extend` is
    atomic. If an interrupt comes before `note_work`, the stream's periodic flush still sends the instruction.

    Args:
        operation: The binary op.
        fallback: Dispatches the operation in the ordinary way. It handles every other case.
    """
    current_scope, open_tapes, find_plan, find_base, new = (
        CURRENT.get,
        TAPES.get,
        _plans.get,
        LOCATION_BASES.get,
        object.__new__,
    )

    def apply(x: R, y: Any) -> R:
        if type(x) is type(y) and type(x) in PLAIN_TYPES:
            left, right = x._handle, y._handle
            plan = find_plan((operation, current_scope(), left.meta, right.meta))
            if plan is not None and plan.is_direct and not open_tapes():
                stream, frame = plan.stream, _getframe(1)
                base = find_base(id(frame.f_code))
                if base and len(stream.entries) < stream.flush_at:
                    result = new(type(x))
                    handle = result._handle = new(Handle)
                    result_id = handle.id = next_id()
                    handle.__del__ = MethodType(stream.release, -result_id)
                    handle.meta, handle.stream, handle.mirrors = plan.meta, stream, None
                    stream.entries.extend((plan.definition.id, base + frame.f_lasti, result_id, 2, left.id, right.id))
                    stream.has_unsynced_work = True
                    if not stream.is_busy:
                        stream.note_work()
                    return result
        return fallback(x, y)

    return apply


def count_plans() -> int:
    """Return the number of cached plans."""
    return len(_plans)


def drain(streams: Collection[Stream], query: int = NOTHING_MORE, timeout: float | None = None) -> dict[Stream, Stats]:
    """Wait until tasks have finished everything that was issued to them. Failed ops are not raised.

    Args:
        streams: The streams of the tasks.
        query: What each task should also do or report, such as `programs.SIZES`.
        timeout: Seconds to wait in total, or None for no limit.

    Returns:
        The reply of each task. Tasks that are lost are left out.
    """
    deadline, outcomes = Deadline(timeout), {}
    for stream, waiter in [(stream, stream.request(SYNC, query)) for stream in streams]:
        outcomes[stream] = stream.wait(waiter, "the queued ops", timeout and max(round(deadline.remaining, 1), 0.001))
    return {stream: outcome for stream, outcome in outcomes.items() if isinstance(outcome, Stats)}


def sync_streams(streams: Collection[Stream], tag: int = 0, timeout: float | None = None) -> None:
    """Drain the streams, and raise if an op failed or work was lost, unless that failure was raised before.

    Args:
        streams: The streams to wait for.
        tag: A `thread_tag()`, to ignore the failures of other threads' ops, or 0 to raise any failure.
        timeout: Seconds to wait in total, or None for no limit.
    """
    drain(streams, timeout=timeout)
    for stream in streams:
        if stream.failure and stream.lost_work:
            stream.report_failure(stream.failure)
    if error := failures.read_all(streams, tag):
        raise error


def refuse_symbols(operands: Sequence[Any]) -> None:
    """Raise FailedPreconditionError if an operand is a symbol from a trace, which has no value."""
    if any(type(operand) not in (Handle, HostArray, *SCALAR_TYPES) for operand in operands):
        raise FailedPreconditionError(
            "This tensor was made while a function was being traced, and has no value. Inside the function, use "
            "eg.cond or xp.where instead of Python's `if`, and eg.while_loop instead of `while`. Return the tensor "
            "instead of reading or storing it."
        )
