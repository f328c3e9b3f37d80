"""Products of matrices and vectors, which both `xp` and `xp.linalg` export."""

from __future__ import annotations

import math
from collections.abc import Sequence

from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import TensorLike, as_tensor, axis_in, integer, integers, run_op
from eagerly.xp.manipulation import moveaxis, permute_dims, reshape
from eagerly_core.errors import InvalidArgumentError


def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Compute the matrix product, as `x1 @ x2` does.

    Args:
        x1: A vector of shape `(K,)`, or matrices of shape `(..., M, K)`.
        x2: A vector of shape `(K,)`, or matrices of shape `(..., K, N)`. The leading axes broadcast.

    Returns:
        The product, of shape `(..., M, N)`. The axis `M` or `N` is absent if its operand is a vector.
    """
    return run_op("matmul", x1, x2)


def matrix_transpose(x: Tensor, /) -> Tensor:
    """Transpose each matrix, as `x.mT` does.

    Args:
        x: A matrix or a stack of matrices, of shape `(..., M, N)`.

    Returns:
        A tensor of shape `(..., N, M)`.
    """
    return as_tensor(x).mT


def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """Compute the dot products of vectors along an axis.

    Args:
        x1: The first vectors. Complex values are conjugated.
        x2: The second vectors. The other axes broadcast with those of `x1`.
        axis: The axis that holds the vectors.

    Returns:
        The dot products, without `axis`.
    """
    return run_op("vecdot", *[x if axis == -1 else moveaxis(x, axis, -1) for x in (x1, x2)])


def tensordot(x1: Tensor, x2: Tensor, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> Tensor:
    """Contract two tensors: multiply their elements, and sum over pairs of axes.

    Args:
        x1: The first tensor.
        x2: The second tensor.
        axes: A number `n`, which pairs the last `n` axes of `x1` with the first `n` axes of `x2`, or two sequences that
            list the paired axes of each tensor.

    Returns:
        A tensor with the remaining axes of `x1`, followed by the remaining axes of `x2`.

    Raises:
        InvalidArgumentError: Two paired axes differ in length.
    """
    x1, x2 = as_tensor(x1), as_tensor(x2)
    if not isinstance(axes, tuple | list):
        axes = list(range(-integer(axes, "axes"), 0)), list(range(axes))
    (summed1, kept1), (summed2, kept2) = _partition_axes(x1, axes[0]), _partition_axes(x2, axes[1])
    lengths1, lengths2 = [x1.shape[axis] for axis in summed1], [x2.shape[axis] for axis in summed2]
    if lengths1 != lengths2:
        raise InvalidArgumentError(f"tensordot cannot pair axes of the lengths {lengths1} with {lengths2}.")
    rows, columns = [x1.shape[axis] for axis in kept1], [x2.shape[axis] for axis in kept2]
    left = reshape(permute_dims(x1, kept1 + summed1), (math.prod(rows), math.prod(lengths1)))
    right = reshape(permute_dims(x2, summed2 + kept2), (math.prod(lengths2), math.prod(columns)))
    return reshape(left @ right, rows + columns)


def _partition_axes(x: Tensor, axes: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the axes of `x` that are summed over, as non-negative numbers, and the remaining axes."""
    summed = [axis_in(axis, x.ndim) for axis in integers(axes, "An axis")]
    return summed, [axis for axis in range(x.ndim) if axis not in summed]
