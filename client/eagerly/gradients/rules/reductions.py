"""Rules for reductions and running totals. Those of products are exact where there are zeros."""

import math
from typing import Any

from eagerly import xp
from eagerly.gradients.registry import Rule
from eagerly.xp.manipulation import part_along
from eagerly_core.ops.specs import is_half

Axes = tuple[int, ...] | None


def _kept(reduced: Any, axis: Axes, keepdims: bool) -> Any:
    """Shaped so that it broadcasts against the input."""
    return reduced if keepdims or axis is None else xp.expand_dims(reduced, axis)


def widened(x: Any) -> Any:
    """Half precision can neither count nor add up many things."""
    return xp.astype(x, xp.float32) if is_half(x.dtype) else x


def _count(x: Any, axis: Axes) -> Any:
    if x.size is None:
        return xp.sum(xp.ones_like(widened(x)), axis=axis, keepdims=True)
    return x.size if axis is None else math.prod(x.shape[at] for at in axis)


def _extremum(g: Any, y: Any, x: Any, *, axis: Axes, keepdims: bool) -> Any:
    """Equal elements share it."""
    winners = xp.astype(x == _kept(y, axis, keepdims), g.dtype)
    return winners * (_kept(g, axis, keepdims) / xp.sum(winners, axis=axis, keepdims=True))


def _variance(g: Any, _: Any, x: Any, *, axis: Axes, keepdims: bool, correction: float) -> Any:
    deviations = xp.conj(x - xp.mean(x, axis=axis, keepdims=True))
    return _kept(widened(g), axis, keepdims) * deviations * 2 / (_count(x, axis) - correction)


def _deviation(g: Any, y: Any, x: Any, **options: Any) -> Any:
    return _variance(g / (2 * xp.where(y == 0, 1, y)), y, x, **options)


def _products_before(x: Any, axis: int) -> Any:
    return part_along(xp.cumulative_prod(x, axis=axis, include_initial=True), axis, slice(-1))


def _product(g: Any, _: Any, x: Any, *, axis: Axes, keepdims: bool, dtype: Any) -> Any:
    axes = tuple(range(x.ndim)) if axis is None else axis
    front = tuple(range(len(axes)))
    moved = xp.moveaxis(x, axes, front)
    rows = xp.reshape(moved, (_count(x, axis), *moved.shape[len(axes) :]))
    others = _products_before(rows, 0) * xp.flip(_products_before(xp.flip(rows, axis=0), 0), axis=0)
    return _kept(g, axis, keepdims) * xp.moveaxis(xp.reshape(others, moved.shape), front, axes)


def _running_sum(g: Any, _: Any, x: Any, *, axis: int, dtype: Any, include_initial: bool) -> Any:
    later = xp.flip(xp.cumulative_sum(xp.flip(g, axis=axis), axis=axis), axis=axis)
    return part_along(later, axis, slice(1, None)) if include_initial else later


def _running_product(g: Any, _: Any, x: Any, *, axis: int, dtype: Any, include_initial: bool) -> Any:
    """It solves `total[i] = g[i] + x[i + 1] * total[i + 1]` by doubling the reach of each step."""

    def ahead(values: Any, steps: int) -> Any:
        rest, gone = part_along(values, axis, slice(steps, None)), part_along(values, axis, slice(steps))
        return xp.concat([rest, xp.zeros_like(gone)], axis=axis)

    total, factor, reach = part_along(g, axis, slice(int(include_initial), None)), ahead(x, 1), 1
    while reach < x.shape[axis]:
        total, factor, reach = total + factor * ahead(total, reach), factor * ahead(factor, reach), 2 * reach
    return total * _products_before(x, axis)


def _norm(g: Any, y: Any, x: Any, *, axis: Axes, keepdims: bool, ord: float) -> Any:
    if ord == 0:
        return None
    if math.isinf(ord):
        return _extremum(g, y, abs(x), axis=axis, keepdims=keepdims) * xp.conj(xp.sign(x))
    share = x / _kept(xp.where(y == 0, 1, y), axis, keepdims)
    return _kept(g, axis, keepdims) * xp.conj(share if ord == 2 else xp.sign(x) * abs(share) ** (ord - 1))


RULES: dict[str, Rule | None] = {
    "cumulative_prod": _running_product,
    "cumulative_sum": _running_sum,
    "max": _extremum,
    "mean": lambda g, y, x, axis, keepdims: _kept(widened(g), axis, keepdims) / _count(x, axis),
    "min": _extremum,
    "prod": _product,
    "std": _deviation,
    "sum": lambda g, y, x, axis, keepdims, dtype: _kept(g, axis, keepdims),
    "var": _variance,
    "vector_norm": _norm,
}
