"""Reductions over the given axes, by default all. `keepdims` leaves each of them with length 1."""

from typing import Any

from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import Integers, as_tensor, axis_in, integer, integers, only_axis, run_op
from eagerly.xp.dtypes import astype
from eagerly.xp.elementwise import not_equal
from eagerly.xp.manipulation import concat, part_along
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import DTYPES, DType, dtype_name, is_half

Axes = Integers | None


def sum(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """The sum. Small integers are widened unless `dtype` says otherwise."""
    return _accumulate("sum", x, dtype, axis=_axes(axis), keepdims=bool(keepdims))


def prod(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """The product. Small integers are widened unless `dtype` says otherwise."""
    return _accumulate("prod", x, dtype, axis=_axes(axis), keepdims=bool(keepdims))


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
    return _arg_reduce("argmax", x, axis, keepdims)


def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element."""
    return _arg_reduce("argmin", x, axis, keepdims)


def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element is true."""
    return _reduce("all", x, axis, keepdims)


def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is true."""
    return _reduce("any", x, axis, keepdims)


def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    return sum(not_equal(x, 0), axis=axis, keepdims=keepdims)


def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    """The running sum along an axis, which a tensor of one dimension need not name."""
    resolved_axis = only_axis(axis, x := as_tensor(x), "cumulative_sum")
    return _accumulate("cumulative_sum", x, dtype, axis=resolved_axis, include_initial=bool(include_initial))


def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    """The running product along an axis, which a tensor of one dimension need not name."""
    resolved_axis = only_axis(axis, x := as_tensor(x), "cumulative_prod")
    return _accumulate("cumulative_prod", x, dtype, axis=resolved_axis, include_initial=bool(include_initial))


def diff(
    x: Tensor, /, *, axis: int = -1, n: int = 1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """Each element less the one before it, `n` times over."""
    if integer(n, "n") < 0:
        raise InvalidArgumentError(f"n is {n}, and cannot be negative.")
    resolved_axis = axis_in(axis, (x := as_tensor(x)).ndim)
    x = concat([part for part in (prepend, x, append) if part is not None], axis=resolved_axis)
    for _ in range(n):
        later, earlier = part_along(x, resolved_axis, slice(1, None)), part_along(x, resolved_axis, slice(-1))
        x = later != earlier if x.dtype.kind == "b" else later - earlier
    return x


def _axes(axis: Axes) -> tuple[int, ...] | None:
    return None if axis is None else integers(axis, "An axis")


def _reduce(name: str, x: Tensor, axis: Axes, keepdims: bool, **attributes: Any) -> Tensor:
    return run_op(name, as_tensor(x), axis=_axes(axis), keepdims=bool(keepdims), **attributes)


def _accumulate(name: str, x: Tensor, dtype: DType | None, **attributes: Any) -> Tensor:
    accumulator = None if dtype is None else dtype_name(dtype)
    if accumulator and is_half(DTYPES[accumulator]):  # Halves are summed in float32, and rounded once.
        x, accumulator = astype(x, DTYPES[accumulator], copy=False), None
    return run_op(name, as_tensor(x), dtype=accumulator, **attributes)


def _arg_reduce(name: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    return run_op(name, as_tensor(x), axis=None if axis is None else integer(axis, "axis"), keepdims=bool(keepdims))
