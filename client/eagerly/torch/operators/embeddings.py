"""Lowerings of the operators that look up rows of an embedding table. The table's gradient is always dense.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

from eagerly import xp
from eagerly.gradients.tape import stop_gradient
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.indices import leading_part, positions, static_shape, without_wrapping
from eagerly.torch.operators.scattering import add_at, reduce_at
from eagerly.torch.operators.table import lowers
from eagerly_core.ops.specs import UNKNOWN

_MEAN, _MAX = 1, 2  # These are torch's codes for the modes of a bag. The sum has the code 0.


@lowers("embedding")
def _embedding(weight: Tensor, ids: Tensor, padding_idx: int, scale_grad_by_freq: bool, _sparse: bool) -> Tensor:
    checked_ids = without_wrapping(ids)
    rows = xp.take(weight, checked_ids, axis=0)
    if scale_grad_by_freq:
        constant = stop_gradient(rows)
        # `rows - constant` is zero, so dividing it changes only the gradient.
        rows = constant + (rows - constant) / _frequencies(checked_ids, weight.shape[0], rows)
    if padding_idx >= 0:  # The padding row is looked up like any other, but gets no gradient.
        rows = xp.where(xp.expand_dims(ids == padding_idx, -1), stop_gradient(rows), rows)
    return rows


@lowers("embedding_dense_backward")
def _embedding_gradient(
    gradient: Tensor, ids: Tensor, row_count: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    if scale_grad_by_freq:
        gradient = gradient / _frequencies(ids, row_count, gradient)
    gradient = xp.where(xp.expand_dims(ids == padding_idx, -1), 0, gradient)
    return add_at(xp.zeros((row_count, gradient.shape[-1]), dtype=gradient.dtype), (ids,), gradient)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
) -> list[Tensor | None]:
    """Return the reduced rows of each bag. The other three results serve only torch's own backward pass."""
    bag_count = static_shape(offsets.shape)[0]
    if include_last_offset:  # The last offset ends the last bag, and starts none.
        bag_count -= 1
    rows = _embedding(weight, ids, -1, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        rows = rows * xp.expand_dims(per_sample_weights, -1)
    # The padding and any ids after the last offset go to an extra bag, which is dropped at the end.
    bag_numbers = xp.searchsorted(offsets, positions(ids, 0), side="right") - 1
    if padding_idx >= 0:
        bag_numbers = xp.where(ids == padding_idx, bag_count, bag_numbers)
    shape = (bag_count + 1, weight.shape[1])
    bag_sizes = add_at(xp.zeros((bag_count + 1, 1), dtype=xp.int64), (bag_numbers,), 1)
    if mode == _MAX:
        largest = reduce_at(xp.full(shape, -xp.inf, dtype=rows.dtype), (bag_numbers,), rows, "max")
        result = xp.where(bag_sizes == 0, 0, largest)
    else:
        result = add_at(xp.zeros(shape, dtype=rows.dtype), (bag_numbers,), rows)
    if mode == _MEAN:
        result = result / xp.astype(xp.maximum(bag_sizes, 1), rows.dtype)
    return [leading_part(result, (bag_count, UNKNOWN)), None, None, None]


def _frequencies(ids: Tensor, row_count: int, rows: Tensor) -> Tensor:
    """Return how often each id occurs among the ids, in a shape and a dtype by which `rows` can be divided."""
    counts = add_at(xp.zeros((row_count, 1), dtype=xp.int64), (ids,), 1)
    return xp.astype(xp.take(counts, ids, axis=0), rows.dtype)
