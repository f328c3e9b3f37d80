"""Reductions over the given axes, by default all. `keepdims` leaves each of them with length 1."""

from typing import Any

from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.operations import operation
from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import Integers, integer, integers
from eagerly.xp.elementwise import not_equal
from eagerly_core.ops.specs import DType, dtype_name

Axes = Integers | None


def sum(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """The sum. Small integers are widened unless `dtype` says otherwise."""
    return _reduce("sum", x, axis, keepdims, dtype=None if dtype is None else dtype_name(dtype))


def prod(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """The product. Small integers are widened unless `dtype` says otherwise."""
    return _reduce("prod", x, axis, keepdims, dtype=None if dtype is None else dtype_name(dtype))


def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean."""
    return _reduce("mean", x, axis, keepdims)


def var(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The variance. A correction of 1 gives the unbiased estimate."""
    return _reduce("var", x, axis, keepdims, correction=float(correction))


def std(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The square root of the variance."""
    return _reduce("std", x, axis, keepdims, correction=float(correction))


def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one."""
    return _reduce("max", x, axis, keepdims)


def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one."""
    return _reduce("min", x, axis, keepdims)


def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest element."""
    return _search("argmax", x, axis, keepdims)


def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element."""
    return _search("argmin", x, axis, keepdims)


def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element is true."""
    return _reduce("all", x, axis, keepdims)


def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is true."""
    return _reduce("any", x, axis, keepdims)


def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    return sum(not_equal(x, 0), axis=axis, keepdims=keepdims)


def _reduce(name: str, x: Tensor, axis: Axes, keepdims: bool, **more: Any) -> Tensor:
    axes = None if axis is None else integers(axis, "An axis")
    return Tensor(dispatch(operation(name, axis=axes, keepdims=bool(keepdims), **more), x))


def _search(name: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    along = None if axis is None else integer(axis, "axis")
    return Tensor(dispatch(operation(name, axis=along, keepdims=bool(keepdims)), x))
