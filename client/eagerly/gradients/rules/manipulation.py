"""Gradient rules for ops that rearrange or select elements.

In each rule, `x` is the op's input, `y` is its result and `g` is the gradient of `y`. A rule moves each element of `g`
to the position in `x` that the matching element of `y` came from.

Indexing ops take an index in two parts: `pattern` gives the type of each of its items, such as a slice or an array, and
the operands in `index` give their values.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np

from eagerly import xp
from eagerly.gradients.registry import GradientRule, per_input
from eagerly.gradients.rules.reductions import widen_half
from eagerly.tensors import indices
from eagerly.xp.arguments import run_op
from eagerly.xp.manipulation import slice_along_axis
from eagerly_core.ops.indexing import ARRAY, MASK, Pattern
from eagerly_core.ops.padding import Widths
from eagerly_core.ops.specs import UNKNOWN


def _reshape(g: Any, _: Any, x: Any, **__: Any) -> Any:
    """Give `g` the shape of `x`, which has as many elements."""
    if UNKNOWN not in x.shape or (x.shape.count(UNKNOWN) == 1 and 0 not in x.shape):
        return xp.reshape(g, [-1 if length is UNKNOWN else length for length in x.shape])
    return _arranged_like(xp.reshape(g, -1), x)


def _arranged_like(vector: Any, x: Any) -> Any:
    """Reshape a vector to the shape of `x`, however many of its lengths are unknown, by writing it through a mask."""
    return _scatter_at_key(vector, x, [xp.ones_like(x, dtype=xp.bool)])


def _positions(x: Any, axis: int) -> Any:
    """Return the vector 0, 1, 2, ... with the length of an axis, which a trace may not know."""
    if x.shape[axis] is not UNKNOWN:
        return xp.arange(x.shape[axis])
    one_per_position = xp.any(x, axis=tuple([other for other in range(x.ndim) if other != axis]))
    return xp.cumulative_sum(xp.ones_like(one_per_position, dtype=xp.int64)) - 1


def _select(x: Any, index: Any, pattern: Pattern) -> Any:
    """Return the elements of `x` that an index selects."""
    return run_op("gather" if ARRAY in pattern or MASK in pattern else "getitem", x, *index, pattern=pattern)


def _scatter(g: Any, _: Any, x: Any, *index: Any, pattern: Pattern) -> Any:
    """Return zeros shaped like `x`, with `g` added at the indexed positions.

    Only an array of indices can select an element twice, so any other index needs just an assignment.
    """
    name, g = ("add_at", widen_half(g)) if ARRAY in pattern else ("setitem", g)
    return run_op(name, xp.zeros_like(x, dtype=g.dtype), g, *index, pattern=pattern)


def _scatter_at_key(g: Any, x: Any, key: Any) -> Any:
    """Apply `_scatter` for an index that is given as Python would write it in `x[key]`."""
    index = indices.normalise(tuple(key), x.shape)
    return _scatter(g, None, x, *index.operands, pattern=index.pattern)  # `_scatter` ignores the op's result.


def _setitem_wrt_value(g: Any, _: Any, x: Any, value: Any, *index: Any, pattern: Pattern) -> Any:
    """Return the gradient for the value in `x[index] = value`."""
    selected = _select(g, index, pattern)
    if ARRAY not in pattern:
        return selected
    # If an index repeats a position, only the last value written there has a gradient. To find that value, number the
    # values, write the numbers in the same way, and see which numbers remain.
    numbers = _reshape(xp.cumulative_sum(xp.reshape(xp.ones_like(selected, dtype=xp.int64), -1)), None, selected)
    last = run_op("setitem", xp.zeros_like(x, dtype=xp.int64), numbers, *index, pattern=pattern)
    return xp.where(_select(last, index, pattern) == numbers, selected, 0)


def _reduce_at(g: Any, y: Any, x: Any, value: Any, *index: Any, pattern: Pattern, reduction: str) -> Any:
    """Return the gradients for `x` and the value. Elements that tie for a maximum or a minimum share equally."""

    def count(in_x: Any, in_value: Any) -> Any:
        return run_op("add_at", xp.astype(in_x, g.dtype), xp.astype(in_value, g.dtype), *index, pattern=pattern)

    def at_index(tensor: Any) -> Any:
        return _select(tensor, index, pattern)

    if reduction == "prod":
        # A factor's derivative is the product of the other factors. Zeros are counted apart, to avoid dividing by them.
        x_factor, value_factor = xp.where(x == 0, 1, x), xp.where(value == 0, 1, value)
        product = g * run_op("reduce_at", x_factor, value_factor, *index, pattern=pattern, reduction=reduction)
        zeros = count(x == 0, value == 0)
        for_x = xp.where(zeros == (x == 0), product / x_factor, 0)
        for_value = xp.where(at_index(zeros) == (value == 0), at_index(product) / value_factor, 0)
    else:
        x_is_chosen, value_is_chosen = x == y, value == at_index(y)
        share = g / count(x_is_chosen, value_is_chosen)
        for_x, for_value = xp.where(x_is_chosen, share, 0), xp.where(value_is_chosen, at_index(share), 0)
    return [for_x, for_value, *[None] * len(index)]


def _take(g: Any, _: Any, x: Any, positions: Any, *, axis: int) -> Any:
    return _scatter_at_key(g, x, [*[slice(None)] * axis, positions])


def _take_along_axis(g: Any, _: Any, x: Any, positions: Any, *, axis: int) -> Any:
    def all_positions(dimension: int) -> Any:
        return xp.reshape(_positions(x, dimension), [-1 if other == dimension else 1 for other in range(x.ndim)])

    return _scatter_at_key(
        g, x, [positions if dimension == axis % x.ndim else all_positions(dimension) for dimension in range(x.ndim)]
    )


def _repeat(g: Any, y: Any, x: Any, repeats: Any, *, axis: int, length: int) -> Any:
    return _take(g, y, x, run_op("repeat", xp.arange(x.shape[axis]), repeats, axis=0, length=length), axis=axis)


def _sort(g: Any, y: Any, x: Any, *, axis: int, descending: bool) -> Any:
    """Undo the sort on `g`. The argsort of a permutation is its inverse."""
    return xp.take_along_axis(g, xp.argsort(xp.argsort(x, axis=axis, descending=descending), axis=axis), axis=axis)


def _tile(g: Any, y: Any, x: Any, *, reps: tuple[int, ...]) -> Any:
    """Sum `g` over the tiles, by reshaping each axis into a pair of axes: the tile, and the position in the tile."""
    # Both `reps` and the shape of `x` are padded on the left with ones, to the rank of `y`.
    pairs = zip(((1,) * y.ndim + reps)[len(reps) :], ((1,) * y.ndim + x.shape)[x.ndim :], strict=True)
    return xp.sum(xp.reshape(g, [length for pair in pairs for length in pair]), axis=tuple(range(0, 2 * y.ndim, 2)))


def _pad_wrt_value(g: Any, _: Any, x: Any, value: Any, *, widths: Widths) -> Any:
    return xp.where(run_op("pad", xp.zeros_like(x, dtype=xp.bool), True, widths=widths), g, 0)


def _diagonal(g: Any, y: Any, x: Any, *, offset: int) -> Any:
    steps = np.arange(y.shape[-1])
    return _scatter_at_key(g, x, [..., steps + max(-offset, 0), steps + max(offset, 0)])


def _concat(g: Any, y: Any, *parts: Any, axis: int | None) -> Any:
    """Return, for each input, a function that cuts that input's slice out of `g`."""

    def piece(part: Any, start: int, stop: int) -> Any:
        section = slice_along_axis(g, (axis or 0) % g.ndim, slice(start, stop))
        return xp.reshape(section, part.shape) if axis is None else section

    def masked_piece(position: int) -> Any:
        """Select with a mask, because a trace cannot slice an axis whose length is unknown."""
        masks = [xp.full_like(part, index == position, dtype=xp.bool) for index, part in enumerate(parts)]
        return _arranged_like(g[xp.concat(masks, axis=axis)], parts[position])

    if y.shape[axis or 0] is UNKNOWN:
        return [functools.partial(masked_piece, position) for position in range(len(parts))]
    shapes = [getattr(part, "shape", ()) for part in parts]
    ends = itertools.accumulate((math.prod(shape) if axis is None else shape[axis] for shape in shapes), initial=0)
    return [functools.partial(piece, part, *span) for part, span in zip(parts, itertools.pairwise(ends), strict=True)]


def _stack(g: Any, _: Any, *parts: Any, axis: int) -> Any:
    return [functools.partial(slice_along_axis, g, axis % g.ndim, index) for index in range(len(parts))]


RULES: dict[str, GradientRule | None] = {
    "add_at": per_input(lambda g, *_, pattern: g, lambda g, y, x, value, *index, pattern: _select(g, index, pattern)),
    "bitcast": None,
    "broadcast_to": lambda g, y, x, shape: g,
    "concat": _concat,
    "crop": lambda g, y, x, widths: run_op("pad", g, 0, widths=widths),
    "diagonal": _diagonal,
    "expand_dims": lambda g, y, x, axis: xp.squeeze(g, axis),
    "flip": lambda g, y, x, axis: xp.flip(g, axis=axis),
    "full": lambda g, *_, **__: g,
    "full_like": per_input(None, lambda g, *_, dtype: g),
    "gather": per_input(_scatter),
    "getitem": per_input(_scatter),
    "pad": per_input(lambda g, y, x, value, widths: run_op("crop", g, widths=widths), _pad_wrt_value),
    "permute_dims": lambda g, y, x, axes: xp.permute_dims(
        g, np.argsort([forward_axis % x.ndim for forward_axis in axes])
    ),
    "reduce_at": _reduce_at,
    "repeat": per_input(_repeat),
    "reshape": _reshape,
    "roll": lambda g, y, x, shift, axis: xp.roll(g, [-distance for distance in shift], axis=axis),
    "setitem": per_input(
        lambda g, y, x, value, *index, pattern: run_op("setitem", g, 0, *index, pattern=pattern), _setitem_wrt_value
    ),
    "sort": _sort,
    "squeeze": lambda g, y, x, axis: xp.expand_dims(g, axis),
    "stack": _stack,
    "take": per_input(_take),
    "take_along_axis": per_input(_take_along_axis),
    "tile": _tile,
    "tril": lambda g, y, x, k: xp.tril(g, k=k),
    "triu": lambda g, y, x, k: xp.triu(g, k=k),
}
