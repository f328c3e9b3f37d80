"""Kernels that join, split, repeat, pad and reorder tensors along their axes.

`vector` and `scalar` check the shape of an input, and convert it to a list of Python ints or to one int.
`reserve` and `reserve_bytes` allocate nothing. They check that an allocation would fit in the worker's memory limit.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from eagerly_core.ops.specs import Array
from eagerly_server.tensorflow.indices import Index, scalar, vector
from eagerly_server.tensorflow.kernels.creation import filled
from eagerly_server.tensorflow.kernels.table import implements
from eagerly_server.tensorflow.memory import reserve, reserve_bytes
from eagerly_server.tensorflow.tensors import zeros
from eagerly_server.tensorflow.variants import ITEM_BYTES


@implements("Pack")
def stack(*arrays: Array, axis: int = 0) -> Array:
    """Join arrays of one shape along a new axis."""
    reserve((len(arrays), *arrays[0].shape), arrays[0].dtype)
    return np.stack(arrays, axis)


@implements("Unpack", is_cheap=True)
def unstack(x: Array, *, num: int, axis: int = 0) -> list[Array]:
    """Return a view of each of the `num` slices along an axis."""
    slices = np.moveaxis(x, axis, 0)
    if len(slices) != num:
        raise ValueError(f"axis {axis} of the shape {list(x.shape)} must have the length {num}")
    reserve_bytes(num * ITEM_BYTES)
    return [slices[position, ...] for position in range(num)]


def concatenate(arrays: Sequence[Array], axis: int) -> Array:
    """Join arrays along an axis that they have."""
    reserve_bytes(sum(array.nbytes for array in arrays))
    return np.concatenate(arrays, axis)


@implements("ConcatV2")
def _concat(*inputs: Array) -> Array:
    return concatenate(inputs[:-1], scalar(inputs[-1], "axis"))


@implements("ConcatOffset")
def _concat_offsets(axis: Array, *shapes: Array) -> list[Array]:
    """Return the position at which each input of a concatenation begins in its result."""
    lengths = np.array([vector(shape, "shape") for shape in shapes], shapes[0].dtype)
    join_axis = normalize_axis_index(scalar(axis, "concat_dim"), lengths.shape[1])
    if np.delete(lengths != lengths[0], join_axis, axis=1).any():
        raise ValueError(f"the shapes {lengths.tolist()} differ on another axis than {join_axis}")
    offsets = np.zeros_like(lengths)
    offsets[1:, join_axis] = lengths[:-1, join_axis].cumsum()
    return list(offsets)


def split(x: Array, lengths: Sequence[int], axis: int) -> list[Array]:
    """Return views of the consecutive parts of an axis that have these lengths."""
    before = (slice(None),) * normalize_axis_index(axis, x.ndim)
    if min(lengths, default=0) < 0 or sum(lengths) != x.shape[axis]:
        raise ValueError(f"cannot split an axis of the length {x.shape[axis]} into parts of the lengths {lengths[:20]}")
    reserve_bytes(len(lengths) * ITEM_BYTES)
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [x[(*before, slice(start, stop))] for start, stop in bounds]


@implements("Split", is_cheap=True)
def _split_evenly(axis: Array, x: Array, *, num_split: int) -> list[Array]:
    if num_split < 1:
        raise ValueError(f"num_split must be positive, not {num_split}")
    reserve_bytes(num_split * ITEM_BYTES)
    position = normalize_axis_index(scalar(axis, "axis"), x.ndim)
    return split(x, [x.shape[position] // num_split] * num_split, position)


@implements("SplitV", is_cheap=True)
def _split_by_lengths(x: Array, sizes: Array, axis: Array, *, num_split: int) -> list[Array]:
    lengths = vector(sizes, "size_splits")
    position = normalize_axis_index(scalar(axis, "axis"), x.ndim)
    if len(lengths) != num_split:
        raise ValueError(f"size_splits must have {num_split} elements, not {len(lengths)}")
    if -1 in lengths:
        # The part of length -1 gets the rest of the axis. The sum includes that -1.
        lengths[lengths.index(-1)] = x.shape[position] - sum(lengths) - 1
    return split(x, lengths, position)


@implements("Tile")
def _tile(x: Array, multiples: Array) -> Array:
    counts = vector(multiples, "multiples")
    if len(counts) != x.ndim or min(counts, default=0) < 0:
        raise ValueError(f"multiples must be {x.ndim} numbers that are not negative, not {counts}")
    pairs = list(zip(counts, x.shape, strict=True))
    shape = [count * length for count, length in pairs]
    reserve(shape, x.dtype)
    result = np.empty(shape, x.dtype)
    # Each axis of the result is viewed as two, and `x` is broadcast along the first of them.
    repeated = x.reshape([length for input_length in x.shape for length in (1, input_length)])
    result.reshape([length for pair in pairs for length in pair])[...] = repeated
    return result


@implements("Pad", "PadV2")
def _pad(x: Array, paddings: Array, value: Array | None = None) -> Array:
    if value is not None and value.ndim:
        raise ValueError(f"constant_values must be a scalar, but has the shape {list(value.shape)}")
    shape = _padded_shape(x, paddings)
    result = zeros(shape, x.dtype) if value is None else filled(shape, value)
    starts = paddings[:, 0].tolist()
    inside: Index = tuple(slice(start, start + length) for start, length in zip(starts, x.shape, strict=True))
    result[(*inside, ...)] = x
    return result


@implements("MirrorPad")
def _mirror_pad(x: Array, paddings: Array, *, mode: str) -> Array:
    shape = _padded_shape(x, paddings)
    is_reflected = mode == "REFLECT"
    excluded_count = 1 if is_reflected else 0  # A reflection does not repeat the element at the edge.
    if any(max(widths) > length - excluded_count for widths, length in zip(paddings.tolist(), x.shape, strict=True)):
        raise ValueError(f"the paddings {paddings.tolist()} are too wide to mirror the shape {list(x.shape)}")
    reserve(shape, x.dtype)
    return np.pad(x, paddings, "reflect" if is_reflected else "symmetric") if x.ndim else x


@implements("MirrorPadGrad")
def _mirror_pad_gradient(gradient: Array, paddings: Array, *, mode: str) -> Array:
    _padded_shape(gradient, paddings)  # This only checks the paddings.
    for axis, widths in enumerate(paddings):
        slices = np.moveaxis(gradient, axis, 0)
        total = zeros((len(slices) - widths.sum(), *slices.shape[1:]), slices.dtype)
        # Padding the positions themselves gives the input position from which each padded slice was copied.
        np.add.at(total, _mirror_pad(np.arange(len(total)), widths[None], mode=mode), slices)
        gradient = np.moveaxis(total, 0, axis)
    return gradient


def _padded_shape(x: Array, paddings: Array) -> list[int]:
    if paddings.shape != (x.ndim, 2) or (paddings < 0).any():
        raise ValueError(f"paddings must have the shape [{x.ndim}, 2], and must not be negative")
    return [length + sum(widths) for length, widths in zip(x.shape, paddings.tolist(), strict=True)]


@implements("ReverseV2", is_cheap=True)
def _reverse(x: Array, axes: Array) -> Array:
    return np.flip(x, tuple(vector(axes, "axis"))) if x.ndim else x


@implements("Roll")
def _roll(x: Array, shifts: Array, axes: Array) -> Array:
    if not x.ndim or shifts.shape != axes.shape:
        raise ValueError("the input must not be a scalar, and shift and axis must have the same shape")
    reserve(x.shape, x.dtype)
    return np.roll(x, shifts.tolist(), axes.tolist())
