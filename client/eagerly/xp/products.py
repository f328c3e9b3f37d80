"""Products of matrices and vectors."""

import math
from collections.abc import Sequence

from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import TensorLike, as_tensor, axis_in, integer, integers, run_op
from eagerly.xp.manipulation import moveaxis, permute_dims, reshape
from eagerly_core.errors import InvalidArgumentError


def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 @ x2`."""
    return run_op("matmul", x1, x2)


def matrix_transpose(x: Tensor, /) -> Tensor:
    """The tensor with its last two axes swapped."""
    return as_tensor(x).mT


def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along an axis, with those of x1 conjugated."""
    return run_op("vecdot", *[x if axis == -1 else moveaxis(x, axis, -1) for x in (x1, x2)])


def tensordot(x1: Tensor, x2: Tensor, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> Tensor:
    """The sum of products over the given axes of each, or over so many last axes of x1 and first axes of x2."""
    x1, x2 = as_tensor(x1), as_tensor(x2)
    if not isinstance(axes, tuple | list):
        axes = list(range(-integer(axes, "axes"), 0)), list(range(axes))
    (summed1, kept1), (summed2, kept2) = _partition_axes(x1, axes[0]), _partition_axes(x2, axes[1])
    lengths, lengths2 = [x1.shape[axis] for axis in summed1], [x2.shape[axis] for axis in summed2]
    if lengths != lengths2:
        raise InvalidArgumentError(f"tensordot cannot pair axes of the lengths {lengths} with {lengths2}.")
    rows, columns = [x1.shape[axis] for axis in kept1], [x2.shape[axis] for axis in kept2]
    left = reshape(permute_dims(x1, kept1 + summed1), (math.prod(rows), math.prod(lengths)))
    right = reshape(permute_dims(x2, summed2 + kept2), (math.prod(lengths), math.prod(columns)))
    return reshape(left @ right, rows + columns)


def _partition_axes(x: Tensor, axes: Sequence[int]) -> tuple[list[int], list[int]]:
    summed = [axis_in(axis, x.ndim) for axis in integers(axes, "An axis")]
    return summed, [axis for axis in range(x.ndim) if axis not in summed]
