"""The one point that every op passes.

A custom device may take it, and then issues ops of its own. Else it is recorded into a trace or entered into its task's
stream, and any open tape is told.
"""

import json
from collections.abc import Callable, Collection, Sequence
from sys import _getframe
from types import MethodType
from typing import Any, TypeVar

from eagerly.runtime import caches
from eagerly.runtime.cancellation import cancel_scope_prefix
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
"""The references whose `_handle` is stored, not computed."""

_STACK = operation("stack", axis=0)


class TensorBase:
    """The base class of `Tensor`: all that dispatch knows of one. In a trace, `_handle` may be a symbol.

    It is defined here so that the per-op path can read and write the slot directly. Higher layers call `handle_of`.
    """

    __slots__ = ("__weakref__", "_handle")

    def __init__(self, handle: Any) -> None:
        self._handle = handle


class Plan:
    """What was decided for an operation on operands of certain kinds, in a certain scope."""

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
    """Returns the result's handle or, in a trace, its symbol. Inputs are tensors, Python scalars or array-likes."""
    scope = CURRENT.get()
    tapes = TAPES.get()
    if not (scope.intercepts or tapes):
        return _issue(operation, inputs, scope)
    operands = [resolve(value, scope) for value in inputs]
    if custom_device := scope.custom or _find_custom_device(operands):
        return route(custom_device, operation, operands, scope)
    result = scope.trace.record(operation, operands, scope) if scope.trace else _issue(operation, operands, scope)
    for tape in tapes:
        tape.record(operation, operands, result)
    return result


def resolve(value: Any, scope: Scope) -> Any:
    """What an op in this scope gets for an input: a scalar, a snapshot, a handle, a symbol or a wrapped value."""
    if type(value) in SCALAR_TYPES:
        return value
    handle = value._handle if isinstance(value, TensorBase) else _as_operand(value)
    return scope.trace.symbol_for(value, handle) if scope.trace else handle


def _as_operand(value: Any) -> Any:
    if type(getattr(value, "meta", None)) is TensorMeta:
        return value
    return dispatch(_STACK, *value) if holds_tensors(value) else HostArray(value)


def holds_tensors(value: Any, depth: int = 0) -> bool:
    """Such a list is stacked, since reading each tensor would wait, and would hide it from a trace or a tape."""
    if not isinstance(value, list | tuple) or depth > MAX_DIMENSIONS:
        return depth > 0 and isinstance(value, TensorBase)
    return not set(map(type, value)) <= SCALAR_TYPES and any(holds_tensors(item, depth + 1) for item in value)


def _find_custom_device(operands: Sequence[Any]) -> DeviceHandler | None:
    return next((operand.owner for operand in operands if type(operand) is CustomHandle), None)


def _issue(operation: Operation, inputs: Sequence[Any], scope: Scope) -> Any:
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
        if is_first_copy and operands[0].meta is plan.meta:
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
        instruction[:0] = cancel_scope_prefix([stream])
    stream.entries += instruction
    stream.note_work()
    if plan.is_direct:
        return result
    if plan.reads_shared:  # Its other owner may change it as soon as this returns.
        if result and operation is not DEEP_COPY and plan.meta.spec.is_known and not plan.meta.spec.parts:
            result = _issue(DEEP_COPY, [result], scope)
        drain([stream])
    if plan.is_sync:
        sync_streams([stream], tag)
    if result and plan.needs_shape_fetch:
        fetch_shape(result)
    return result


def fetch_shape(handle: Handle) -> None:
    """Waits for a value whose shape depends on data, and corrects its kind."""
    dtypes_and_shapes = json.loads(fetch(_issue(FETCH_SHAPE, [handle], CURRENT.get().root), None).tobytes())
    specs = tuple([checked_spec(dtype, tuple(shape)) for dtype, shape in dtypes_and_shapes])
    handle.meta = meta_of(Spec(DTYPES["bool"], (), specs) if handle.meta.spec.parts else specs[0], handle.meta.device)


def unpack_tuple(tuple_value: Any) -> list[Any]:
    """The results of an op that has several."""
    return [
        dispatch(
            operation("pick", colocated=True, at=index, shape=spec.shape, dtype=DTYPE_NAMES[spec.dtype]), tuple_value
        )
        for index, spec in enumerate(tuple_value.meta.spec.parts)
    ]


def unshared(handle: Any) -> Any:
    """For what keeps a value, or may pass it on as it is."""
    return dispatch(DEEP_COPY, handle) if handle.meta.is_shared else handle


def binary(operation: Operation, fallback: Callable[[R, Any], R]) -> Callable[[R, Any], R]:
    """A function that does as `general`, which dispatches the operation, in half the time for the commonest case.

    That is two plain tensors with a direct plan. It is the hot path, so it calls no Python and takes no lock: its
    one `extend` is atomic, and if an interrupt comes before `note_work`, the idle flush finds the instruction anyway.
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
    return len(_plans)


def drain(streams: Collection[Stream], query: int = NOTHING_MORE, timeout: float | None = None) -> dict[Stream, Stats]:
    """Waits until these tasks have done all that was issued. Those that are lost are left out of the result."""
    deadline, outcomes = Deadline(timeout), {}
    for stream, waiter in [(stream, stream.request(SYNC, query)) for stream in streams]:
        outcomes[stream] = stream.wait(waiter, "the queued ops", timeout and max(round(deadline.remaining, 1), 0.001))
    return {stream: outcome for stream, outcome in outcomes.items() if isinstance(outcome, Stats)}


def sync_streams(streams: Collection[Stream], tag: int = 0, timeout: float | None = None) -> None:
    """Drains the tasks, and raises if any of them had a failure, or lost work, that nobody has heard of."""
    drain(streams, timeout=timeout)
    for stream in streams:
        if stream.failure and stream.lost_work:
            stream.report_failure(stream.failure)
    if error := failures.read_all(streams, tag):
        raise error


def refuse_symbols(operands: Sequence[Any]) -> None:
    if any(type(operand) not in (Handle, HostArray, *SCALAR_TYPES) for operand in operands):
        raise FailedPreconditionError(
            "This tensor was made while a function was being traced, and has no value. Inside the function, use "
            "eg.cond or xp.where in place of Python's `if`, and eg.while_loop in place of `while`. Return the tensor "
            "in place of reading or storing it."
        )
