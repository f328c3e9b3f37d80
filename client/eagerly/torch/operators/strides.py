"""Lowerings of the operators that address a tensor's storage by strides.

eagerly's tensors have no visible layout. So these lowerings flatten a tensor in the order in which torch would store
it, which is not row-major after a transposition, and index that vector. They refuse to reach outside the tensor.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

import math
from collections.abc import Sequence

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.indices import leading_part, static_shape
from eagerly.torch.operators.scattering import set_at
from eagerly.torch.operators.table import lowers
from eagerly.torch.operators.views import permute, reshape
from eagerly_core.errors import UnimplementedError


@lowers("as_strided")
def _as_strided(
    x: Tensor, size: Sequence[int], stride: Sequence[int], start: int | None, *, dim_order: list[int], offset: int
) -> Tensor:
    return xp.take(_storage(x, dim_order), _addresses(x, size, stride, 0 if start is None else start - offset))


@lowers("as_strided_scatter")
def _as_strided_scatter(
    x: Tensor,
    source: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    start: int | None,
    *,
    dim_order: list[int],
    offset: int,
) -> Tensor:
    addresses = _addresses(x, size, stride, 0 if start is None else start - offset)
    stored_result = reshape(set_at(_storage(x, dim_order), (addresses,), source), [x.shape[axis] for axis in dim_order])
    return permute(stored_result, [dim_order.index(axis) for axis in range(x.ndim)])


@lowers("resize", "resize_")
def _resize(x: Tensor, size: Sequence[int], *, dim_order: list[int], offset: int) -> Tensor:
    if tuple(size) == x.shape:
        return x
    storage = _storage(x, dim_order)
    count = math.prod(static_shape(size))
    missing_count = count - len(storage)
    return reshape(xp.pad(storage, (0, missing_count)) if missing_count > 0 else leading_part(storage, (count,)), size)


@lowers("unfold")
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return leading_part(reshape(x, [1]), (size,))
    axis = dim % x.ndim
    length, size = static_shape([x.shape[axis], size])
    starts = reshape(xp.arange(0, length - size + 1, step), [(length - size) // step + 1, 1])
    window_positions = starts + xp.arange(size)
    return xp.moveaxis(xp.take(x, window_positions, axis=axis), axis + 1, -1)


def _storage(x: Tensor, dim_order: list[int]) -> Tensor:
    """Return the elements of `x` as a vector, in the order in which torch would store them."""
    return reshape(permute(x, dim_order), [math.prod(x.shape)])


def _addresses(x: Tensor, size: Sequence[int], stride: Sequence[int], start: int) -> Tensor:
    """Return the position in the storage of `x` of each element of a strided view."""
    lengths_and_steps = list(zip(static_shape(size), static_shape(stride), strict=True))
    last = start + sum((length - 1) * step for length, step in lengths_and_steps)
    if 0 not in size and (start < 0 or last >= math.prod(x.shape)):
        raise UnimplementedError("it reaches outside its input. Apply it to the tensor of which the input is a view.")
    addresses = xp.full((), start, dtype=xp.int64)
    for length, step in lengths_and_steps:
        addresses = xp.expand_dims(addresses, -1) + xp.arange(length) * step
    return addresses
