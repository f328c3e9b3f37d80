"""Kernels that make a tensor from a shape and a few values.

`vector` and `scalar` check the shape of an input, and convert it to a list of Python ints or to one int.
`reserve` allocates nothing. It checks that an array would fit in the worker's memory limit.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly_core.ops.kernels import range_length
from eagerly_core.ops.specs import Array, category
from eagerly_server.tensorflow.indices import scalar, vector
from eagerly_server.tensorflow.kernels.table import compute, implements
from eagerly_server.tensorflow.memory import reserve
from eagerly_server.tensorflow.variants import zeros_like


def filled(shape: Sequence[int], value: Array) -> Array:
    """Return a new array that holds `value`, broadcast to this shape, after checking the memory limit."""
    reserve(shape, value.dtype)
    result = np.empty(shape, value.dtype)
    result[...] = value
    return result


@implements("Fill")
def _fill(shape: Array, value: Array) -> Array:
    if value.shape not in ((), (1,)):
        raise ValueError(f"value must be a scalar, but has the shape {list(value.shape)}")
    return filled(vector(shape if shape.ndim else shape[None], "dims"), value.reshape(()))


implements("ZerosLike")(zeros_like)


@implements("OnesLike")
def _ones_like(x: Array) -> Array:
    return filled(x.shape, np.ones((), x.dtype))


@implements("BroadcastTo")
def _broadcast_to(x: Array, shape: Array) -> Array:
    lengths = vector(shape, "shape")
    if x.ndim > len(lengths):
        raise ValueError(f"cannot broadcast the shape {list(x.shape)} to {lengths}")
    return filled(lengths, x)


@implements("Range")
def _range(start: Array, limit: Array, delta: Array) -> Any:
    first, stop, step = start.item(), limit.item(), delta.item()
    if step == 0 or (first > stop if step > 0 else first < stop):
        raise ValueError(f"steps of {step} do not lead from {first} to {stop}")
    if category(start.dtype) != "f":  # The dtype is not floating-point. Unlike `dtype.kind`, this knows bfloat16.
        return compute("arange", first, stop, step, shape=(range_length(first, stop, step),), dtype=start.dtype.name)
    # The length depends on rounding, so it is computed in the tensors' own precision, as TensorFlow computes it.
    length = int(np.ceil(np.abs((limit - start) / delta)).item())
    reserve((length,), start.dtype)
    return start + np.arange(length, dtype=start.dtype) * delta


@implements("OneHot")
def _one_hot(indices: Array, depth: Array, on_value: Array, off_value: Array, *, axis: int = -1) -> Array:
    if on_value.ndim or off_value.ndim or not -1 <= axis <= indices.ndim:
        raise ValueError(f"on_value and off_value must be scalars, and axis must be in [-1, {indices.ndim}]")
    class_count = scalar(depth, "depth")
    if axis == -1:
        axis = indices.ndim
    result = filled((*indices.shape[:axis], class_count, *indices.shape[axis:]), off_value)
    if result.size:
        labels = np.atleast_1d(indices)
        positions = np.nonzero((labels >= 0) & (labels < class_count))  # Other labels leave `off_value` everywhere.
        # This is a view, so writing to it changes `result`. The reshape only adds an axis if `indices` is a scalar.
        classes_last = np.moveaxis(result, axis, -1).reshape(*labels.shape, class_count)
        classes_last[(*positions, labels[positions])] = on_value
    return result
