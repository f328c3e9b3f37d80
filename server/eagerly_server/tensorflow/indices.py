"""Turns the index arguments of TensorFlow's ops into NumPy's, for the kernels on tensors and those on variables.

Unlike NumPy, TensorFlow refuses a negative index in a tensor of indices. Every index that is returned here contains an
ellipsis, so it selects an array even from a string tensor, where NumPy would otherwise give a bare `bytes` object.

`reserve` allocates nothing. It checks that an array would fit in the worker's memory limit.
"""

import math
from typing import Any

import numpy as np

from eagerly_core.ops import kernels
from eagerly_core.ops.specs import Array, Shape
from eagerly_server.tensorflow.memory import reserve

Index = tuple[Any, ...]


def vector(value: Array, name: str) -> list[int]:
    """Return the elements of an input that must have one axis. The error calls the input by this name."""
    if value.ndim != 1:
        raise ValueError(f"{name} must be a vector, but has the shape {list(value.shape)}")
    elements: list[int] = value.tolist()
    return elements


def scalar(value: Array, name: str) -> int:
    """Return the integer in an input that must have one element. The error calls the input by this name."""
    if value.size != 1:
        raise ValueError(f"{name} must be a scalar, but has the shape {list(value.shape)}")
    return int(value.item())


def check_indices(indices: Array, length: int) -> None:
    """Raise IndexError unless every index is at least 0 and less than `length`."""
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not 0 <= int(index) < length:
            raise IndexError(f"the index {index} is not in [0, {length})")


def strided_index(
    begin: Array,
    end: Array,
    strides: Array,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> Index:
    """Return the index for the arguments of a `StridedSlice` op. Bit `i` of each mask describes entry `i`."""
    index: list[Any] = []
    entries = zip(vector(begin, "begin"), vector(end, "end"), vector(strides, "strides"), strict=True)
    for position, (start, stop, step) in enumerate(entries):
        bit = 1 << position
        if ellipsis_mask & bit:
            index.append(...)
        elif new_axis_mask & bit:
            index.append(None)
        elif not shrink_axis_mask & bit:
            index.append(slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step))
        elif step > 0:
            index.append(start)
        else:
            raise ValueError(f"a single index needs a positive stride, not {step}")
    return tuple(index) if ... in index else (*index, ...)


def gather(params: Array, indices: Array, axis: int = 0, batch_dims: int = 0) -> Array:
    """Return a new array of the slices along an axis. The first `batch_dims` axes of both arrays correspond."""
    axis = np.lib.array_utils.normalize_axis_index(axis, params.ndim)
    batch_rank = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    batch_shape = params.shape[:batch_rank]
    if not 0 <= batch_rank <= axis or indices.shape[:batch_rank] != batch_shape:
        raise ValueError(
            f"batch_dims={batch_dims} does not suit params of the shape {list(params.shape)}, indices of the shape "
            f"{list(indices.shape)} and axis={axis}"
        )
    shape = params.shape[:axis] + indices.shape[batch_rank:] + params.shape[axis + 1 :]
    reserve(shape, params.dtype)
    if 0 in shape:
        return np.empty(shape, params.dtype)
    check_indices(indices, params.shape[axis])
    if not batch_rank:
        return np.asarray(kernels.take(params, indices, axis=axis), params.dtype)
    # `take_along_axis` needs indices with as many axes as `params`, and broadcasts those of length 1.
    aligned_indices = indices.reshape(*batch_shape, *[1] * (axis - batch_rank), -1, *[1] * (params.ndim - axis - 1))
    return np.take_along_axis(params, aligned_indices, axis).reshape(shape)


def nd_rows(shape: Shape, indices: Array) -> Array:
    """Return, for each vector along the last axis of `indices`, its row-major position in the first axes of `shape`."""
    if not indices.ndim or indices.shape[-1] > len(shape) or (indices.size and 0 in shape):
        raise ValueError(f"indices of the shape {list(indices.shape)} cannot index a tensor of the shape {list(shape)}")
    reserve(indices.shape[:-1], np.dtype(np.intp))
    rows = np.zeros(indices.shape[:-1], np.intp)
    for axis, length in enumerate(shape[: indices.shape[-1]]):
        check_indices(indices[..., axis], length)
        rows *= length
        rows += indices[..., axis]
    return rows


def gather_nd(params: Array, indices: Array) -> Array:
    """Return a new array of the slices that the vectors along the last axis of `indices` select."""
    rows = nd_rows(params.shape, indices)
    depth = indices.shape[-1]
    if not params.flags.c_contiguous:
        reserve(params.shape, params.dtype)
    return gather(params.reshape(math.prod(params.shape[:depth]), *params.shape[depth:]), rows)


def scatter_nd(target: Array, indices: Array, updates: Array, combine: np.ufunc | None) -> None:
    """Change the slices of `target` that `gather_nd` would select, as `scatter` does. A vector indexes only axis 0."""
    if indices.ndim == 1:
        indices = indices[:, None]
    rows, depth = nd_rows(target.shape, indices), indices.shape[-1]
    if updates.shape != (expected := rows.shape + target.shape[depth:]):
        raise ValueError(f"updates must have the shape {list(expected)}, not {list(updates.shape)}")
    if depth and not target.flags.c_contiguous:  # A reshape would copy it.
        _update(target, tuple(np.moveaxis(indices, -1, 0)), updates, combine)
    else:
        # This is a view, so the scatter changes `target`.
        table = target.reshape(math.prod(target.shape[:depth]), *target.shape[depth:])
        scatter(table, rows, updates, combine)


def scatter(target: Array, rows: Array, updates: Array, combine: np.ufunc | None) -> None:
    """Change `target[rows]` in place. The caller has checked the rows and the shape of the updates.

    Args:
        target: The array to change.
        rows: Positions along its first axis.
        updates: A slice for each row, or one scalar for all.
        combine: Gives a new element from the old element and its update, once for each time that the row is named. With
            None, the last update replaces the element.
    """
    if combine is not None and target.ndim > 1 and target.flags.c_contiguous:
        # `ufunc.at` is many times faster when all of its arguments have one axis.
        width = math.prod(target.shape[1:])
        if rows.size and width:
            reserve((rows.size, width), np.dtype(np.intp))
            elements = rows.astype(np.intp, copy=False).reshape(-1, 1) * width + np.arange(width)
            combine.at(target.reshape(-1), elements.reshape(-1), updates.reshape(-1))
    else:
        _update(target, (rows,), updates, combine)


def _update(target: Array, index: Index, updates: Array, combine: np.ufunc | None) -> None:
    if combine is None:
        target[(*index, ...)] = updates
    else:
        combine.at(target, index, updates)
