"""Lowerings of the operators that select elements by tensors of indices or by masks."""

from collections.abc import Sequence
from typing import Any

from eagerly import xp
from eagerly.gradients.tape import stop_gradient
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.table import lowers
from eagerly.torch.operators.views import reshape
from eagerly.xp.manipulation import slice_along_axis
from eagerly_core.ops.specs import UNKNOWN


def index_key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Return the NumPy index for torch's list of indices, in which None takes a whole axis and uint8 is a mask."""
    return tuple(
        slice(None) if index is None else index != 0 if index.dtype == xp.uint8 else index for index in indices
    )


def without_wrapping(index: Tensor) -> Tensor:
    """Return indices in which a negative one is too large for any axis, so that it fails as it does in torch."""
    return xp.astype(index, xp.uint32)


@lowers("index.Tensor", "_unsafe_index.Tensor")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[index_key(indices)]


@lowers("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not x.ndim:
        return x
    return xp.take(x, index if index.ndim else reshape(index, [1]), axis=dim)


@lowers("gather")
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    if index.size == 0:
        return xp.zeros(index.shape, dtype=x.dtype)
    if not x.ndim or not index.ndim:
        return reshape(xp.take(reshape(x, [-1]), index, axis=0), index.shape)
    for axis, length in enumerate(index.shape):  # The index may be shorter than `x` on the other axes.
        if axis != dim % x.ndim and UNKNOWN not in (length, x.shape[axis]) and length != x.shape[axis]:
            x = slice_along_axis(x, axis, slice(length))
    return xp.take_along_axis(x, index, axis=dim % x.ndim)


@lowers("embedding")
def _embedding(weight: Tensor, ids: Tensor, padding_idx: int, scale_grad_by_freq: bool, _sparse: bool) -> Tensor:
    rows = xp.take(weight, without_wrapping(ids), axis=0)
    if padding_idx >= 0:
        rows = xp.where(xp.expand_dims(ids == padding_idx, -1), stop_gradient(rows), rows)
    return rows
