"""Rules for ops that move elements: each sends the gradient back the way that they came."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from eagerly import xp
from eagerly.gradients.registry import GradientRule, each
from eagerly.gradients.rules.reductions import widened
from eagerly.tensors import indices
from eagerly.xp.arguments import run_op
from eagerly.xp.manipulation import part_along
from eagerly_core.ops.indexing import ARRAY, MASK, Pattern


def _reshaped(g: Any, _: Any, x: Any, **__: Any) -> Any:
    return xp.reshape(g, [-1 if length is None else length for length in x.shape])


def _select(x: Any, index: Any, pattern: Pattern) -> Any:
    return run_op("gather" if ARRAY in pattern or MASK in pattern else "getitem", x, *index, pattern=pattern)


def _scattered(g: Any, _: Any, x: Any, *index: Any, pattern: Pattern) -> Any:
    """Only an array of indices can name an element twice."""
    name, g = ("add_at", widened(g)) if ARRAY in pattern else ("setitem", g)
    return run_op(name, xp.zeros_like(x, dtype=g.dtype), g, *index, pattern=pattern)


def _added_at(g: Any, x: Any, key: Any) -> Any:
    pattern, index = indices.split(indices.normalise(tuple(key), x.shape))
    return _scattered(g, None, x, *index, pattern=pattern)


def _stored_value(g: Any, _: Any, x: Any, value: Any, *index: Any, pattern: Pattern) -> Any:
    selected = _select(g, index, pattern)
    if ARRAY not in pattern:
        return selected
    # Of the values that went to one place, only the last counts.
    numbers = xp.reshape(xp.cumulative_sum(xp.reshape(xp.ones_like(selected, dtype=xp.int64), -1)), selected.shape)
    last = run_op("setitem", xp.zeros_like(x, dtype=xp.int64), numbers, *index, pattern=pattern)
    return xp.where(_select(last, index, pattern) == numbers, selected, 0)


def _taken(g: Any, _: Any, x: Any, positions: Any, *, axis: int) -> Any:
    return _added_at(g, x, [*[slice(None)] * axis, positions])


def _taken_along(g: Any, _: Any, x: Any, positions: Any, *, axis: int) -> Any:
    def every(at: int) -> Any:
        return xp.reshape(xp.arange(x.shape[at]), [-1 if it == at else 1 for it in range(x.ndim)])

    return _added_at(g, x, [positions if at == axis % x.ndim else every(at) for at in range(x.ndim)])


def _repeated(g: Any, y: Any, x: Any, repeats: Any, *, axis: int, length: int) -> Any:
    return _taken(g, y, x, run_op("repeat", xp.arange(x.shape[axis]), repeats, axis=0, length=length), axis=axis)


def _sorted(g: Any, y: Any, x: Any, *, axis: int, descending: bool) -> Any:
    return xp.take_along_axis(g, xp.argsort(xp.argsort(x, axis=axis, descending=descending), axis=axis), axis=axis)


def _tiled(g: Any, y: Any, x: Any, *, reps: tuple[int, ...]) -> Any:
    pairs = zip(((1,) * y.ndim + reps)[len(reps) :], ((1,) * y.ndim + x.shape)[x.ndim :], strict=True)
    return xp.sum(xp.reshape(g, [length for pair in pairs for length in pair]), axis=tuple(range(0, 2 * y.ndim, 2)))


def _diagonal(g: Any, y: Any, x: Any, *, offset: int) -> Any:
    steps = np.arange(y.shape[-1])
    return _added_at(g, x, [..., steps + max(-offset, 0), steps + max(offset, 0)])


def _concatenated(g: Any, _: Any, *parts: Any, axis: int | None) -> Any:
    def piece(part: Any, start: int, stop: int) -> Any:
        return xp.reshape(part_along(g, (axis or 0) % g.ndim, slice(start, stop)), part.shape)

    shapes = [getattr(it, "shape", ()) for it in parts]
    ends = itertools.accumulate((math.prod(it) if axis is None else it[axis] for it in shapes), initial=0)
    return [functools.partial(piece, part, *span) for part, span in zip(parts, itertools.pairwise(ends), strict=True)]


def _stacked(g: Any, _: Any, *parts: Any, axis: int) -> Any:
    return [functools.partial(part_along, g, axis % g.ndim, at) for at in range(len(parts))]


RULES: dict[str, GradientRule | None] = {
    "add_at": each(lambda g, *_, pattern: g, lambda g, y, x, value, *index, pattern: _select(g, index, pattern)),
    "broadcast_to": lambda g, y, x, shape: g,
    "concat": _concatenated,
    "diagonal": _diagonal,
    "expand_dims": lambda g, y, x, axis: xp.squeeze(g, axis),
    "flip": lambda g, y, x, axis: xp.flip(g, axis=axis),
    "full": lambda g, *_, **__: g,
    "full_like": each(None, lambda g, *_, dtype: g),
    "gather": each(_scattered),
    "getitem": each(_scattered),
    "permute_dims": lambda g, y, x, axes: xp.permute_dims(g, np.argsort([it % x.ndim for it in axes])),
    "repeat": each(_repeated),
    "reshape": _reshaped,
    "roll": lambda g, y, x, shift, axis: xp.roll(g, [-it for it in shift], axis=axis),
    "setitem": each(
        lambda g, y, x, value, *index, pattern: run_op("setitem", g, 0, *index, pattern=pattern), _stored_value
    ),
    "sort": _sorted,
    "squeeze": lambda g, y, x, axis: xp.expand_dims(g, axis),
    "stack": _stacked,
    "take": each(_taken),
    "take_along_axis": each(_taken_along),
    "tile": _tiled,
    "tril": lambda g, y, x, k: xp.tril(g, k=k),
    "triu": lambda g, y, x, k: xp.triu(g, k=k),
}
