# cython: boundscheck=False, wraparound=False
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
from collections.abc import Collection, Sequence
from typing import Any

from eagerly.runtime import caches
from eagerly.runtime.cancellation import token_instruction
from eagerly.runtime.copies import ensure_on_device, fetch, find_mirror
from eagerly.runtime.handles import CustomHandle, Handle, HostArray, TensorMeta, meta_of
from eagerly.runtime.operations import COPY, DEEP_COPY, FETCH_SHAPE, Operation, operation
from eagerly.runtime.placement import choose_device
from eagerly.runtime.state import CURRENT, TAPES, DeviceHandler, Scope, route
from eagerly.runtime.topology import topology_of
from eagerly.streams import failures, locations
from eagerly.streams.stream import Stream
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError
from eagerly_core.execution import programs
from eagerly_core.execution.programs import NOTHING_MORE, SYNC
from eagerly_core.ops.op import EffectKind
from eagerly_core.ops.specs import DTYPE_NAMES, DTYPES, MAX_DIMENSIONS, SCALAR_TYPES, Spec, checked_spec
from eagerly_core.waiting import Deadline
from eagerly_protos.worker_pb2 import Stats

MAX_PLANS = 10_000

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
        is_cancellable: Whether the op may wait, so that the open cancellation tokens apply to it.
        is_sync: Whether the context has `sync=True`, so that dispatch waits for the op.
        needs_copies: Whether an operand must first be copied to the op's task.
        needs_shape_fetch: Whether the result's shape depends on data, so that dispatch must wait for the shape.
        reads_shared: Whether an operand shares its memory with another library.
        is_direct: Whether none of the four flags above is set, so that appending the instruction is all there is to do.
    """

    __slots__ = (
        "_operation",
        "_scope",
        "_signature",
        "definition",
        "device",
        "has_result",
        "is_cancellable",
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
        self._operation, self._scope = operation, scope
        self._signature = [_signature_of(operand) for operand in operands]
        spec = operation.infer(operands)
        topology = topology_of(scope)
        self.device = choose_device(operation, metas, scope.request, topology)
        self.stream = self.device.stream
        self.meta = meta_of(spec, self.device, operation.returns_resource)
        self.has_result = operation.op.has_result
        self.is_cancellable = operation.op.effect_kind is EffectKind.BLOCKING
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

    def applies_to(self, operation: Operation, scope: Scope, operands: list[Any]) -> bool:
        """Return whether the plan was made for this operation and scope, and for operands like these."""
        if operation is not self._operation or scope is not self._scope or len(operands) != len(self._signature):
            return False
        for position in range(len(operands)):  # noqa: SIM110
            if _signature_of(operands[position]) is not self._signature[position]:
                return False
        return True


_plans: caches.Cache[int, Plan] = caches.Cache(MAX_PLANS)
"""The plans, by a hash of what they apply to. Building a tuple as the key would add a fifth to the cost of an op."""

_DIGEST_MASK = (1 << 54) - 1  # This keeps the hash within a C integer.

# Compiled, these are C variables, which saves look-ups in every op.
_find_plan, _current_scope, _open_tapes = _plans.get, CURRENT.get, TAPES.get


def dispatch(operation: Operation, *inputs: Any) -> Any:
    """Issue an op, and return the handle of its result or, in a trace, its symbol.

    Args:
        operation: The op with its attributes.
        *inputs: Tensors, handles, Python scalars or array-likes.
    """
    return dispatch_tuple(operation, inputs)


def dispatch_tuple(operation: Operation, inputs: tuple[Any, ...]) -> Any:
    """Do the work of `dispatch`. Compiled modules can call this as a C function, which cannot take `*inputs`."""
    scope, tapes = _current_scope(), _open_tapes()
    if not (tapes or scope.intercepts):
        return _issue(operation, inputs, scope)
    operands = tuple([resolve(value, scope) for value in inputs])
    if custom_device := scope.custom_device or _find_custom_device(operands):
        return route(custom_device, operation, operands, scope)
    result = scope.trace.record(operation, operands, scope) if scope.trace else _issue(operation, operands, scope)
    for tape in tapes:
        tape.record(operation, operands, result)
    return result


def resolve(value: Any, scope: Scope) -> Any:
    """Convert an op's input to an operand: a Python scalar, `HostArray`, `Handle`, `CustomHandle` or symbol."""
    operand = _operand_of(value)
    return operand if scope.trace is None or _is_scalar(operand) else scope.trace.symbol_for(value, operand)


def _operand_of(value: Any) -> Any:
    """Convert an op's input to an operand, as `resolve` does outside a trace. An operand is returned unchanged."""
    if isinstance(value, TensorBase):
        tensor = value
        # Compiled, the first read is of a C field. That is None in a view or variable, whose `_handle` is a property.
        handle = tensor._handle
        return value._handle if handle is None else handle
    if type(value) is Handle or _is_scalar(value) or type(getattr(value, "meta", None)) is TensorMeta:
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
    for operand in operands:
        if type(operand) is CustomHandle:
            return operand.owner
    return None


def _issue(operation: Operation, inputs: tuple[Any, ...], scope: Scope) -> Any:
    """Append an op to its task's stream, and return the result's handle, or None if the op has no result."""
    count = len(inputs)
    operands: list[Any] = [None] * count
    digest = hash(operation) ^ hash(scope) >> 1
    for position in range(count):
        operand = operands[position] = _operand_of(inputs[position])
        digest = (digest & _DIGEST_MASK) * 127 + hash(_signature_of(operand))
    plan = _find_plan(digest)
    if plan is None or not plan.applies_to(operation, scope, operands):
        if custom_device := _find_custom_device(operands):
            return route(custom_device, operation, operands, scope)
        epoch = caches.epoch()
        plan = _plans.keep(digest, Plan(operation, scope, operands), epoch)
    if plan.is_direct:
        return _append_instruction(plan, operands, 0)
    return _issue_with_extra_steps(operation, plan, operands, scope)


def _append_instruction(plan: Plan, operands: list[Any], tag: int) -> Any:
    """Append the instruction for a plan, whose operands are all on its task, and return the result's handle or None."""
    stream, count = plan.stream, len(operands)
    if len(stream.entries) >= stream.flush_at:
        stream.wait_for_credit()
    result, result_id = None, 0
    if plan.has_result:
        result = Handle.__new__(Handle)
        result.initialise(plan.meta, stream)
        result_id = result.id
    code, location = plan.definition.id, locations.caller_location() | tag
    # Each branch appends the whole instruction in one step. The first two save building a list.
    if count == 1 and not plan.is_cancellable:
        first = _entry_for(operands[0])
        stream.entries.extend((code, location, result_id, 1, first))
    elif count == 2 and not plan.is_cancellable:
        first, second = _entry_for(operands[0]), _entry_for(operands[1])
        stream.entries.extend((code, location, result_id, 2, first, second))
    else:
        instruction = [code, location, result_id, count]
        for operand in operands:
            instruction.append(_entry_for(operand))
        if plan.is_cancellable:
            instruction[:0] = token_instruction([stream])
        stream.entries.extend(instruction)
    if not (stream.is_busy and stream.has_unsynced_work):
        stream.note_work()
    return result


def _entry_for(operand: Any) -> Any:
    """Return the buffer entry that stands for a handle or a Python scalar in an instruction."""
    if type(operand) is not Handle:
        return (programs.checked_literal(operand),)
    handle = operand
    return handle.id


def _signature_of(operand: Any) -> Any:
    """Return all that a plan depends on in an operand: the type of a Python scalar, or else its `TensorMeta`."""
    if type(operand) is Handle:
        handle = operand
        return handle.meta
    return type(operand) if _is_scalar(operand) else operand.meta


def _is_scalar(value: Any) -> bool:
    return type(value) is int or type(value) is float or type(value) is bool or type(value) is complex


def _issue_with_extra_steps(operation: Operation, plan: Plan, operands: list[Any], scope: Scope) -> Any:
    """Issue an op whose plan is not direct: copy its operands first, or wait for it afterwards."""
    stream, tag = plan.stream, locations.thread_tag() if plan.is_sync else 0
    if plan.needs_copies:
        is_first_copy = operation is COPY and not plan.reads_shared and find_mirror(operands[0], stream) is None
        operands = [
            operand if type(operand) in SCALAR_TYPES else ensure_on_device(operand, plan.device) for operand in operands
        ]
        if is_first_copy and operands[0].meta is plan.meta:  # The new mirror is already the result of the COPY op.
            if plan.is_sync:
                sync_streams([stream], tag)
            return operands[0]
    result = _append_instruction(plan, operands, tag)
    if plan.reads_shared:
        # The other library may change the operand's memory as soon as this function returns. So the op must finish
        # first, and its result must not be a view of that memory.
        if result and operation is not DEEP_COPY and plan.meta.spec.is_known and not plan.meta.spec.parts:
            result = _issue(DEEP_COPY, (result,), scope)
        drain([stream])
    if plan.is_sync:
        sync_streams([stream], tag)
    if result and plan.needs_shape_fetch:
        fetch_shape(result)
    return result


def fetch_shape(handle: Handle) -> None:
    """Wait for a value whose shape depends on data, and store the actual shape in the handle's `meta`."""
    dtypes_and_shapes = json.loads(fetch(_issue(FETCH_SHAPE, (handle,), CURRENT.get().root), None).tobytes())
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
