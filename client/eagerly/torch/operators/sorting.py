"""Lowerings of the operators that sort, search, or select elements by their rank.

An operator that returns values and their indices finds the indices first and then gathers the values. So among equal
elements, only the one whose index is returned gets a gradient, as in torch.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

from collections.abc import Callable

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.promotion import Operand, cast, common_dtype
from eagerly.torch.operators.table import lowers
from eagerly.xp.manipulation import slice_along_axis


def _select(x: Tensor, dim: int, find: Callable[[int], Tensor], *, keepdim: bool = True) -> list[Tensor]:
    """Return the values and the indices that `find(axis)` chooses. A tensor without axes gives itself and 0."""
    if not x.ndim:
        return [x, xp.zeros_like(x, dtype=xp.int64)]
    indices = find(dim % x.ndim)
    results = [xp.take_along_axis(x, indices, axis=dim), indices]
    return results if keepdim else [xp.squeeze(result, dim) for result in results]


def _ranked(x: Tensor, axis: int, ranks: slice, *, descending: bool = False) -> Tensor:
    """Return the indices of the elements that a stable sort would put at these positions."""
    return slice_along_axis(xp.argsort(x, axis=axis, descending=descending), axis, ranks)


@lowers("max.dim")
def _max(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return _select(x, dim, lambda axis: xp.argmax(x, axis=axis, keepdims=True), keepdim=keepdim)


@lowers("min.dim")
def _min(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return _select(x, dim, lambda axis: xp.argmin(x, axis=axis, keepdims=True), keepdim=keepdim)


@lowers("sort", "sort.stable")
def _sort(x: Tensor, dim: int, descending: bool, **_stable: bool) -> list[Tensor]:
    return _select(x, dim, lambda axis: xp.argsort(x, axis=axis, descending=descending))


@lowers("topk")
def _top_k(x: Tensor, k: int, dim: int, largest: bool, _is_sorted: bool) -> list[Tensor]:
    return _select(x, dim, lambda axis: _ranked(x, axis, slice(k), descending=largest))


@lowers("kthvalue")
def _kth_smallest(x: Tensor, k: int, dim: int, keepdim: bool) -> list[Tensor]:
    return _select(x, dim, lambda axis: _ranked(x, axis, slice(k - 1, k)), keepdim=keepdim)


@lowers("median.dim")
def _median_along(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """Return the lower of the middle elements, or the first NaN if there is one."""

    def find(axis: int) -> Tensor:
        middle = (x.shape[axis] - 1) // 2
        is_nan = xp.isnan(x)
        first_nan = xp.argmax(is_nan, axis=axis, keepdims=True)
        return xp.where(
            xp.any(is_nan, axis=axis, keepdims=True), first_nan, _ranked(x, axis, slice(middle, middle + 1))
        )

    return _select(x, dim, find, keepdim=keepdim)


@lowers("median")
def _median(x: Tensor) -> Tensor:
    """Return the median of all elements. It is taken as a maximum, so that equal elements share its gradient."""
    if x.size == 0:
        return xp.mean(x)
    median, _ = _median_along(xp.reshape(x, (-1,)), 0, keepdim=False)
    lowest = xp.min(x) if x.dtype.kind in "iu" else -xp.inf
    return xp.max(xp.where(x > median, lowest, x))


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def _search_sorted(
    boundaries: Tensor, x: Operand, *, right: bool, side: str | None = None, sorter: Tensor | None = None, **_: bool
) -> Tensor:
    dtype = common_dtype(boundaries, x)
    is_right = right or side == "right"
    boundaries = cast(boundaries if sorter is None else xp.take_along_axis(boundaries, sorter, axis=-1), dtype)
    values = cast(x, dtype) if isinstance(x, Tensor) else xp.full((), cast(x, dtype), dtype=dtype)
    if boundaries.ndim == 1:
        return xp.searchsorted(boundaries, values, side="right" if is_right else "left")
    # The op searches only one sequence, so for a batch this counts the boundaries that precede each value.
    is_after = (xp.greater if is_right else xp.greater_equal)(boundaries[..., None, :], values[..., None])
    return xp.sum(~is_after, axis=-1)


@lowers("bucketize.Tensor", "bucketize.Scalar")
def _bucketize(x: Operand, boundaries: Tensor, *, right: bool, **_out_int32: bool) -> Tensor:
    return _search_sorted(boundaries, x, right=right)
