"""The families of shape rules. A rule takes its operands' shapes and the op's attributes, and raises ValueError."""

import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from eagerly_core.ops.indexing import Pattern, selected_shape
from eagerly_core.ops.specs import Shape

Axes = int | tuple[int, ...] | None


def given(*_: Shape, shape: Shape, **__: Any) -> Shape:
    return shape


def scalar(*_: Shape) -> Shape:
    return ()


def first(x: Shape, *_: Shape, **__: Any) -> Shape:
    return x


def broadcast(*shapes: Shape, **_: Any) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    lengths = [set(column) - {1} or {1} for column in columns]
    if any(len(choices) > 1 for choices in lengths):
        raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast together")
    return tuple(choices.pop() for choices in lengths)


def broadcast_to(x: Shape, *, shape: Shape, **_: Any) -> Shape:
    if broadcast(x, shape) != shape:
        raise ValueError(f"the shape {x} does not broadcast to {shape}")
    return shape


def reduction(x: Shape, *, axis: Axes, keepdims: bool, **_: Any) -> Shape:
    reduced = _axes(axis, x)
    return tuple(1 if at in reduced else length for at, length in enumerate(x) if keepdims or at not in reduced)


def extremum(x: Shape, *, axis: Axes, keepdims: bool) -> Shape:
    if any(x[at] == 0 for at in _axes(axis, x)):
        raise ValueError("an axis of length 0 has no largest or smallest element")
    return reduction(x, axis=axis, keepdims=keepdims)


def matmul(left: Shape, right: Shape) -> Shape:
    if not left or not right:
        raise ValueError("both operands need at least one dimension; to scale, use *")
    inner = right[-2:][0]
    if left[-1] != inner:
        raise ValueError(f"the inner dimensions {left[-1]} and {inner} do not match")
    return broadcast(left[:-2], right[:-2]) + left[-2:-1] + right[-2:][1:]


def reshape(x: Shape, *, shape: Shape) -> Shape:
    size, known = math.prod(x), math.prod(length for length in shape if length != -1)
    full = tuple(size // known if length == -1 and known else length for length in shape)
    if shape.count(-1) > 1 or math.prod(full) != size or min(full, default=0) < 0:
        raise ValueError(f"{size} elements do not fit the shape {shape}")
    return full


def permutation(x: Shape, *, axes: tuple[int, ...]) -> Shape:
    if len(axes) != len(x):
        raise ValueError(f"the axes {axes} must name each of {len(x)} dimensions once")
    return tuple(x[at] for at in _axes(axes, x))


def expansion(x: Shape, *, axis: tuple[int, ...]) -> Shape:
    rank, lengths = len(x) + len(axis), iter(x)
    added = normalize_axis_tuple(axis, rank)
    return tuple([1 if at in added else next(lengths) for at in range(rank)])


def squeezing(x: Shape, *, axis: tuple[int, ...]) -> Shape:
    if any(x[at] != 1 for at in _axes(axis, x)):
        raise ValueError("only an axis of length 1 can be removed")
    return reduction(x, axis=axis, keepdims=False)


def concatenation(*shapes: Shape, axis: int | None) -> Shape:
    if axis is None:
        return (sum(map(math.prod, shapes)),)
    at = normalize_axis_index(axis, len(shapes[0]))
    if len({(len(shape), shape[:at], shape[at + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"the shapes may differ only along axis {axis}")
    return (*shapes[0][:at], sum(shape[at] for shape in shapes), *shapes[0][at + 1 :])


def stacking(*shapes: Shape, axis: int) -> Shape:
    if len(set(shapes)) > 1:
        raise ValueError("the shapes must all be the same")
    at = normalize_axis_index(axis, len(shapes[0]) + 1)
    return (*shapes[0][:at], len(shapes), *shapes[0][at:])


def take(x: Shape, indices: Shape, *, axis: int) -> Shape:
    at = normalize_axis_index(axis, len(x))
    return x[:at] + indices + x[at + 1 :]


def selection(*_: Shape, pattern: Pattern) -> Shape:
    return selected_shape(pattern)


def update(x: Shape, value: Shape, *_: Shape, pattern: Pattern | None = None, **__: Any) -> Shape:
    target = x if pattern is None else selected_shape(pattern)
    while len(value) > len(target) and value[0] == 1 and pattern is not None:
        value = value[1:]
    broadcast_to(value, shape=target)
    return x


def _axes(axis: Axes, x: Shape) -> tuple[int, ...]:
    return tuple(range(len(x))) if axis is None else normalize_axis_tuple(axis, len(x))
