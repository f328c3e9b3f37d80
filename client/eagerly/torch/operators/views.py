"""Lowerings of the operators that reshape, slice, join and pad tensors.

In torch most of these return views. An exported graph never writes to a tensor, so here they return plain values, and
one that would change nothing returns its input and issues no op.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.indices import along, scalar_of, slice_key, static_shape
from eagerly.torch.operators.table import lowers
from eagerly.xp.arguments import run_op
from eagerly.xp.manipulation import slice_along_axis
from eagerly_core.ops.specs import UNKNOWN, DType, dtype_name


@lowers("alias", "clone", "lift_fresh_copy")
def _identity(x: Tensor) -> Tensor:
    return x


@lowers("copy")
def _copy(x: Tensor, source: Tensor, _non_blocking: bool) -> Tensor:
    source = xp.astype(source, x.dtype, copy=False)
    return xp.full_like(x, source) if UNKNOWN in x.shape else _expand(source, x.shape)


@lowers("view", "_unsafe_view")
def reshape(x: Tensor, size: Sequence[Any]) -> Tensor:
    """Give a tensor a new shape, in which one length may be -1 or depend on data."""
    shape = tuple([-1 if length is UNKNOWN or isinstance(length, Tensor) else length for length in size])
    if shape.count(-1) > 1:
        static_shape(size)  # Only one length can be inferred, so this raises an error if any depends on data.
    return x if shape == x.shape else xp.reshape(x, shape)


@lowers("view.dtype")
def _view_as_dtype(x: Tensor, dtype: DType) -> Tensor:
    shape = static_shape(x.shape)
    if x.dtype == dtype:
        return x
    if shape:
        shape = (*shape[:-1], shape[-1] * x.dtype.itemsize // np.dtype(dtype).itemsize)
    return run_op("bitcast", x, shape=shape, dtype=dtype_name(dtype))


@lowers("permute")
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Reorder the axes of a tensor."""
    axes = [dim % x.ndim for dim in dims]
    return x if axes == sorted(axes) else xp.permute_dims(x, axes)


@lowers("expand")
def _expand(x: Tensor, size: Sequence[Any], *, implicit: bool = False) -> Tensor:
    lengths = (1,) * (len(size) - x.ndim) + x.shape
    # Only an axis of length 1 can grow, so only its new length must be known. A new length of -1 keeps the old one.
    counts = static_shape([new if old == 1 else 1 for old, new in zip(lengths, size, strict=True)])
    shape = tuple([old if count in (1, -1) else count for old, count in zip(lengths, counts, strict=True)])
    if shape == lengths:
        return reshape(x, shape)
    if UNKNOWN not in shape:
        return xp.broadcast_to(x, shape)
    # The op "broadcast_to" needs every length, whereas an elementwise op broadcasts whatever lengths it meets.
    return xp.where(xp.ones([1 if length is UNKNOWN else length for length in shape], dtype=xp.bool), x, x)


@lowers("unsqueeze")
def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    axis = dim % (x.ndim + 1)
    return xp.expand_dims(x, axis) if UNKNOWN in x.shape else xp.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@lowers("squeeze.dim", "squeeze.dims")
def _squeeze(x: Tensor, dims: int | Sequence[int]) -> Tensor:
    dims = [dims] if isinstance(dims, int) else dims
    axes = [dim for dim in dims if x.ndim and x.shape[dim] == 1]
    return xp.squeeze(x, axes) if axes else x


@lowers("select.int")
def _select(x: Tensor, dim: int, index: int | Tensor) -> Tensor:
    if isinstance(index, Tensor):
        return xp.take(x, index, axis=dim)
    return slice_along_axis(x, dim % x.ndim, index)


@lowers("slice.Tensor")
def _slice(x: Tensor, dim: int, start: Any, end: Any, step: int) -> Tensor:
    axis = dim % x.ndim
    key = slice_key(x, axis, start, end, step)
    if isinstance(key, slice):
        return slice_along_axis(x, axis, key)
    return x if key is None else x[along(axis, key)]


@lowers("split_with_sizes")
def _split(x: Tensor, sizes: Sequence[Any], dim: int) -> list[Tensor]:
    return [_slice(x, dim, start, end, 1) for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


@lowers("cat")
def _concatenate(tensors: Sequence[Tensor], dim: int, *, dtype: DType) -> Tensor:
    # torch accepts an empty vector beside tensors of any shape.
    parts = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors[:1]
    if len(parts) > 1:
        parts = [part for part in parts if part.shape[dim] != 0] or parts[:1]
    parts = [xp.astype(part, dtype, copy=False) for part in parts]
    return parts[0] if len(parts) == 1 else xp.concat(parts, axis=dim % parts[0].ndim)


@lowers("repeat")
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    counts = static_shape(repeats)
    if math.prod(counts) == 1:
        return reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    static_shape(x.shape)  # This raises an error if a length depends on data.
    return xp.tile(x, counts)


@lowers("flip")
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return xp.flip(x, axis=dims) if x.ndim and dims else x


@lowers("roll")
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    return xp.roll(x, static_shape(shifts), axis=dims or None) if x.ndim and x.size != 0 else x


@lowers("tril")
def _lower_triangle(x: Tensor, diagonal: int) -> Tensor:
    return xp.tril(x, k=diagonal)


@lowers("triu")
def _upper_triangle(x: Tensor, diagonal: int) -> Tensor:
    return xp.triu(x, k=diagonal)


@lowers("diagonal")
def _diagonal(x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    static_shape([x.shape[dim1], x.shape[dim2]])  # This raises an error if either length depends on data.
    return run_op("diagonal", xp.moveaxis(x, (dim1, dim2), (-2, -1)), offset=offset)


@lowers("constant_pad_nd")
def _pad_with_constant(x: Tensor, pad: Sequence[int], value: Any) -> Tensor:
    widths = _widths(x, pad)
    crop_widths = tuple([(max(-before, 0), max(-after, 0)) for before, after in widths])
    pad_widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    x = run_op("crop", x, widths=crop_widths) if any(map(any, crop_widths)) else x
    return xp.pad(x, pad_widths, constant_values=scalar_of(value, x.dtype)) if any(map(any, pad_widths)) else x


@lowers("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def _pad_by_reflection(x: Tensor, pad: Sequence[int]) -> Tensor:
    return _pad_with_own_elements(x, pad, "reflect")


@lowers("replication_pad1d", "replication_pad2d", "replication_pad3d")
def _pad_by_replication(x: Tensor, pad: Sequence[int]) -> Tensor:
    return _pad_with_own_elements(x, pad, "edge")


def _pad_with_own_elements(x: Tensor, pad: Sequence[int], mode: Any) -> Tensor:
    """Pad first and crop afterwards, because the padding may copy elements that a negative width removes."""
    padded = xp.pad(x, [(max(before, 0), max(after, 0)) for before, after in _widths(x, pad)], mode)
    return _pad_with_constant(padded, [min(width, 0) for width in pad], 0)


def _widths(x: Tensor, pad: Sequence[int]) -> list[tuple[int, int]]:
    """Return the widths before and after each axis. torch lists them from the last axis, and may omit leading axes."""
    pairs = list(zip(static_shape(pad)[::2], pad[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]
