"""Shape rules, which compute the shape of an op's result without running the op.

Each row of the op table names one rule. A rule takes the operands' shapes by position and the op's attributes by
keyword. It returns a shape, or a list of shapes for an op with several results. It raises ValueError if the op does not
accept the shapes.

A length that depends on data is `UNKNOWN`, which is None. Rules assume that it matches any other length. A rule that
must compute with it raises TypeError, as arithmetic on None does, and `Op.infer` explains that error to the user.
"""

import math
from collections.abc import Iterable
from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from eagerly_core.ops.indexing import ARRAY, EMPTY_ELLIPSIS, MASK, WHOLE_AXIS, Pattern
from eagerly_core.ops.specs import UNKNOWN, Shape

Axes = int | tuple[int, ...] | None


def given(*_: Shape, shape: Shape, **__: Any) -> Shape:
    """Return the shape in the op's `shape` attribute."""
    return shape


def scalar(*_: Shape, **__: Any) -> Shape:
    """Return the shape of a scalar."""
    return ()


def unknown(*_: Shape, **__: Any) -> Shape:
    """Return the shape of a vector whose length depends on data."""
    return (UNKNOWN,)


def unknowns(*_: Shape) -> list[Shape]:
    """Return the shapes of an op whose number of results is known only after it runs, such as `call`.

    The list describes only the first result, which is a vector of unknown length.
    """
    return [(UNKNOWN,)]


def first(x: Shape, *_: Shape, **__: Any) -> Shape:
    """Return the shape of the first operand."""
    return x


def along(x: Shape, *, axis: Axes, **_: Any) -> Shape:
    """Return the operand's shape, after checking that `axis` is valid for it."""
    _axes(axis, x)
    return x


def broadcast(*shapes: Shape, **_: Any) -> Shape:
    """Return the shape to which all of the shapes broadcast."""
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    message = f"the shapes {' and '.join(map(str, shapes[:8]))} do not broadcast together"
    return tuple(_common_length(set(column) - {1} or {1}, message) for column in columns)


def broadcast_to(x: Shape, *, shape: Shape, **_: Any) -> Shape:
    """Return `shape`, after checking that `x` broadcasts to it."""
    pairs = zip(reversed(x), reversed(shape), strict=False)
    if len(x) > len(shape) or any(
        source not in (1, UNKNOWN) and target not in (source, UNKNOWN) for source, target in pairs
    ):
        raise ValueError(f"the shape {x} does not broadcast to {shape}")
    return shape


def reduction(x: Shape, *, axis: Axes, keepdims: bool, **_: Any) -> Shape:
    """Return the shape of a reduction, such as `sum`, over some axes."""
    reduced = _axes(axis, x)
    return tuple(
        1 if dimension in reduced else length
        for dimension, length in enumerate(x)
        if keepdims or dimension not in reduced
    )


def extremum(x: Shape, *, axis: Axes, keepdims: bool) -> Shape:
    """Return the shape of a reduction such as `max`, which cannot reduce an empty axis."""
    if any(x[dimension] == 0 for dimension in _axes(axis, x)):
        raise ValueError("an axis of length 0 has no largest or smallest element")
    return reduction(x, axis=axis, keepdims=keepdims)


def cumulation(x: Shape, *, axis: int, include_initial: bool, **_: Any) -> Shape:
    """Return the shape of a cumulative sum or product."""
    dimension = normalize_axis_index(axis, len(x))
    return _with_length(x, dimension, _total([x[dimension], int(include_initial)]))


def reshape(x: Shape, *, shape: Shape) -> Shape:
    """Return `shape` with any -1 replaced by the length that keeps the number of elements."""
    if UNKNOWN in x and shape.count(-1) <= 1:
        return tuple(UNKNOWN if length == -1 else length for length in shape)
    size, known = math.prod(x), math.prod(length for length in shape if length != -1)
    full = tuple(size // known if length == -1 and known else length for length in shape)
    if shape.count(-1) > 1 or math.prod(full) != size or min(full, default=0) < 0:
        raise ValueError(f"{size} elements do not fit the shape {shape}")
    return full


def permutation(x: Shape, *, axes: tuple[int, ...]) -> Shape:
    """Return the shape that results from reordering the axes."""
    if len(axes) != len(x):
        raise ValueError(f"the axes {axes} must name each of {len(x)} dimensions once")
    return tuple(x[dimension] for dimension in _axes(axes, x))


def expansion(x: Shape, *, axis: tuple[int, ...]) -> Shape:
    """Return the shape with a new axis of length 1 at each position in `axis`."""
    rank, lengths = len(x) + len(axis), iter(x)
    added = normalize_axis_tuple(axis, rank)
    return tuple([1 if dimension in added else next(lengths) for dimension in range(rank)])


def squeezing(x: Shape, *, axis: tuple[int, ...]) -> Shape:
    """Return the shape without the given axes, each of which must have length 1."""
    if any(x[dimension] != 1 for dimension in _axes(axis, x)):
        raise ValueError("only an axis of length 1 can be removed")
    return reduction(x, axis=axis, keepdims=False)


def tiling(x: Shape, *, reps: tuple[int, ...]) -> Shape:
    """Return the shape of `x` repeated `reps[i]` times along each axis `i`."""
    rank = max(len(x), len(reps))
    return tuple(map(math.prod, zip(((1,) * rank + x)[len(x) :], ((1,) * rank + reps)[len(reps) :], strict=True)))


def repetition(x: Shape, repeats: Shape, *, axis: int, length: int) -> Shape:
    """Return the shape of `repeat`, whose new length along the axis is the attribute `length`."""
    dimension = normalize_axis_index(axis, len(x))
    broadcast_to(repeats, shape=(x[dimension],))
    return _with_length(x, dimension, length)


def concatenation(*shapes: Shape, axis: int | None) -> Shape:
    """Return the shape of arrays that are joined along an axis, or flattened and joined if `axis` is None."""
    if axis is None:
        return (_total(UNKNOWN if UNKNOWN in shape else math.prod(shape) for shape in shapes),)
    dimension = normalize_axis_index(axis, len(shapes[0]))
    # The joined axis may differ in length, so it is set to 0 in each shape before the shapes are compared.
    common = _common_shape(
        [shape[:dimension] + (0,) * (dimension < len(shape)) + shape[dimension + 1 :] for shape in shapes],
        where=f"but along axis {axis}",
    )
    return _with_length(common, dimension, _total(shape[dimension] for shape in shapes))


def stacking(*shapes: Shape, axis: int) -> Shape:
    """Return the shape of equally shaped arrays that are joined along a new axis."""
    shape = _common_shape(shapes, where="in every axis")
    dimension = normalize_axis_index(axis, len(shape) + 1)
    return (*shape[:dimension], len(shapes), *shape[dimension:])


def take(x: Shape, indices: Shape, *, axis: int) -> Shape:
    """Return the shape of `take`, in which the indices' shape replaces the axis."""
    dimension = normalize_axis_index(axis, len(x))
    return x[:dimension] + indices + x[dimension + 1 :]


def take_along(x: Shape, indices: Shape, *, axis: int) -> Shape:
    """Return the shape of `take_along_axis`."""
    if len(x) != len(indices):
        raise ValueError("the indices need as many dimensions as the tensor")
    return broadcast(_with_length(x, normalize_axis_index(axis, len(x)), 1), indices)


def selection(_: Shape, *operands: Shape, pattern: Pattern) -> Shape:
    """Return the shape of `x[index]`, for an index that is encoded as `indexing.py` describes.

    This follows NumPy's advanced indexing. The index arrays broadcast together. If they are adjacent in the index, the
    resulting axes take their position, and otherwise those axes come first.
    """
    remaining = iter(operands)
    lengths: list[int] = []  # The result's axes that come from slices and from None, which adds an axis.
    array_shapes: list[Shape] = []  # The shapes of the index arrays. An integer counts as a 0-d array.
    positions: list[int] = []  # The position of each index array in the pattern.
    axes_before_arrays = 0
    for position, entry in enumerate(pattern):
        operand = () if entry is None or entry == EMPTY_ELLIPSIS else next(remaining)
        if entry in ((), ARRAY, MASK):  # The entry () stands for an integer.
            array_shapes.append((UNKNOWN,) if entry == MASK else operand)
            if not positions:
                axes_before_arrays = len(lengths)
            positions.append(position)
        elif entry != EMPTY_ELLIPSIS:
            length = int(entry[0]) if entry else 1  # A slice's entry is (length, step).
            lengths.append(UNKNOWN if length == WHOLE_AXIS else length)
    are_adjacent = bool(positions) and positions[-1] - positions[0] < len(positions)
    insert_at = axes_before_arrays if are_adjacent else 0
    return (*lengths[:insert_at], *broadcast(*array_shapes), *lengths[insert_at:])


def update(x: Shape, value: Shape, *index: Shape, pattern: Pattern | None = None, **_: Any) -> Shape:
    """Return the shape of `x`, after checking that `value` broadcasts to `x[index]`, or to `x` if there is no index."""
    target = x if pattern is None else selection(x, *index, pattern=pattern)
    # In an indexed assignment, NumPy ignores any extra leading axes of length 1 in the value.
    while len(value) > len(target) and value[0] == 1 and pattern is not None:
        value = value[1:]
    broadcast_to(value, shape=target)
    return x


def insertion(x: Shape, values: Shape, **_: Any) -> Shape:
    """Return the shape of `searchsorted`, which is the shape of the values to look up."""
    if len(x) != 1:
        raise ValueError("the sorted tensor must have one dimension")
    return values


def uniques(x: Shape) -> list[Shape]:
    """Return the shapes of `unique_all`: the values, their first indices, the inverse indices and the counts."""
    return [(UNKNOWN,), (UNKNOWN,), x, (UNKNOWN,)]


def coordinates(x: Shape) -> list[Shape]:
    """Return the shapes of `nonzero`: one vector of indices for each axis."""
    if not x:
        raise ValueError("it needs at least one dimension")
    return [(UNKNOWN,)] * len(x)


def matmul(left: Shape, right: Shape) -> Shape:
    """Return the shape of a matrix product, in which either operand may be a vector or a stack of matrices."""
    if not left or not right:
        raise ValueError("both operands need at least one dimension; to scale, use *")
    # Slices are used so that a vector, which has only the inner axis, adds no rows or columns to the result.
    inner = right[-2:][0]
    _common_length({left[-1], inner}, f"the inner dimensions {left[-1]} and {inner} do not match")
    return broadcast(left[:-2], right[:-2]) + left[-2:-1] + right[-2:][1:]


def vecdot(left: Shape, right: Shape) -> Shape:
    """Return the shape of a dot product over the last axis."""
    matmul(left[-1:], right[-1:])  # This raises unless the last axes match.
    return broadcast(left[:-1], right[:-1])


def matrices(x: Shape, **_: Any) -> Shape:
    """Return the operand's shape, after checking that it is a matrix or a stack of matrices."""
    if len(x) < 2:
        raise ValueError("it takes a matrix, or a stack of them")
    return x


def squares(x: Shape, **_: Any) -> Shape:
    """Return the operand's shape, after checking that it is a square matrix or a stack of them."""
    _common_length(set(matrices(x)[-2:]), "the matrices must be square")
    return x


def one_per_square(x: Shape) -> Shape:
    """Return the shape of a result with one number for each square matrix, such as the determinant."""
    return squares(x)[:-2]


def two_per_square(x: Shape) -> list[Shape]:
    """Return the shapes of two results that each have one number for each square matrix, as in `slogdet`."""
    return [one_per_square(x)] * 2


def diagonal(x: Shape, *, offset: int) -> Shape:
    """Return the shape of each matrix's diagonal at an offset."""
    *stack, rows, columns = matrices(x)
    return (*stack, max(min(rows + min(offset, 0), columns - max(offset, 0)), 0))


def eigenvalues(x: Shape) -> Shape:
    """Return the shape of the eigenvalues of square matrices."""
    return squares(x)[:-1]


def eigenpairs(x: Shape) -> list[Shape]:
    """Return the shapes of the eigenvalues and the eigenvectors of square matrices."""
    return [eigenvalues(x), x]


def singular_values(x: Shape) -> Shape:
    """Return the shape of the singular values of matrices."""
    return diagonal(x, offset=0)


def svd(x: Shape, *, full_matrices: bool) -> list[Shape]:
    """Return the shapes of U, S and Vh in a singular value decomposition."""
    *stack, rows, columns = matrices(x)
    left, right = (rows, columns) if full_matrices else (min(rows, columns),) * 2
    return [(*stack, rows, left), singular_values(x), (*stack, right, columns)]


def qr(x: Shape, *, mode: str) -> list[Shape]:
    """Return the shapes of Q and R in a QR decomposition."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f"mode is {mode!r}, and must be 'reduced' or 'complete'")
    *stack, rows, columns = matrices(x)
    inner = rows if mode == "complete" else min(rows, columns)
    return [(*stack, rows, inner), (*stack, inner, columns)]


def solution(left: Shape, right: Shape) -> Shape:
    """Return the shape of the solution of the linear system `left @ x = right`."""
    return matmul(squares(left), right)


def pseudo_inverse(x: Shape, tolerance: Shape) -> Shape:
    """Return the shape of the pseudo-inverse, after checking that the tolerance broadcasts over the stack."""
    *stack, rows, columns = matrices(x)
    return (*broadcast_to(tolerance, shape=tuple(stack)), columns, rows)


def spectrum(x: Shape, *, s: Shape, axes: tuple[int, ...], norm: str) -> Shape:
    """Return the shape of a Fourier transform, which has the lengths `s` along `axes`."""
    if norm not in ("backward", "ortho", "forward"):
        raise ValueError(f"norm is {norm!r}, and must be 'backward', 'ortho' or 'forward'")
    if min(s, default=0) < 1 or len(s) != len(axes):
        raise ValueError(f"each of one or more axes needs a length above 0, and the lengths are {s}")
    lengths = dict(zip(_axes(axes, x), s, strict=True))
    return tuple(lengths.get(dimension, length) for dimension, length in enumerate(x))


def half_spectrum(x: Shape, *, s: Shape, axes: tuple[int, ...], norm: str) -> Shape:
    """Return the shape of a Fourier transform of real input, which omits the last axis's negative frequencies."""
    return _with_length(spectrum(x, s=s, axes=axes, norm=norm), axes[-1] % len(x), s[-1] // 2 + 1)


def _axes(axis: Axes, x: Shape) -> tuple[int, ...]:
    """Return `axis` as a tuple of non-negative axes of `x`. None means all axes."""
    return tuple(range(len(x))) if axis is None else normalize_axis_tuple(axis, len(x))


def _with_length(x: Shape, dimension: int, length: int) -> Shape:
    return (*x[:dimension], length, *x[dimension + 1 :])


def _total(lengths: Iterable[int]) -> int:
    """Return the sum of the lengths, which is unknown if any of them is."""
    listed = list(lengths)
    total: int = UNKNOWN if UNKNOWN in listed else sum(listed)
    return total


def _common_length(lengths: set[int], message: str) -> int:
    """Return the one length on which all known lengths agree, or raise ValueError with the message."""
    known = lengths - {UNKNOWN}
    if len(known) > 1:
        raise ValueError(message)
    return (known or lengths).pop()


def _common_shape(shapes: Iterable[Shape], where: str) -> Shape:
    """Return the one shape on which all shapes agree, or raise ValueError. `where` completes the message."""
    distinct, message = set(shapes), f"the shapes must be the same {where}"
    _common_length(set(map(len, distinct)), message)
    return tuple(_common_length(set(column), message) for column in zip(*distinct, strict=True))
