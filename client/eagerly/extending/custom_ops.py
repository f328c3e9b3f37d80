"""The `op` decorator, which turns a NumPy function into an op.

The function's code is never sent to a task. A worker imports the same module, where the decorator registers the op
under the same name. That name includes a fingerprint of the function, so a worker with different code refuses the op.
"""

from __future__ import annotations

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
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops import dtypes, python, shapes
from eagerly_core.ops.op import Kernel, Op
from eagerly_core.ops.specs import UNKNOWN, DType, Operand, Shape


class CustomOp:
    """An op whose kernel is a user's NumPy function. Create one with the `op` decorator.

    Args:
        kernel: The function that computes the op on NumPy arrays.
        shape: The rule for the result's shape, as `op` describes it.
        dtype: The result's dtype or a rule for it, as `op` describes it.
    """

    def __init__(self, kernel: Kernel, shape: Callable[..., Any] | None, dtype: Any) -> None:
        functools.update_wrapper(self, kernel, updated=())  # Copy the name and the docstring, but not `__dict__`.
        self._defaults = kernel.__kwdefaults__ or {} if inspect.isfunction(kernel) else {}
        name = f"{kernel.__module__}:{kernel.__name__}#{_fingerprint(kernel)}"
        if name in python.CUSTOM_OPS:
            # The op is being redefined, as in a notebook. Its globals or rules may differ, so the shapes and dtypes
            # that dispatch has cached for it may be wrong.
            caches.clear_all()
        self._op = python.define(
            name, kernel, self._shape_rule(shape) if shape else shapes.broadcast, _dtype_rule(dtype)
        )

    def __call__(self, *operands: Any, **attributes: Any) -> Any:
        """Issue the op.

        Args:
            *operands: Tensors, arrays or Python scalars, which the kernel receives as positional arguments.
            **attributes: Numbers, strings, None or sequences of those, which the kernel receives as keyword arguments.

        Returns:
            A tensor, or a tuple of tensors if the op has several results.

        Raises:
            InvalidTypeError: A keyword argument has an unsupported type.
        """
        try:
            packed = pack_attributes(
                {name: value.item() if isinstance(value, np.generic) else value for name, value in attributes.items()}
            )
        except (TypeError, ValueError) as error:
            reraise_if_from_signal_handler(error)
            raise InvalidTypeError(
                f"An op's keywords are numbers, strings, None and sequences of those ({error}). Pass tensors by "
                "position."
            ) from None
        result = dispatch(_operation(self._op, packed), *operands)
        # An op with several results returns one tuple value, whose spec has a part for each result.
        return tuple(map(Tensor, unpack_tuple(result))) if result.meta.spec.parts else Tensor(result)

    def _shape_rule(self, rule: Callable[..., Any]) -> Callable[..., Shape | list[Shape]]:
        """Wrap a user's shape function, to pass it the kernel's keyword defaults and to validate its result."""

        def normalise(shape: Sequence[Any]) -> Shape:
            return tuple([UNKNOWN if length is None else integer(length, "A length") for length in shape])

        parameters = inspect.signature(rule).parameters
        defaults = {name: value for name, value in self._defaults.items() if name in parameters}

        def checked(*operands: Shape, **attributes: Any) -> Shape | list[Shape]:
            result = rule(*operands, **defaults | attributes)
            return list(map(normalise, result)) if result and isinstance(result[0], tuple | list) else normalise(result)

        return checked

    def __reduce__(self) -> str:
        """Pickle the op by its name, as a function is pickled."""
        return str(getattr(self, "__qualname__"))  # noqa: B009


def registered_name(custom_op: CustomOp) -> str:
    """Return the name by which tasks and gradient rules know the op: `module:function#fingerprint`."""
    return custom_op._op.name


@overload
def op(kernel: Kernel, /, *, shape: Callable[..., Any] | None = None, dtype: Any = None) -> CustomOp: ...
@overload
def op(*, shape: Callable[..., Any] | None = None, dtype: Any = None) -> Callable[[Kernel], CustomOp]: ...
def op(kernel: Kernel | None = None, /, *, shape: Callable[..., Any] | None = None, dtype: Any = None) -> Any:
    """Turn a function on NumPy arrays into an op that can be placed on a device and traced.

    Use it as `@op` or as `@op(shape=..., dtype=...)`. The function must be defined in a module that the workers import.
    To make the op differentiable, give it a rule with `register_gradient`.

    Args:
        kernel: The function. Its positional arguments are arrays or scalars, and its keyword arguments are numbers,
            strings, None or sequences of those.
        shape: A function of the operands' shapes and the keyword arguments. It returns the result's shape, or a list of
            shapes for several results. A length that depends on data is None. By default, the shapes are broadcast.
        dtype: The result's dtype, a list of dtypes for several results, or a function of the operands' dtypes that
            returns either. By default, the operands' dtypes are promoted.

    Returns:
        The op, which is called like the function but with tensors. Without `kernel`, a decorator that creates the op.

    Raises:
        InvalidTypeError: `kernel` or `shape` is not callable.

    Example:
        ```python
        @eg.op
        def softplus(x):
            return np.logaddexp(0, x)

        assert softplus(xp.zeros(3)).shape == (3,)
        ```
    """
    if not all(argument is None or callable(argument) for argument in (kernel, shape)):
        raise InvalidTypeError("Write @op or @op(shape=...), where shape is a function of the arguments' shapes.")
    return functools.partial(op, shape=shape, dtype=dtype) if kernel is None else CustomOp(kernel, shape, dtype)


@functools.lru_cache(MAX_OPERATIONS)
def _operation(custom: Op, packed_attributes: str) -> Operation:
    """Return one shared `Operation` for an op and its attributes, since dispatch caches by its identity."""
    return Operation(custom, unpack_attributes(packed_attributes), packed_attributes)


def _fingerprint(kernel: Kernel) -> str:
    """Hash a kernel's source, closure values and defaults, so that different kernels of one name are told apart."""
    try:
        source = inspect.getsource(kernel)
    except (OSError, TypeError) as error:
        reraise_if_from_signal_handler(error)
        source = ""
    # Reading a closure variable that has no value yet would raise, so such empty cells are skipped.
    closed_over = [
        cell.cell_contents for cell in getattr(kernel, "__closure__", None) or () if ": empty>" not in repr(cell)
    ]
    values = [*closed_over, *(getattr(kernel, "__defaults__", None) or ()), getattr(kernel, "__kwdefaults__", None)]
    # Memory addresses are removed, because the client and the workers must compute the same fingerprint.
    described = [
        value.tobytes() if isinstance(value, np.ndarray) else re.sub(r" at 0x\w+", "", repr(value)) for value in values
    ]
    return hashlib.sha256(repr([source, described]).encode()).hexdigest()[:12]


def _dtype_rule(dtype: Any) -> dtypes.DTypeRule:
    """Convert the `dtype` argument of `op` to a dtype rule in the form that the op table uses."""

    def rule(_kernel: Any, operands: Sequence[Operand], _attributes: Any) -> DType | list[DType]:
        is_function = callable(dtype) and not isinstance(dtype, type)
        result = dtype(*[dtypes.promote([operand]) for operand in operands]) if is_function else dtype
        return list(result) if isinstance(result, tuple | list) else result

    return dtypes.promoted if dtype is None else rule
