"""Kernels that select or replace parts of a tensor, by slices or by tensors of indices.

`vector` and `scalar` check the shape of an input, and convert it to a list of Python ints or to one int.
`reserve` allocates nothing. It checks that an array would fit in the worker's memory limit.
"""

import functools

import numpy as np

from eagerly_core.errors import UnimplementedError
from eagerly_core.ops.specs import Array
from eagerly_server.tensorflow.indices import gather, gather_nd, scalar, scatter_nd, strided_index, vector
from eagerly_server.tensorflow.kernels.creation import filled
from eagerly_server.tensorflow.kernels.table import implements
from eagerly_server.tensorflow.memory import reserve
from eagerly_server.tensorflow.tensors import zeros


@implements("Slice", is_cheap=True)
def _slice(x: Array, begin: Array, size: Array) -> Array:
    index = []
    for start, count, length in zip(vector(begin, "begin"), vector(size, "size"), x.shape, strict=True):
        stop = length if count == -1 else start + count
        if not 0 <= start <= stop <= length:
            raise ValueError(f"begin={begin.tolist()} and size={size.tolist()} do not fit the shape {list(x.shape)}")
        index.append(slice(start, stop))
    return x[tuple(index)] if index else x


@implements("StridedSlice", is_cheap=True)
def _strided_slice(
    x: Array,
    begin: Array,
    end: Array,
    strides: Array,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Array:
    return x[strided_index(begin, end, strides, begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)]


@implements("StridedSliceGrad")
def _strided_slice_gradient(
    shape: Array,
    begin: Array,
    end: Array,
    strides: Array,
    gradient: Array,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Array:
    index = strided_index(begin, end, strides, begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    result = zeros(vector(shape, "shape"), gradient.dtype)
    if result[index].shape != gradient.shape:
        raise ValueError(f"dy must have the shape {list(result[index].shape)}, not {list(gradient.shape)}")
    result[index] = gradient
    return result


@implements("TensorStridedSliceUpdate")
def _strided_slice_update(
    x: Array,
    begin: Array,
    end: Array,
    strides: Array,
    value: Array,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Array:
    index = strided_index(begin, end, strides, begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    result = filled(x.shape, x)
    if result[index].size:
        result[index] = value
    return result


@implements("Gather", "GatherV2", is_cheap=True)
def _gather(params: Array, indices: Array, axis: Array | None = None, *, batch_dims: int = 0) -> Array:
    position = 0 if axis is None else scalar(axis, "axis")
    if position == 0 and batch_dims:  # TensorFlow interprets this as the first axis after the batch.
        position = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    return gather(params, indices, position, batch_dims)


@implements("GatherNd", is_cheap=True)
def _gather_nd(params: Array, indices: Array, *, bad_indices_policy: str = "") -> Array:
    refuse_ignoring(bad_indices_policy)
    if not params.ndim:
        raise ValueError("params must have at least one axis")
    return gather_nd(params, indices)


@implements("ScatterNd")
def _scatter_nd(indices: Array, updates: Array, shape: Array, *, bad_indices_policy: str = "") -> Array:
    refuse_ignoring(bad_indices_policy)
    result = zeros(vector(shape, "shape"), updates.dtype)
    scatter_nd(result, indices, updates, np.add)
    return result


def _scatter_into_copy(
    combine: np.ufunc | None, x: Array, indices: Array, updates: Array, *, bad_indices_policy: str = ""
) -> Array:
    refuse_ignoring(bad_indices_policy)
    result = filled(x.shape, x)
    scatter_nd(result, indices, updates, combine)
    return result


SCATTER_COMBINERS = {"Update": None, "Add": np.add, "Sub": np.subtract, "Min": np.minimum, "Max": np.maximum}
"""The last word of each scatter op's name, with the function that combines an element with its update."""

for _name, _combine in SCATTER_COMBINERS.items():
    implements(f"TensorScatter{_name}")(functools.partial(_scatter_into_copy, _combine))


def refuse_ignoring(bad_indices_policy: str) -> None:
    """Raise UnimplementedError if an op asks that indices which are out of range be ignored."""
    if bad_indices_policy == "IGNORE":
        raise UnimplementedError(
            "eagerly lacks bad_indices_policy='IGNORE'. Leave out the indices that are out of range"
        )


@implements("Where")
def _where(condition: Array) -> Array:
    # NumPy builds the indices of each axis and then copies them into the result, so twice the memory is needed.
    reserve((2, int(np.count_nonzero(condition)), condition.ndim), np.dtype(np.int64))
    return np.argwhere(condition).astype(np.int64, copy=False)
