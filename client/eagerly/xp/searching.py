"""Sorting, searching and set functions.

Where the length of a result depends on the data, the function waits until the task that runs the op has reported
that length.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import TensorLike, as_tensor, integer, run_op, run_tuple_op
from eagerly.xp.manipulation import take
from eagerly_core.errors import InvalidArgumentError


class UniqueAll(NamedTuple):
    """The result of `unique_all`.

    Attributes:
        values: The distinct elements, in ascending order.
        indices: The position in the flattened input at which each of `values` first occurs.
        inverse_indices: For each element of the input, its position in `values`.
        counts: How often each of `values` occurs in the input.
    """

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """The result of `unique_counts`.

    Attributes:
        values: The distinct elements, in ascending order.
        counts: How often each of `values` occurs in the input.
    """

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """The result of `unique_inverse`.

    Attributes:
        values: The distinct elements, in ascending order.
        inverse_indices: For each element of the input, its position in `values`.
    """

    values: Tensor
    inverse_indices: Tensor


def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """Sort the elements along an axis.

    Args:
        x: The input tensor.
        axis: The axis to sort along.
        descending: Put the largest element first.
        stable: Ignored. The array API standard requires this argument.

    Returns:
        A sorted tensor with the shape of `x`.
    """
    return run_op("sort", as_tensor(x), axis=integer(axis, "axis"), descending=bool(descending))


def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """Find the indices that sort a tensor along an axis.

    Args:
        x: The input tensor.
        axis: The axis to sort along.
        descending: Put the largest element first.
        stable: Ignored, because equal elements always keep their order.

    Returns:
        Integer indices with the shape of `x`, which `take_along_axis` accepts.
    """
    return run_op("argsort", as_tensor(x), axis=integer(axis, "axis"), descending=bool(descending))


def searchsorted(
    x1: Tensor, x2: TensorLike, /, *, side: Literal["left", "right"] = "left", sorter: Tensor | None = None
) -> Tensor:
    """Find the positions at which values would be inserted into a sorted vector to keep it sorted.

    Args:
        x1: A vector in ascending order, or in any order if `sorter` is given.
        x2: The values to insert.
        side: Whether a value goes before (`"left"`) or after (`"right"`) the elements that equal it.
        sorter: The indices that sort `x1`, as `argsort` returns them.

    Returns:
        Integer positions with the shape of `x2`.
    """
    if side not in ("left", "right"):
        raise InvalidArgumentError(f"side is {side!r}. Use 'left' or 'right'.")
    return run_op("searchsorted", x1 if sorter is None else take(x1, sorter), x2, side=side)


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """Find the indices of the elements that are not zero.

    The result's length depends on the data, so outside a traced function this call waits for the task.

    Args:
        x: A tensor with at least one axis.

    Returns:
        One vector of indices for each axis of `x`. The elements are listed in row-major order.
    """
    return tuple(run_tuple_op("nonzero", x))


def isin(x1: TensorLike, x2: TensorLike, /, *, invert: bool = False) -> Tensor:
    """Test whether each element of one tensor occurs in another.

    Args:
        x1: The elements to look for.
        x2: The elements to search among, in any shape.
        invert: Test whether each element is absent instead.

    Returns:
        A boolean tensor with the shape of `x1`.
    """
    found = run_op("isin", x1, x2)
    return ~found if invert else found


def unique_values(x: Tensor, /) -> Tensor:
    """Find the distinct elements.

    The result's length depends on the data, so outside a traced function this call waits for the task.

    Args:
        x: The input tensor, which is flattened. Each NaN counts as a distinct element.

    Returns:
        A vector of the distinct elements, in ascending order.
    """
    return run_op("unique_values", x)


def unique_all(x: Tensor, /) -> UniqueAll:
    """Find the distinct elements, with their first positions, inverse indices and counts.

    The result's length depends on the data, so outside a traced function this call waits for the task.

    Args:
        x: The input tensor, which is flattened. Each NaN counts as a distinct element.

    Returns:
        A named tuple `(values, indices, inverse_indices, counts)`. `indices` holds the first position of each value in
        the flattened `x`, and `values[inverse_indices]` reconstructs `x`.
    """
    return UniqueAll(*run_tuple_op("unique_all", x))


def unique_counts(x: Tensor, /) -> UniqueCounts:
    """Find the distinct elements, and count how often each occurs.

    The result's length depends on the data, so outside a traced function this call waits for the task.

    Args:
        x: The input tensor, which is flattened. Each NaN counts as a distinct element.

    Returns:
        A named tuple `(values, counts)` of two vectors.
    """
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """Find the distinct elements, and the indices that reconstruct the input from them.

    The result's length depends on the data, so outside a traced function this call waits for the task.

    Args:
        x: The input tensor, which is flattened. Each NaN counts as a distinct element.

    Returns:
        A named tuple `(values, inverse_indices)`, where `values[inverse_indices]` reconstructs `x`.
    """
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)
