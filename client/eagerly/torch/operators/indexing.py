"""Lowerings of the operators that select elements by tensors of indices or by masks, and that find such indices.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

from collections.abc import Sequence

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.indices import index_key, leading_part, static_shape, without_wrapping
from eagerly.torch.operators.table import lowers
from eagerly.torch.operators.views import reshape
from eagerly.xp.arguments import run_op
from eagerly_core.errors import UnimplementedError
from eagerly_core.ops.specs import UNKNOWN


@lowers("index.Tensor", "_unsafe_index.Tensor")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[index_key(indices)]


@lowers("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not x.ndim:
        return x
    index = index if index.ndim else reshape(index, [1])
    return xp.take(x, without_wrapping(index), axis=dim)


@lowers("gather")
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    if index.size == 0:
        return xp.zeros(index.shape, dtype=x.dtype)
    if not x.ndim or not index.ndim:
        return xp.take(reshape(x, [-1]), without_wrapping(index), axis=0)
    axis = dim % x.ndim
    # torch lets the index be shorter than `x` along the other axes.
    x = leading_part(x, (*index.shape[:axis], UNKNOWN, *index.shape[axis + 1 :]))
    return xp.take_along_axis(x, without_wrapping(index), axis=axis)


@lowers("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = (x, mask) if x.shape == mask.shape else xp.broadcast_arrays(x, mask)
    return x[mask]


@lowers("nonzero")
def _nonzero(x: Tensor) -> Tensor:
    # A tensor without axes is searched as a vector, and its column of coordinates is then cut off.
    coordinates = xp.stack(xp.nonzero(x if x.ndim else reshape(x, [1])), axis=1)
    return leading_part(coordinates, (UNKNOWN, x.ndim))


@lowers("repeat_interleave.Tensor")
def _repeated_positions(repeats: Tensor, *, output_size: int | None) -> Tensor:
    if output_size is None:
        raise UnimplementedError("with a tensor of repeats, it needs the argument output_size.")
    (length,) = static_shape([output_size])
    return run_op("repeat", xp.arange(*static_shape(repeats.shape)), repeats, axis=0, length=length)


@lowers("isin.Tensor_Tensor")
def _is_in(x: Tensor, candidates: Tensor, *, assume_unique: bool, invert: bool) -> Tensor:
    return xp.isin(x, candidates, invert=invert)


@lowers("_unique2")
def _unique(x: Tensor, _sorted: bool, return_inverse: bool, return_counts: bool) -> list[Tensor]:
    unique = xp.unique_all(x)
    omitted = xp.zeros(0, dtype=xp.int64)  # torch returns an empty tensor for a result that was not requested.
    inverse = unique.inverse_indices if return_inverse else omitted
    return [unique.values, inverse, unique.counts if return_counts else omitted]
