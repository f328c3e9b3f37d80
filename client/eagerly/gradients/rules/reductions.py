"""Gradient rules for reductions and cumulative ops.

In each rule, `x` is the op's input, `y` is its result and `g` is the gradient of `y`. The rules for products never
divide by an element, so they are exact when the input contains zeros.
"""

import math
from typing import Any

from eagerly import xp
from eagerly.gradients.registry import GradientRule
from eagerly.gradients.rules.elementwise import divide_or_zero
from eagerly.xp.manipulation import slice_along_axis
from eagerly_core.ops.specs import is_half

Axes = tuple[int, ...] | None


def _with_kept_dims(reduced: Any, axis: Axes, keepdims: bool) -> Any:
    """Restore the axes that a reduction removed, with length 1, so that the value broadcasts against the input."""
    return reduced if keepdims or axis is None else xp.expand_dims(reduced, axis)


def widen_half(x: Any) -> Any:
    """Convert half precision to float32, because counts and long sums overflow or lose accuracy in 16 bits."""
    return xp.astype(x, xp.float32) if is_half(x.dtype) else x


def _count(x: Any, axis: Axes) -> Any:
    """Return the number of elements that are reduced to each result. It is a tensor if a length depends on data."""
    if x.size is None:
        return xp.sum(xp.ones_like(widen_half(x)), axis=axis, keepdims=True)
    return x.size if axis is None else math.prod(x.shape[dimension] for dimension in axis)


def _extremum(g: Any, y: Any, x: Any, *, axis: Axes, keepdims: bool) -> Any:
    """Divide the gradient evenly among the elements that equal the result. A result of NaN gives NaN throughout."""
    g = widen_half(g)
    is_selected = xp.astype(x == _with_kept_dims(y, axis, keepdims), g.dtype)
    return is_selected * (_with_kept_dims(g, axis, keepdims) / xp.sum(is_selected, axis=axis, keepdims=True))


def _variance(g: Any, _: Any, x: Any, *, axis: Axes, keepdims: bool, correction: float) -> Any:
    deviations = xp.conj(x - xp.mean(x, axis=axis, keepdims=True))
    return _with_kept_dims(widen_half(g), axis, keepdims) * deviations * 2 / (_count(x, axis) - correction)


def _standard_deviation(g: Any, y: Any, x: Any, **options: Any) -> Any:
    return _variance(divide_or_zero(g, 2 * y), y, x, **options)


def _products_before(x: Any, axis: int) -> Any:
    """Return, for each element, the product of the elements that precede it along an axis."""
    return slice_along_axis(xp.cumulative_prod(x, axis=axis, include_initial=True), axis, slice(-1))


def products_of_others(x: Any, axis: int) -> Any:
    """Return, for each element, the product of the other elements along an axis. It does not divide, so 0 is safe."""
    return _products_before(x, axis) * xp.flip(_products_before(xp.flip(x, axis=axis), axis), axis=axis)


def _product(g: Any, _: Any, x: Any, *, axis: Axes, keepdims: bool, dtype: Any) -> Any:
    """Return the gradient of `prod`, by flattening the reduced axes into one for `products_of_others`."""
    axes = tuple(range(x.ndim)) if axis is None else axis
    if len(axes) == 1:  # This needs no reshape, so the other lengths may be unknown.
        return _with_kept_dims(g, axis, keepdims) * products_of_others(x, axes[0] % x.ndim)
    front = tuple(range(len(axes)))
    moved = xp.moveaxis(x, axes, front)
    rows = xp.reshape(moved, (_count(x, axis), *moved.shape[len(axes) :]))
    others = products_of_others(rows, 0)
    return _with_kept_dims(g, axis, keepdims) * xp.moveaxis(xp.reshape(others, moved.shape), front, axes)


def _cumulative_sum(g: Any, _: Any, x: Any, *, axis: int, dtype: Any, include_initial: bool) -> Any:
    later = xp.flip(xp.cumulative_sum(xp.flip(g, axis=axis), axis=axis), axis=axis)
    return slice_along_axis(later, axis, slice(1, None)) if include_initial else later


def _cumulative_prod(g: Any, _: Any, x: Any, *, axis: int, dtype: Any, include_initial: bool) -> Any:
    """Solve `total[i] = g[i] + x[i + 1] * total[i + 1]` with a parallel scan, whose stride doubles in each step.

    `factor[i]` is the product of the `stride` elements after `x[i]`. It exists only where there are that many, because
    padding with zeros would turn an infinite product into NaN.
    """

    def part(values: Any, start: int | None, stop: int | None = None) -> Any:
        return slice_along_axis(values, axis, slice(start, stop))

    total, factor, stride = part(g, int(include_initial)), part(x, 1), 1
    while stride < x.shape[axis]:
        total = xp.concat([part(total, 0, -stride) + factor * part(total, stride), part(total, -stride)], axis=axis)
        factor, stride = part(factor, 0, -stride) * part(factor, stride), 2 * stride
    return total * _products_before(x, axis)


def _norm(g: Any, y: Any, x: Any, *, axis: Axes, keepdims: bool, ord: float) -> Any:
    """Return the gradient of a vector norm. It is 0 for an element that is 0, and wherever the norm is 0."""
    if ord == 0:
        return None
    if math.isinf(ord):
        return _extremum(g, y, abs(x), axis=axis, keepdims=keepdims) * xp.conj(xp.sign(x))
    g, y = _with_kept_dims(g, axis, keepdims), _with_kept_dims(y, axis, keepdims)
    if ord == 1:
        return g * xp.conj(xp.sign(x))
    if ord == 2:
        return g * xp.conj(divide_or_zero(x, y))
    is_flat = (x == 0) | (y == 0)
    if ord < 0:  # An infinite element adds nothing to a norm of negative order.
        is_flat = is_flat | xp.isinf(x)
    ratio = xp.where(is_flat, 1, abs(x)) / xp.where(is_flat, 1, y)
    return g * xp.where(is_flat, 0, xp.conj(xp.sign(x)) * ratio ** (ord - 1))


RULES: dict[str, GradientRule | None] = {
    "cumulative_prod": _cumulative_prod,
    "cumulative_sum": _cumulative_sum,
    "max": _extremum,
    "mean": lambda g, y, x, axis, keepdims: _with_kept_dims(widen_half(g), axis, keepdims) / _count(x, axis),
    "min": _extremum,
    "prod": _product,
    "std": _standard_deviation,
    "sum": lambda g, y, x, axis, keepdims, dtype: _with_kept_dims(g, axis, keepdims),
    "var": _variance,
    "vector_norm": _norm,
}
