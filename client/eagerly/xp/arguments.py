"""Converting users' arguments to operands and attributes, and issuing ops with them.

An op's operands are tensors, arrays or scalars. Its attributes, such as an axis or a shape, must be plain hashable
Python values, because they are part of cache keys and are sent to the task as JSON.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from eagerly.runtime import scopes
from eagerly.runtime.dispatch import dispatch, unpack_tuple
from eagerly.runtime.handles import HostArray
from eagerly.runtime.operations import COPY, MAX_OPERATIONS, Operation, operation
from eagerly.runtime.state import CURRENT
from eagerly.runtime.topology import topology_of
from eagerly.tensors.tensor import Tensor, apply
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.specs import SCALAR_TYPES, Array

TensorLike = Tensor | Array | complex
Integers = SupportsIndex | Sequence[SupportsIndex]


def run_op(name: str, /, *operands: Any, **attributes: Any) -> Tensor:
    """Issue the op with this name in the op table, and return its result."""
    return apply(operation(name, **attributes), operands)


def operation_by(name: str, attribute: str) -> Callable[[Any], Operation]:
    """Return a function from the value of an op's only attribute to the operation.

    The most frequent ops use this with `apply`, because the keywords of `run_op` cost half as much as issuing the op.
    """
    return functools.lru_cache(MAX_OPERATIONS)(lambda value: operation(name, **{attribute: value}))


def run_tuple_op(name: str, /, *operands: Any, **attributes: Any) -> list[Tensor]:
    """Issue an op that has several results, and return them."""
    return list(map(Tensor, unpack_tuple(dispatch(operation(name, **attributes), *operands))))


def as_tensor(x: Any) -> Tensor:
    """Return a tensor unchanged, or create a tensor from an array, nested lists or a scalar."""
    return x if isinstance(x, Tensor) else Tensor(dispatch(COPY, HostArray(x) if type(x) in SCALAR_TYPES else x))


def integer(value: Any, what: str) -> int:
    """Convert an integer-like value to `int`. `what` names the argument in the error message."""
    if type(value) is int:
        return value
    try:
        return operator.index(value)
    except TypeError as error:
        reraise_if_from_signal_handler(error)
        raise InvalidTypeError(f"{what} is {value!r}. Give an integer.") from None


def integers(values: Any, what: str) -> tuple[int, ...]:
    """Convert one integer or a sequence of integers to a tuple. `what` names one of them in the error message."""
    is_sequence = isinstance(values, (tuple, list)) or getattr(values, "ndim", 0) > 0
    return tuple([integer(value, what) for value in (values if is_sequence else [values])])


def optional_device_scope(device: str | None) -> contextlib.AbstractContextManager[Any]:
    """Return a context manager that enters the device's scope, or does nothing if `device` is None."""
    return contextlib.nullcontext() if device is None else scopes.device(device)


def axis_in(axis: Any, rank: int) -> int:
    """Check an axis against a tensor's rank, and return it as a non-negative number."""
    if not -rank <= (position := integer(axis, "An axis")) < rank:
        raise BadAxisError(f"The axis {position} is out of range for a tensor of {rank} dimensions.")
    return position % rank


def only_axis(axis: int | None, x: Tensor, function: str) -> int:
    """Check an axis that may be None only if `x` is a vector. `function` names the caller in the error message."""
    if axis is None and x.ndim != 1:
        raise InvalidArgumentError(f"{function} needs an axis, since the shape is {x.shape}.")
    return axis_in(axis or 0, x.ndim)


def number(value: Any) -> Any:
    """Convert a NumPy scalar or a one-element array or tensor to a Python number. This waits for a tensor."""
    return value if type(value) in (int, float, complex) else np.asarray(value).item()


def is_on(x: Tensor, device: str | None) -> bool:
    """Return whether `x` is already on the device that the name selects. None matches every device."""
    if device is None or x.device == device:
        return True
    with scopes.device(device):
        scope = CURRENT.get()
    return scopes.target_of(x.device) is (scope.custom_device or topology_of(scope).candidates(scope.request)[0])


class BadAxisError(InvalidArgumentError, IndexError):
    """An axis is out of range. Like NumPy's `AxisError`, this is both a `ValueError` and an `IndexError`."""
