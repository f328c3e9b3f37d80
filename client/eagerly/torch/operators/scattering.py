"""Lowerings of the operators that return a copy of a tensor in which some elements are replaced or accumulated into.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

from collections.abc import Sequence
from typing import Any

from eagerly import xp
from eagerly.tensors.indices import normalise
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.indices import (
    along,
    index_key,
    leading_part,
    positions,
    scalar_of,
    slice_key,
    static_shape,
    without_wrapping,
)
from eagerly.torch.operators.table import lowers
from eagerly.torch.operators.views import reshape
from eagerly.xp.arguments import run_op

Key = tuple[Any, ...]

_REDUCTIONS = {"amax": "max", "amin": "min", "multiply": "prod", "prod": "prod"}


def set_at(x: Tensor, key: Key, value: Any) -> Tensor:
    """Return a copy of `x` in which `x[key]` is replaced by the value."""
    return _write("setitem", x, key, value)


def add_at(x: Tensor, key: Key, value: Any) -> Tensor:
    """Return a copy of `x` in which the value is added to `x[key]`, once for each time that an element is selected."""
    return _write("add_at", x, key, value)


def reduce_at(x: Tensor, key: Key, value: Any, reduction: str) -> Tensor:
    """Do what `add_at` does, but with the reduction "max", "min" or "prod" in place of the sum."""
    return _write("reduce_at", x, key, value, reduction=reduction)


def _write(name: str, x: Tensor, key: Key, value: Any, **attributes: Any) -> Tensor:
    index = normalise(key, x.shape)
    return run_op(name, x, scalar_of(value, x.dtype), *index.operands, pattern=index.pattern, **attributes)


@lowers("select_scatter")
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: int | Tensor) -> Tensor:
    return set_at(x, along(dim % x.ndim, index), source)


@lowers("slice_scatter")
def _slice_scatter(x: Tensor, source: Tensor, dim: int, start: Any, end: Any, step: int) -> Tensor:
    key = slice_key(x, dim % x.ndim, start, end, step)
    return source if key is None else set_at(x, along(dim % x.ndim, key), source)


@lowers("diagonal_scatter")
def _diagonal_scatter(x: Tensor, source: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    (length,) = static_shape(source.shape[-1:])
    first_row, first_column = max(-offset, 0), max(offset, 0)
    key = (..., xp.arange(first_row, first_row + length), xp.arange(first_column, first_column + length))
    return xp.moveaxis(set_at(xp.moveaxis(x, (dim1, dim2), (-2, -1)), key, source), (-2, -1), (dim1, dim2))


@lowers("index_put", "_unsafe_index_put")
def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    return (add_at if accumulate else set_at)(x, index_key(indices), values)


@lowers("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return reshape(_index_put(reshape(x, [-1]), [reshape(index, [-1])], reshape(source, [-1]), accumulate), x.shape)


@lowers("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = (x, mask) if x.shape == mask.shape else xp.broadcast_arrays(x, mask)
    if source.size == 0:
        return x
    # The nth true element of the mask takes the nth element of the source.
    counts = xp.cumulative_sum(reshape(mask, [-1]), dtype=xp.int64)
    return xp.where(mask, reshape(xp.take(reshape(source, [-1]), xp.maximum(counts - 1, 0)), x.shape), x)


@lowers("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None) -> Tensor:
    return _scatter_reduce(x, dim, index, source, reduce, include_self=True)


@lowers("scatter_add")
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter_reduce(x, dim, index, source, "sum", include_self=True)


@lowers("scatter_reduce.two")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None, *, include_self: bool
) -> Tensor:
    if index.size == 0:
        return x
    target, index = _with_an_axis(x), _with_an_axis(index)
    if isinstance(source, Tensor) and source.ndim:
        source = leading_part(source, index.shape)
    # Along `dim` the index chooses the position. Along every other axis, an element keeps its own position.
    key = [
        reshape(positions(index, axis), [-1, *[1] * (index.ndim - axis - 1)])
        if axis != dim % index.ndim
        else without_wrapping(index)
        for axis in range(index.ndim)
    ]
    result = _combine(target, tuple(key), source, reduce, include_self)
    return result if x.ndim else reshape(result, [])


@lowers("index_reduce")
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool) -> Tensor:
    target = _with_an_axis(x)
    key = along(dim % target.ndim, without_wrapping(_with_an_axis(index)))
    result = _combine(target, key, source, reduce, include_self)
    return result if x.ndim else reshape(result, [])


def _with_an_axis(x: Tensor) -> Tensor:
    return x if x.ndim else reshape(x, [1])


def _combine(x: Tensor, key: Key, source: Any, reduce: str | None, include_self: bool) -> Tensor:
    """Reduce the source into `x[key]` with one of torch's named reductions, or with None, overwrite `x[key]`."""
    if reduce is None:
        return set_at(x, key, source)
    reduction = _REDUCTIONS.get(reduce)  # This is None for a sum or a mean.
    if not include_self:
        x = set_at(x, key, _identity_element(reduction, x))
    if reduction is not None:
        return reduce_at(x, key, source, reduction)
    total = add_at(x, key, source)
    if reduce != "mean":
        return total
    counts = add_at(xp.full_like(x, int(include_self), dtype=xp.int64), key, 1)
    divisor = xp.astype(xp.maximum(counts, 1), x.dtype)
    return total // divisor if xp.isdtype(x.dtype, "integral") else total / divisor


def _identity_element(reduction: str | None, x: Tensor) -> float:
    """Return the value that leaves any element of `x` unchanged in a reduction. None stands for the sum."""
    if reduction is None:
        return 0
    if reduction == "prod":
        return 1
    if x.dtype == xp.bool:
        return reduction == "min"
    low, high = (xp.iinfo(x.dtype).min, xp.iinfo(x.dtype).max) if x.dtype.kind in "iu" else (-xp.inf, xp.inf)
    return low if reduction == "max" else high
