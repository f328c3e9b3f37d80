"""Kernels that report or change the shape of a tensor, and leave its elements as they are.

`vector` and `scalar` check the shape of an input, and convert it to a list of Python ints or to one int.
`reserve` allocates nothing. It checks that an array would fit in the worker's memory limit.
"""

import itertools
import math
from typing import Any

import numpy as np

from eagerly_core.ops.specs import Array, DType, Shape
from eagerly_server.tensorflow.indices import scalar, vector
from eagerly_server.tensorflow.kernels.table import compute, implements
from eagerly_server.tensorflow.memory import reserve
from eagerly_server.tensorflow.variants import merged_shape

INT32: DType = np.dtype(np.int32)


def _shape_of(value: Any) -> Shape:
    return value.shape if isinstance(value, np.ndarray) else ()


@implements("Shape", is_cheap=True)
def _shape(value: Any, *, out_type: DType = INT32) -> Array:
    return np.array(_shape_of(value), out_type)


@implements("ShapeN", is_cheap=True)
def _shapes(*values: Any, out_type: DType = INT32) -> list[Array]:
    return [_shape(value, out_type=out_type) for value in values]


@implements("Size", is_cheap=True)
def _size(value: Any, *, out_type: DType = INT32) -> Array:
    return np.array(math.prod(_shape_of(value)), out_type)


@implements("Rank", is_cheap=True)
def _rank(value: Any) -> Array:
    return np.array(len(_shape_of(value)), INT32)


@implements("Reshape", is_cheap=True)
def _reshape(x: Array, shape: Array) -> Array:
    lengths = vector(shape if shape.ndim else shape[None], "shape")
    if min(lengths, default=0) < -1:
        raise ValueError(f"the shape {lengths} has a negative length")
    if 0 in lengths and lengths.count(-1) == 1 and not x.size:
        # NumPy refuses this as ambiguous. TensorFlow infers the length as if neither shape had any zeros.
        nonzero_size = math.prod(length for length in x.shape if length != 0)
        lengths[lengths.index(-1)] = nonzero_size // math.prod(length for length in lengths if length > 0)
    if not x.flags.c_contiguous:
        reserve(x.shape, x.dtype)
    return x.reshape(lengths)


@implements("ExpandDims", is_cheap=True)
def _expand_dims(x: Array, axis: Array) -> Array:
    return np.expand_dims(x, scalar(axis, "axis"))


@implements("Squeeze", is_cheap=True)
def _squeeze(x: Array, *, squeeze_dims: Shape = ()) -> Array:
    axes = {np.lib.array_utils.normalize_axis_index(axis, x.ndim) for axis in squeeze_dims}
    return x.squeeze(tuple(axes) or None)


@implements("EnsureShape", is_cheap=True)
def _ensure_shape(value: Any, *, shape: Shape | None) -> Any:
    merged_shape(_shape_of(value), shape)  # This raises ValueError if the shapes are incompatible.
    return value


@implements("Transpose", "_MklTranspose", is_cheap=True)
def _transpose(x: Array, permutation: Array) -> Array:
    return x.transpose(vector(permutation, "perm"))


@implements("InvertPermutation")
def _invert_permutation(permutation: Array) -> Array:
    if sorted(vector(permutation, "x")) != list(range(permutation.size)):
        raise ValueError(f"x is not a permutation of the numbers below {permutation.size}")
    return np.argsort(permutation).astype(permutation.dtype)


@implements("BroadcastArgs")
def _broadcast_shape(first: Array, second: Array) -> Array:
    pairs = _aligned_lengths(first, second)
    return np.array([right if left == 1 else left for left, right in pairs], first.dtype)


@implements("BroadcastGradientArgs", outputs="r0 r1")
def _broadcast_axes(first: Array, second: Array) -> list[Array]:
    """Return, for each of two shapes, the axes over which the gradient of their broadcast must be summed."""
    pairs = _aligned_lengths(first, second)
    if first.tolist() == second.tolist():  # TensorFlow then sums over no axis, not even those of length 1.
        pairs = []
    return [np.array([axis for axis, pair in enumerate(pairs) if pair[side] == 1], first.dtype) for side in (0, 1)]


def _aligned_lengths(first: Array, second: Array) -> list[tuple[int, int]]:
    """Return the lengths that two shapes have on each axis of their broadcast."""
    shapes = vector(first, "s0"), vector(second, "s1")
    pairs = list(itertools.zip_longest(shapes[0][::-1], shapes[1][::-1], fillvalue=1))[::-1]
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        raise ValueError(f"Incompatible shapes: {shapes[0]} vs. {shapes[1]}")
    return pairs


@implements("Bitcast")
def _bitcast(x: Array, *, type: DType) -> Any:
    shape = x.shape
    if type.itemsize < x.itemsize:
        shape = (*shape, x.itemsize // type.itemsize)
    elif type.itemsize > x.itemsize:
        if shape[-1:] != (type.itemsize // x.itemsize,):
            raise ValueError(f"the last axis of {x.dtype}{list(shape)} does not hold exactly one {type}")
        shape = shape[:-1]
    return compute("bitcast", x, shape=shape, dtype=type.name)
