"""The families of shape rules. A rule takes its operands' shapes and the op's attributes, and raises ValueError.

An unknown length is taken to fit. A rule that cannot do without it raises TypeError, as arithmetic on None does.
"""

import math
from collections.abc import Iterable
from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from eagerly_core.ops.indexing import ARRAY, GAP, MASK, WHOLE, Pattern
from eagerly_core.ops.specs import UNKNOWN, Shape

Axes = int | tuple[int, ...] | None


def given(*_: Shape, shape: Shape, **__: Any) -> Shape:
    return shape


def scalar(*_: Shape, **__: Any) -> Shape:
    return ()


def unknown(*_: Shape, **__: Any) -> Shape:
    return (UNKNOWN,)


def unknowns(*_: Shape) -> list[Shape]:
    return [(UNKNOWN,)]


def first(x: Shape, *_: Shape, **__: Any) -> Shape:
    return x


def along(x: Shape, *, axis: Axes, **_: Any) -> Shape:
    _axes(axis, x)
    return x


def broadcast(*shapes: Shape, **_: Any) -> Shape:
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    message = f"the shapes {' and '.join(map(str, shapes[:8]))} do not broadcast together"
    return tuple(_common_length(set(column) - {1} or {1}, message) for column in columns)


def broadcast_to(x: Shape, *, shape: Shape, **_: Any) -> Shape:
    pairs = zip(reversed(x), reversed(shape), strict=False)
    if len(x) > len(shape) or any(
        source not in (1, UNKNOWN) and target not in (source, UNKNOWN) for source, target in pairs
    ):
        raise ValueError(f"the shape {x} does not broadcast to {shape}")
    return shape


def reduction(x: Shape, *, axis: Axes, keepdims: bool, **_: Any) -> Shape:
    reduced = _axes(axis, x)
    return tuple(
        1 if dimension in reduced else length
        for dimension, length in enumerate(x)
        if keepdims or dimension not in reduced
    )


def extremum(x: Shape, *, axis: Axes, keepdims: bool) -> Shape:
    if any(x[dimension] == 0 for dimension in _axes(axis, x)):
        raise ValueError("an axis of length 0 has no largest or smallest element")
    return reduction(x, axis=axis, keepdims=keepdims)


def cumulation(x: Shape, *, axis: int, include_initial: bool, **_: Any) -> Shape:
    dimension = normalize_axis_index(axis, len(x))
    return _with_length(x, dimension, _total([x[dimension], int(include_initial)]))


def reshape(x: Shape, *, shape: Shape) -> Shape:
    if UNKNOWN in x and shape.count(-1) <= 1:
        return tuple(UNKNOWN if length == -1 else length for length in shape)
    size, known = math.prod(x), math.prod(length for length in shape if length != -1)
    full = tuple(size // known if length == -1 and known else length for length in shape)
    if shape.count(-1) > 1 or math.prod(full) != size or min(full, default=0) < 0:
        raise ValueError(f"{size} elements do not fit the shape {shape}")
    return full


def permutation(x: Shape, *, axes: tuple[int, ...]) -> Shape:
    if len(axes) != len(x):
        raise ValueError(f"the axes {axes} must name each of {len(x)} dimensions once")
    return tuple(x[dimension] for dimension in _axes(axes, x))


def expansion(x: Shape, *, axis: tuple[int, ...]) -> Shape:
    rank, lengths = len(x) + len(axis), iter(x)
    added = normalize_axis_tuple(axis, rank)
    return tuple([1 if dimension in added else next(lengths) for dimension in range(rank)])


def squeezing(x: Shape, *, axis: tuple[int, ...]) -> Shape:
    if any(x[dimension] != 1 for dimension in _axes(axis, x)):
        raise ValueError("only an axis of length 1 can be removed")
    return reduction(x, axis=axis, keepdims=False)


def tiling(x: Shape, *, reps: tuple[int, ...]) -> Shape:
    rank = max(len(x), len(reps))
    return tuple(map(math.prod, zip(((1,) * rank + x)[len(x) :], ((1,) * rank + reps)[len(reps) :], strict=True)))


def repetition(x: Shape, repeats: Shape, *, axis: int, length: int) -> Shape:
    dimension = normalize_axis_index(axis, len(x))
    broadcast_to(repeats, shape=(x[dimension],))
    return _with_length(x, dimension, length)


def concatenation(*shapes: Shape, axis: int | None) -> Shape:
    if axis is None:
        return (_total(UNKNOWN if UNKNOWN in shape else math.prod(shape) for shape in shapes),)
    dimension = normalize_axis_index(axis, len(shapes[0]))
    common = _common_shape(
        [shape[:dimension] + (0,) * (dimension < len(shape)) + shape[dimension + 1 :] for shape in shapes],
        f"but along axis {axis}",
    )
    return _with_length(common, dimension, _total(shape[dimension] for shape in shapes))


def stacking(*shapes: Shape, axis: int) -> Shape:
    shape = _common_shape(shapes, "in every axis")
    dimension = normalize_axis_index(axis, len(shape) + 1)
    return (*shape[:dimension], len(shapes), *shape[dimension:])


def take(x: Shape, indices: Shape, *, axis: int) -> Shape:
    dimension = normalize_axis_index(axis, len(x))
    return x[:dimension] + indices + x[dimension + 1 :]


def take_along(x: Shape, indices: Shape, *, axis: int) -> Shape:
    if len(x) != len(indices):
        raise ValueError("the indices need as many dimensions as the tensor")
    return broadcast(_with_length(x, normalize_axis_index(axis, len(x)), 1), indices)


def selection(_: Shape, *operands: Shape, pattern: Pattern) -> Shape:
    """As in NumPy, the axes that arrays pick stand where the arrays do if those are adjacent, and else come first."""
    remaining, lengths, array_shapes, positions = iter(operands), list[int](), list[Shape](), []
    for position, entry in enumerate(pattern):
        operand = () if entry is None or entry == GAP else next(remaining)
        if entry in ((), ARRAY, MASK):
            array_shapes.append((UNKNOWN,) if entry == MASK else operand)
            positions.append((position, len(lengths)))
        elif entry != GAP:
            length = int(entry[0]) if entry else 1
            lengths.append(UNKNOWN if length == WHOLE else length)
    insert_at = positions[0][1] if positions and positions[-1][0] - positions[0][0] < len(positions) else 0
    return (*lengths[:insert_at], *broadcast(*array_shapes), *lengths[insert_at:])


def update(x: Shape, value: Shape, *index: Shape, pattern: Pattern | None = None, **_: Any) -> Shape:
    target = x if pattern is None else selection(x, *index, pattern=pattern)
    while len(value) > len(target) and value[0] == 1 and pattern is not None:
        value = value[1:]
    broadcast_to(value, shape=target)
    return x


def insertion(x: Shape, values: Shape, **_: Any) -> Shape:
    if len(x) != 1:
        raise ValueError("the sorted tensor must have one dimension")
    return values


def uniques(x: Shape) -> list[Shape]:
    return [(UNKNOWN,), (UNKNOWN,), x, (UNKNOWN,)]


def coordinates(x: Shape) -> list[Shape]:
    if not x:
        raise ValueError("it needs at least one dimension")
    return [(UNKNOWN,)] * len(x)


def matmul(left: Shape, right: Shape) -> Shape:
    if not left or not right:
        raise ValueError("both operands need at least one dimension; to scale, use *")
    inner = right[-2:][0]
    _common_length({left[-1], inner}, f"the inner dimensions {left[-1]} and {inner} do not match")
    return broadcast(left[:-2], right[:-2]) + left[-2:-1] + right[-2:][1:]


def vecdot(left: Shape, right: Shape) -> Shape:
    matmul(left[-1:], right[-1:])
    return broadcast(left[:-1], right[:-1])


def matrices(x: Shape, **_: Any) -> Shape:
    if len(x) < 2:
        raise ValueError("it takes a matrix, or a stack of them")
    return x


def squares(x: Shape, **_: Any) -> Shape:
    _common_length(set(matrices(x)[-2:]), "the matrices must be square")
    return x


def one_per_square(x: Shape) -> Shape:
    return squares(x)[:-2]


def two_per_square(x: Shape) -> list[Shape]:
    return [one_per_square(x)] * 2


def diagonal(x: Shape, *, offset: int) -> Shape:
    *stack, rows, columns = matrices(x)
    return (*stack, max(min(rows + min(offset, 0), columns - max(offset, 0)), 0))


def eigenvalues(x: Shape) -> Shape:
    return squares(x)[:-1]


def eigenpairs(x: Shape) -> list[Shape]:
    return [eigenvalues(x), x]


def singular_values(x: Shape) -> Shape:
    return diagonal(x, offset=0)


def svd(x: Shape, *, full_matrices: bool) -> list[Shape]:
    *stack, rows, columns = matrices(x)
    left, right = (rows, columns) if full_matrices else (min(rows, columns),) * 2
    return [(*stack, rows, left), singular_values(x), (*stack, right, columns)]


def qr(x: Shape, *, mode: str) -> list[Shape]:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"mode is {mode!r}, and must be 'reduced' or 'complete'")
    *stack, rows, columns = matrices(x)
    inner = rows if mode == "complete" else min(rows, columns)
    return [(*stack, rows, inner), (*stack, inner, columns)]


def solution(left: Shape, right: Shape) -> Shape:
    return matmul(squares(left), right)


def pseudo_inverse(x: Shape, tolerance: Shape) -> Shape:
    *stack, rows, columns = matrices(x)
    return (*broadcast_to(tolerance, shape=tuple(stack)), columns, rows)


def spectrum(x: Shape, *, s: Shape, axes: tuple[int, ...], norm: str) -> Shape:
    if norm not in ("backward", "ortho", "forward"):
        raise ValueError(f"norm is {norm!r}, and must be 'backward', 'ortho' or 'forward'")
    if min(s, default=0) < 1 or len(s) != len(axes):
        raise ValueError(f"each of one or more axes needs a length above 0, and the lengths are {s}")
    lengths = dict(zip(_axes(axes, x), s, strict=True))
    return tuple(lengths.get(dimension, length) for dimension, length in enumerate(x))


def half_spectrum(x: Shape, *, s: Shape, axes: tuple[int, ...], norm: str) -> Shape:
    return _with_length(spectrum(x, s=s, axes=axes, norm=norm), axes[-1] % len(x), s[-1] // 2 + 1)


def _axes(axis: Axes, x: Shape) -> tuple[int, ...]:
    return tuple(range(len(x))) if axis is None else normalize_axis_tuple(axis, len(x))


def _with_length(x: Shape, dimension: int, length: int) -> Shape:
    return (*x[:dimension], length, *x[dimension + 1 :])


def _total(lengths: Iterable[int]) -> int:
    listed = list(lengths)
    total: int = UNKNOWN if UNKNOWN in listed else sum(listed)
    return total


def _common_length(lengths: set[int], message: str) -> int:
    known = lengths - {UNKNOWN}
    if len(known) > 1:
        raise ValueError(message)
    return (known or lengths).pop()


def _common_shape(shapes: Iterable[Shape], where: str) -> Shape:
    distinct, message = set(shapes), f"the shapes must be the same {where}"
    _common_length(set(map(len, distinct)), message)
    return tuple(_common_length(set(column), message) for column in zip(*distinct, strict=True))
