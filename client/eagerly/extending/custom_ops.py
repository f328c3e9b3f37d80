"""`@op`: a NumPy kernel with its shape rule."""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from eagerly.runtime import caches
from eagerly.runtime.dispatch import dispatch, unpack_tuple
from eagerly.runtime.operations import MAX_OPERATIONS, Operation
from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import integer
from eagerly_core.errors import InvalidTypeError
from eagerly_core.execution.programs import pack_attributes, unpack_attributes
from eagerly_core.interrupts import reraise_interrupt
from eagerly_core.ops import dtypes, python, shapes
from eagerly_core.ops.op import Op
from eagerly_core.ops.specs import UNKNOWN, DType, Operand, Shape

KernelFunction = Callable[..., Any]


class CustomOp:
    def __init__(self, kernel: KernelFunction, shape: Callable[..., Any] | None, dtype: Any) -> None:
        functools.update_wrapper(self, kernel, updated=())
        self._defaults = kernel.__kwdefaults__ or {} if inspect.isfunction(kernel) else {}
        name = f"{kernel.__module__}:{kernel.__name__}#{_fingerprint(kernel)}"
        if name in python.CUSTOM_OPS:  # Its globals or its rules may be new, as in a notebook.
            caches.clear_all()
        self._op = python.define(
            name, kernel, self._shape_rule(shape) if shape else shapes.broadcast, _dtype_rule(dtype)
        )

    def __call__(self, *operands: Any, **attributes: Any) -> Any:
        try:
            packed = pack_attributes(
                {name: value.item() if isinstance(value, np.generic) else value for name, value in attributes.items()}
            )
        except (TypeError, ValueError) as error:
            reraise_interrupt(error)
            raise InvalidTypeError(
                f"An op's keywords are numbers, strings, None and sequences of those ({error}). Pass tensors by "
                "position."
            ) from None
        result = dispatch(_operation(self._op, packed), *operands)
        return tuple(map(Tensor, unpack_tuple(result))) if result.meta.spec.parts else Tensor(result)

    def _shape_rule(self, rule: Callable[..., Any]) -> Callable[..., Shape | list[Shape]]:
        def normalise(shape: Sequence[Any]) -> Shape:
            return tuple([UNKNOWN if length is None else integer(length, "A length") for length in shape])

        parameters = inspect.signature(rule).parameters
        defaults = {name: value for name, value in self._defaults.items() if name in parameters}

        def checked(*operands: Shape, **attributes: Any) -> Shape | list[Shape]:
            result = rule(*operands, **defaults | attributes)
            return list(map(normalise, result)) if result and isinstance(result[0], tuple | list) else normalise(result)

        return checked

    def __reduce__(self) -> str:
        return str(getattr(self, "__qualname__"))  # noqa: B009


def registered_name(custom_op: CustomOp) -> str:
    """Return the name by which tasks and gradient rules know the op: `module:function#fingerprint`."""
    return custom_op._op.name


@overload
def op(kernel: KernelFunction, /, *, shape: Callable[..., Any] | None = None, dtype: Any = None) -> CustomOp: ...
@overload
def op(*, shape: Callable[..., Any] | None = None, dtype: Any = None) -> Callable[[KernelFunction], CustomOp]: ...
def op(kernel: KernelFunction | None = None, /, *, shape: Callable[..., Any] | None = None, dtype: Any = None) -> Any:
    """Makes an op of a function on NumPy arrays, from a module that the workers import.

    Its positional arguments are tensors or scalars, and its keywords plain values. `shape` gets their shapes and the
    keywords, and gives the result's shape, or a list of shapes for several results. `dtype` is a dtype, a list of
    them, or a function of the arguments' dtypes. By default, shapes broadcast and dtypes promote.
    """
    if not all(argument is None or callable(argument) for argument in (kernel, shape)):
        raise InvalidTypeError("Write @op or @op(shape=...), where shape is a function of the arguments' shapes.")
    return functools.partial(op, shape=shape, dtype=dtype) if kernel is None else CustomOp(kernel, shape, dtype)


@functools.lru_cache(MAX_OPERATIONS)
def _operation(custom: Op, packed_attributes: str) -> Operation:
    return Operation(custom, unpack_attributes(packed_attributes), packed_attributes)


def _fingerprint(kernel: KernelFunction) -> str:
    """Of its source and the plain values that it closes over, so that a worker never runs another op of that name."""
    try:
        source = inspect.getsource(kernel)
    except (OSError, TypeError) as error:
        reraise_interrupt(error)
        source = ""
    closed_over = [
        cell.cell_contents for cell in getattr(kernel, "__closure__", None) or () if ": empty>" not in repr(cell)
    ]
    values = [*closed_over, *(getattr(kernel, "__defaults__", None) or ()), getattr(kernel, "__kwdefaults__", None)]
    described = [
        value.tobytes() if isinstance(value, np.ndarray) else re.sub(r" at 0x\w+", "", repr(value)) for value in values
    ]
    return hashlib.sha256(repr([source, described]).encode()).hexdigest()[:12]


def _dtype_rule(dtype: Any) -> dtypes.DTypeRule:
    def rule(_: Any, operands: Sequence[Operand], __: Any) -> DType | list[DType]:
        is_function = callable(dtype) and not isinstance(dtype, type)
        result = dtype(*[dtypes.promote([operand]) for operand in operands]) if is_function else dtype
        return list(result) if isinstance(result, tuple | list) else result

    return dtypes.promoted if dtype is None else rule
