"""From what users pass to ops, and to the plain values that their attributes are made of."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np

from eagerly.runtime import scopes
from eagerly.runtime.dispatch import dispatch, unpack_tuple
from eagerly.runtime.handles import HostArray
from eagerly.runtime.operations import COPY, operation
from eagerly.runtime.state import CURRENT
from eagerly.runtime.topology import topology_of
from eagerly.tensors.tensor import Tensor
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import reraise_interrupt
from eagerly_core.ops.specs import SCALAR_TYPES, Array

TensorLike = Tensor | Array | complex
Integers = SupportsIndex | Sequence[SupportsIndex]


def run_op(name: str, /, *operands: Any, **attributes: Any) -> Tensor:
    return Tensor(dispatch(operation(name, **attributes), *operands))


def run_tuple_op(name: str, /, *operands: Any, **attributes: Any) -> list[Tensor]:
    return list(map(Tensor, unpack_tuple(dispatch(operation(name, **attributes), *operands))))


def as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else Tensor(dispatch(COPY, HostArray(x) if type(x) in SCALAR_TYPES else x))


def integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError as error:
        reraise_interrupt(error)
        raise InvalidTypeError(f"{what} is {value!r}. Give an integer.") from None


def integers(values: Any, what: str) -> tuple[int, ...]:
    """Takes one integer or several."""
    is_sequence = isinstance(values, tuple | list) or getattr(values, "ndim", 0) > 0
    return tuple([integer(value, what) for value in (values if is_sequence else [values])])


def placed(device: str | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if device is None else scopes.device(device)


def axis_in(axis: Any, rank: int) -> int:
    """Counted from the front."""
    if not -rank <= (position := integer(axis, "An axis")) < rank:
        raise BadAxisError(f"The axis {position} is out of range for a tensor of {rank} dimensions.")
    return position % rank


def only_axis(axis: int | None, x: Tensor, function: str) -> int:
    """A tensor of one dimension need not name its axis."""
    if axis is None and x.ndim != 1:
        raise InvalidArgumentError(f"{function} needs an axis, since the shape is {x.shape}.")
    return axis_in(axis or 0, x.ndim)


def number(value: Any) -> Any:
    return value if type(value) in (int, float, complex) else np.asarray(value).item()


def is_on(x: Tensor, device: str | None) -> bool:
    if device is None or x.device == device:
        return True
    with scopes.device(device):
        scope = CURRENT.get()
    return scopes.target_of(x.device) is (scope.custom or topology_of(scope).candidates(scope.request)[0])


class BadAxisError(InvalidArgumentError, IndexError):
    """Both, as NumPy's is."""
