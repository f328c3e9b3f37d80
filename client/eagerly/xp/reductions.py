"""Reductions, cumulative sums and products, and differences."""

from __future__ import annotations

from typing import Any

from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import Integers, as_tensor, axis_in, integer, integers, only_axis, run_op
from eagerly.xp.dtypes import astype
from eagerly.xp.elementwise import not_equal
from eagerly.xp.manipulation import concat, slice_along_axis
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import DTYPES, DType, dtype_name, is_half

Axes = Integers | None


def sum(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """Sum the elements.

    Args:
        x: The input tensor.
        axis: The axis or axes to reduce. By default, all axes are reduced.
        dtype: The dtype in which to compute the result. By default, booleans and integers are widened to 64 bits, and
            other dtypes are kept.
        keepdims: Keep each reduced axis in the result, with length 1.

    Returns:
        The sums. The sum of no elements is 0.
    """
    return _accumulate("sum", x, dtype, axis=_axes(axis), keepdims=bool(keepdims))


def prod(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """Multiply the elements together.

    Args:
        x: The input tensor.
        axis: The axis or axes to reduce. By default, all axes are reduced.
        dtype: The dtype in which to compute the result. By default, booleans and integers are widened to 64 bits, and
            other dtypes are kept.
        keepdims: Keep each reduced axis in the result, with length 1.

    Returns:
        The products. The product of no elements is 1.
    """
    return _accumulate("prod", x, dtype, axis=_axes(axis), keepdims=bool(keepdims))


def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Compute the arithmetic mean.

    Args:
        x: The input tensor.
        axis: The axis or axes to reduce. By default, all axes are reduced.
        keepdims: Keep each reduced axis in the result, with length 1.

    Returns:
        The means, with a floating-point dtype.
    """
    return _reduce("mean", x, axis, keepdims)


def var(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """Compute the variance.

    Args:
        x: The input tensor.
        axis: The axis or axes to reduce. By default, all axes are reduced.
        correction: The divisor is the number of elements minus `correction`. Use 0 for a whole population, and 1 for a
            sample.
        keepdims: Keep each reduced axis in the result, with length 1.

    Returns:
        The variances, with a real floating-point dtype.
    """
    return _reduce("var", x, axis, keepdims, correction=float(correction))


def std(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """Compute the standard deviation, which is the square root of the variance.

    Args:
        x: The input tensor.
        axis: The axis or axes to reduce. By default, all axes are reduced.
        correction: The divisor is the number of elements minus `correction`. Use 0 for a whole population, and 1 for a
            sample.
        keepdims: Keep each reduced axis in the result, with length 1.

    Returns:
        The standard deviations, with a real floating-point dtype.
    """
    return _reduce("std", x, axis, keepdims, correction=float(correction))


def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Find the largest element.

    Args:
        x: The input tensor.
        axis: The axis or axes to reduce. By default, all axes are reduced.
        keepdims: Keep each reduced axis in the result, with length 1.

    Returns:
        The maximum values. A result is NaN if any of its elements is NaN.

    Raises:
        InvalidArgumentError: A reduced axis has length 0.
    """
    return _reduce("max", x, axis, keepdims)


def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Find the smallest element.

    Args:
        x: The input tensor.
        axis: The axis or axes to reduce. By default, all axes are reduced.
        keepdims: Keep each reduced axis in the result, with length 1.

    Returns:
        The minimum values. A result is NaN if any of its elements is NaN.

    Raises:
        InvalidArgumentError: A reduced axis has length 0.
    """
    return _reduce("min", x, axis, keepdims)


def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Find the index of the largest element.

    Args:
        x: The input tensor.
        axis: The axis to search along. By default, the flattened tensor is searched.
        keepdims: Keep each reduced axis in the result, with length 1.

    Returns:
        The indices. If several elements are equally large, the first one is chosen.
    """
    return _arg_reduce("argmax", x, axis, keepdims)


def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Find the index of the smallest element.

    Args:
        x: The input tensor.
        axis: The axis to search along. By default, the flattened tensor is searched.
        keepdims: Keep each reduced axis in the result, with length 1.

    Returns:
        The indices. If several elements are equally small, the first one is chosen.
    """
    return _arg_reduce("argmin", x, axis, keepdims)


def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Test whether all elements are true or non-zero.

    Args:
        x: The input tensor.
        axis: The axis or axes to reduce. By default, all axes are reduced.
        keepdims: Keep each reduced axis in the result, with length 1.

    Returns:
        A boolean tensor. The result for no elements is true.
    """
    return _reduce("all", x, axis, keepdims)


def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Test whether any element is true or non-zero.

    Args:
        x: The input tensor.
        axis: The axis or axes to reduce. By default, all axes are reduced.
        keepdims: Keep each reduced axis in the result, with length 1.

    Returns:
        A boolean tensor. The result for no elements is false.
    """
    return _reduce("any", x, axis, keepdims)


def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Count the elements that are not zero.

    Args:
        x: The input tensor.
        axis: The axis or axes to reduce. By default, all axes are reduced.
        keepdims: Keep each reduced axis in the result, with length 1.

    Returns:
        The counts, as integers.
    """
    return sum(not_equal(x, 0), axis=axis, keepdims=keepdims)


def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    """Compute the running sum along an axis.

    Args:
        x: The input tensor.
        axis: The axis to sum along. It may be omitted only if `x` is a vector.
        dtype: The dtype in which to compute the result. By default, booleans and integers are widened to 64 bits, and
            other dtypes are kept.
        include_initial: Start the result with 0, which makes the axis one element longer.

    Returns:
        A tensor that holds the sum of the elements up to each position.
    """
    resolved_axis = only_axis(axis, x := as_tensor(x), "cumulative_sum")
    return _accumulate("cumulative_sum", x, dtype, axis=resolved_axis, include_initial=bool(include_initial))


def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None, include_initial: bool = False
) -> Tensor:
    """Compute the running product along an axis.

    Args:
        x: The input tensor.
        axis: The axis to multiply along. It may be omitted only if `x` is a vector.
        dtype: The dtype in which to compute the result. By default, booleans and integers are widened to 64 bits, and
            other dtypes are kept.
        include_initial: Start the result with 1, which makes the axis one element longer.

    Returns:
        A tensor that holds the product of the elements up to each position.
    """
    resolved_axis = only_axis(axis, x := as_tensor(x), "cumulative_prod")
    return _accumulate("cumulative_prod", x, dtype, axis=resolved_axis, include_initial=bool(include_initial))


def diff(
    x: Tensor, /, *, axis: int = -1, n: int = 1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """Compute the differences `x[i + 1] - x[i]` along an axis. For booleans, test whether the neighbours differ.

    Args:
        x: The input tensor.
        axis: The axis to take differences along.
        n: How many times to take the differences.
        prepend: A tensor that is first joined to the start of `x` along `axis`.
        append: A tensor that is first joined to the end of `x` along `axis`.

    Returns:
        A tensor that is `n` elements shorter along `axis` than the joined input.

    Raises:
        InvalidArgumentError: `n` is negative.
    """
    if integer(n, "n") < 0:
        raise InvalidArgumentError(f"n is {n}, and cannot be negative.")
    resolved_axis = axis_in(axis, (x := as_tensor(x)).ndim)
    x = concat([part for part in (prepend, x, append) if part is not None], axis=resolved_axis)
    for _ in range(n):
        later, earlier = (
            slice_along_axis(x, resolved_axis, slice(1, None)),
            slice_along_axis(x, resolved_axis, slice(-1)),
        )
        x = later != earlier if x.dtype.kind == "b" else later - earlier
    return x


def _axes(axis: Axes) -> tuple[int, ...] | None:
    return None if axis is None else integers(axis, "An axis")


def _reduce(name: str, x: Tensor, axis: Axes, keepdims: bool, **attributes: Any) -> Tensor:
    return run_op(name, as_tensor(x), axis=_axes(axis), keepdims=bool(keepdims), **attributes)


def _accumulate(name: str, x: Tensor, dtype: DType | None, **attributes: Any) -> Tensor:
    """Issue a sum or product op, whose `dtype` attribute is the dtype that it accumulates in."""
    accumulator = None if dtype is None else dtype_name(dtype)
    if accumulator and is_half(DTYPES[accumulator]):
        # Accumulating in half precision would round at every step. With no `dtype` attribute, the task accumulates
        # a half-precision input in float32 and rounds once, so the input is cast instead.
        x, accumulator = astype(x, DTYPES[accumulator], copy=False), None
    return run_op(name, as_tensor(x), dtype=accumulator, **attributes)


def _arg_reduce(name: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    return run_op(name, as_tensor(x), axis=None if axis is None else integer(axis, "axis"), keepdims=bool(keepdims))
