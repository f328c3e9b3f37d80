"""Kernels that group the rows of a tensor: by equal values, by segment id, or by partition index.

A *segment* is the set of rows that have the same id.
`reserve_bytes` allocates nothing. It checks that an allocation would fit in the worker's memory limit.
"""

import functools
from typing import Any

import numpy as np

from eagerly_core.ops.specs import Array, DType, category, is_bfloat16, is_half
from eagerly_server.tensorflow.indices import check_indices, gather, scalar, scatter
from eagerly_server.tensorflow.kernels.creation import filled
from eagerly_server.tensorflow.kernels.shapes import INT32
from eagerly_server.tensorflow.kernels.table import implements
from eagerly_server.tensorflow.memory import reserve_bytes
from eagerly_server.tensorflow.tensors import zeros
from eagerly_server.tensorflow.variants import ITEM_BYTES


@implements("Unique", outputs="y idx")
def _unique(x: Array, *, out_idx: DType = INT32) -> tuple[Array, Array]:
    """Return the distinct values in the order of their first appearance, and each element's position among them."""
    _check_vectors(x)
    _, first_positions, positions_in_sorted = np.unique(
        _sortable(x), return_index=True, return_inverse=True, equal_nan=False
    )
    order = np.argsort(first_positions)
    return x[first_positions[order]], np.argsort(order).astype(out_idx)[positions_in_sorted]


@implements("UniqueWithCounts", outputs="y idx count")
def _unique_with_counts(x: Array, *, out_idx: DType = INT32) -> tuple[Array, Array, Array]:
    values, positions = _unique(x, out_idx=out_idx)
    return values, positions, np.bincount(positions).astype(out_idx)


@implements("ListDiff", outputs="out idx")
def _difference(x: Array, y: Array, *, out_idx: DType = INT32) -> tuple[Array, Array]:
    _check_vectors(x, y)
    excluded = set(y.tolist())  # `np.isin` takes quadratic time on strings.
    positions = np.array([index for index, value in enumerate(x.tolist()) if value not in excluded], out_idx)
    return x[positions], positions


def _unsorted_segments(combine: np.ufunc, data: Array, ids: Array, segment_count: Array) -> Array:
    """Reduce the slices that have the same id. A slice with a negative id is left out."""
    _check_prefix(ids, data)
    shape = (scalar(segment_count, "num_segments"), *data.shape[ids.ndim :])
    result = filled(shape, np.array(_initial_value(combine, data.dtype), data.dtype))
    if ids.size and ids.min() < 0:
        data, ids = data[ids >= 0], ids[ids >= 0]
    if data.size:
        check_indices(ids, len(result))
        scatter(result, ids, data, combine)
    return result


for _name, _combine in {"Sum": np.add, "Prod": np.multiply, "Max": np.maximum, "Min": np.minimum}.items():
    implements(f"UnsortedSegment{_name}")(functools.partial(_unsorted_segments, _combine))


def _initial_value(combine: np.ufunc, dtype: DType) -> Any:
    """Return the result for an empty segment. For a maximum or a minimum, that is the dtype's finite limit."""
    if combine.identity is not None:
        return combine.identity
    if category(dtype) != "f":
        return np.iinfo(dtype).min if combine is np.maximum else np.iinfo(dtype).max
    largest = np.nextafter(np.array(np.inf, dtype), np.array(0, dtype))  # `np.finfo` does not know bfloat16.
    return -largest if combine is np.maximum else largest


def _sorted_segments(reduction: str, data: Array, ids: Array, segment_count: Array | None = None) -> Array:
    """Reduce the rows that have the same id, where the ids are in order. An empty segment gives zeros."""
    _check_vectors(ids)
    _check_prefix(ids, data)
    if (ids[1:] < ids[:-1]).any():
        raise ValueError("the segment ids are not sorted")
    implied_count = int(ids[-1]) + 1 if ids.size else 0
    count = implied_count if segment_count is None else scalar(segment_count, "num_segments")
    check_indices(ids, count)
    result = zeros((count, *data.shape[1:]), data.dtype)
    present_ids, starts, sizes = np.unique(ids, return_index=True, return_counts=True)
    sums = np.add.reduceat(data, starts, dtype=np.float32 if is_half(data.dtype) else data.dtype)
    result[present_ids] = _scaled(reduction, sums, sizes)
    return result


def _sparse_segments(reduction: str, data: Array, rows: Array, ids: Array, segment_count: Array | None = None) -> Array:
    return _sorted_segments(reduction, gather(data, rows), ids, segment_count)


def _sparse_gradient(reduction: str, gradient: Array, rows: Array, ids: Array, row_count: Array) -> Array:
    """Return the gradient of `_sparse_segments` with respect to its data, which had `row_count` rows."""
    _check_vectors(rows, ids)
    check_indices(rows, scalar(row_count, "output_dim0"))
    shares = _scaled(reduction, gather(gradient, ids), np.bincount(ids)[ids])
    return _unsorted_segments(np.add, shares, rows, row_count).astype(gradient.dtype, copy=False)


def _sparse_gradient_rows(
    reduction: str, gradient: Array, rows: Array, ids: Array, row_count: Array
) -> tuple[Array, Array]:
    """Return only those rows of `_sparse_gradient` that were used, and their sorted row indices."""
    check_indices(rows, scalar(row_count, "dense_output_dim0"))
    used_rows, positions = np.unique(rows, return_inverse=True)
    return _sparse_gradient(reduction, gradient, positions, ids, np.array(len(used_rows))), used_rows


for _name in ("Sum", "Mean"):
    implements(f"Segment{_name}")(functools.partial(_sorted_segments, _name))
for _name in ("Sum", "Mean", "SqrtN"):
    _op = f"SparseSegment{_name}"
    implements(_op, f"{_op}WithNumSegments")(functools.partial(_sparse_segments, _name))
    implements(f"{_op}Grad")(functools.partial(_sparse_gradient, _name))
    implements(f"{_op}GradV2", outputs="output sorted_unique_indices")(functools.partial(_sparse_gradient_rows, _name))


def _scaled(reduction: str, rows: Array, sizes: Array) -> Array:
    """Divide each row by the size of its segment for "Mean", or by the root of that for "SqrtN"."""
    if reduction == "Sum":
        return rows
    divisors = (sizes if reduction == "Mean" else np.sqrt(sizes)).reshape(-1, *[1] * (rows.ndim - 1))
    if rows.dtype.kind in "iu":  # An integer mean is rounded towards zero.
        divisors = divisors.astype(rows.dtype)
        return np.asarray((rows - np.fmod(rows, divisors)) // divisors)
    return np.asarray(rows / divisors.astype(np.float32 if is_half(rows.dtype) else rows.dtype))


@implements("DynamicPartition")
def _partition(data: Array, partitions: Array, *, num_partitions: int) -> list[Array]:
    _check_prefix(partitions, data)
    check_indices(partitions, num_partitions)
    reserve_bytes(data.nbytes + num_partitions * ITEM_BYTES)
    return [data[partitions == number] for number in range(num_partitions)]


@implements("DynamicStitch", "ParallelDynamicStitch")
def _stitch(*inputs: Array) -> Array:
    all_rows, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    row_count = max((int(rows.max()) + 1 for rows in all_rows if rows.size), default=0)
    result = zeros((row_count, *parts[0].shape[all_rows[0].ndim :]), parts[0].dtype)
    for rows, part in zip(all_rows, parts, strict=True):
        if part.shape != (expected := rows.shape + result.shape[1:]):
            raise ValueError(f"the data for these indices must have the shape {list(expected)}, not {list(part.shape)}")
        check_indices(rows, row_count)
        scatter(result, rows, part, combine=None)
    return result


@implements("DenseBincount")
def _bincount(values: Array, size: Array, weights: Array, *, binary_output: bool = False) -> Array:
    if values.ndim > 2 or (weights.size and weights.shape != values.shape):
        raise ValueError("the input must have at most two axes, and weights must be empty or have its shape")
    if values.size and values.min() < 0:
        raise ValueError("the input must not be negative")
    bin_count = scalar(size, "size")
    result = zeros((*values.shape[:-1], bin_count), weights.dtype)
    values = np.atleast_1d(values)
    positions = np.nonzero(values < bin_count)
    bins = (*positions[:-1], values[positions])
    if binary_output:
        result[bins] = 1
    else:
        np.add.at(result, bins, weights.reshape(values.shape)[positions] if weights.size else 1)
    return result


def _sortable(x: Array) -> Array:
    return x.astype(np.float32) if is_bfloat16(x.dtype) else x


def _check_vectors(*arrays: Array) -> None:
    for array in arrays:
        if array.ndim != 1:
            raise ValueError(f"expected a vector, not a tensor of the shape {list(array.shape)}")


def _check_prefix(ids: Array, data: Array) -> None:
    if data.shape[: ids.ndim] != ids.shape:
        raise ValueError(f"the data's shape {list(data.shape)} does not start with the ids' shape {list(ids.shape)}")
