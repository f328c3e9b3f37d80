"""Kernels that read, write or keep the diagonals of matrices, which are the last two axes of a tensor.

Diagonal `k` holds the elements whose column is `k` more than their row. An op's input `k` names one diagonal, or the
lowest and highest of a band. A band is packed as one row for each diagonal, highest first, padded to the longest. The
attribute `align` says at which end of its row a short diagonal lies: first for those above the main one, then below.
"""

import math
from collections.abc import Iterator

import numpy as np

from eagerly_core.ops.specs import Array, Shape
from eagerly_server.tensorflow.indices import Index, scalar
from eagerly_server.tensorflow.kernels.creation import filled
from eagerly_server.tensorflow.kernels.table import implements
from eagerly_server.tensorflow.memory import reserve
from eagerly_server.tensorflow.tensors import zeros


@implements("MatrixDiagPartV3")
def _read_band(x: Array, k: Array, padding: Array, *, align: str = "RIGHT_LEFT") -> Array:
    band = _band_within(x.shape, k)
    packed = filled(_packed_shape(x.shape, band), padding.reshape(()))
    for in_matrix, in_packed in _diagonals(x.shape, band, align):
        packed[in_packed] = x[in_matrix]
    return packed


@implements("MatrixSetDiagV3")
def _replace_band(x: Array, packed: Array, k: Array, *, align: str = "RIGHT_LEFT") -> Array:
    return _write_band(filled(x.shape, x), packed, _band_within(x.shape, k), align)


@implements("MatrixDiagV3")
def _from_band(
    packed: Array, k: Array, row_count: Array, column_count: Array, padding: Array, *, align: str = "RIGHT_LEFT"
) -> Array:
    band = _band(k)
    height, width = scalar(row_count, "num_rows"), scalar(column_count, "num_cols")
    least_height, least_width = packed.shape[-1] - min(band[-1], 0), packed.shape[-1] + max(band[0], 0)
    if height == width == -1:
        height = width = max(least_height, least_width)
    lengths = least_height if height == -1 else height, least_width if width == -1 else width
    batch_shape = packed.shape[: -1 if len(band) == 1 else -2]
    return _write_band(filled((*batch_shape, *lengths), padding.reshape(())), packed, band, align)


@implements("Diag")
def _from_diagonal(x: Array) -> Array:
    if not x.ndim:
        raise ValueError("the diagonal must have at least one axis")
    result = zeros((x.size, x.size), x.dtype)
    np.fill_diagonal(result, x.reshape(-1))
    return result.reshape(x.shape * 2)


@implements("DiagPart")
def _diagonal(x: Array) -> Array:
    half = x.shape[: x.ndim // 2]
    if not half or x.shape != half * 2:
        raise ValueError(f"the shape {list(x.shape)} does not consist of two equal halves")
    return x.reshape(math.prod(half), math.prod(half)).diagonal().copy().reshape(half)


@implements("MatrixBandPart")
def _keep_band(x: Array, lower_count: Array, upper_count: Array) -> Array:
    below, above = scalar(lower_count, "num_lower"), scalar(upper_count, "num_upper")
    height, width = _matrix_shape(x.shape)
    if below > height or above > width:
        raise ValueError(f"a matrix of {height} by {width} lacks {below} lower and {above} upper diagonals")
    reserve(x.shape, x.dtype)
    if not x.size:
        return x
    is_kept = np.tri(height, width, width if above < 0 else above, bool)
    is_kept &= ~np.tri(height, width, -1 - (height if below < 0 else below), bool)
    return np.where(is_kept, x, zeros((), x.dtype))


def _band(k: Array) -> range:
    if k.shape not in ((), (1,), (2,)) or k.flat[0] > k.flat[-1]:
        raise ValueError("k must be one diagonal, or the lowest and the highest of a band")
    return range(int(k.flat[0]), int(k.flat[-1]) + 1)


def _band_within(shape: Shape, diagonals: Array) -> range:
    band = _band(diagonals)
    height, width = _matrix_shape(shape)
    # Even an empty matrix has a main diagonal.
    if any(k != 0 and not -height < k < width for k in (band[0], band[-1])):
        raise ValueError(f"a matrix of {height} by {width} lacks some of the diagonals from {band[0]} to {band[-1]}")
    return band


def _matrix_shape(shape: Shape) -> Shape:
    if len(shape) < 2:
        raise ValueError(f"the input must have at least two axes, but has the shape {list(shape)}")
    return shape[-2:]


def _packed_shape(shape: Shape, band: range) -> Shape:
    height, width = _matrix_shape(shape)
    longest = min(height + min(band[-1], 0), width - max(band[0], 0))
    return (*shape[:-2], longest) if len(band) == 1 else (*shape[:-2], len(band), longest)


def _diagonals(shape: Shape, band: range, align: str) -> Iterator[tuple[Index, Index]]:
    """Yield the index of each diagonal in the matrices, and its index in the packed band."""
    height, width = shape[-2:]
    longest = _packed_shape(shape, band)[-1]
    upper_side, lower_side = align.split("_")
    for row, k in enumerate(reversed(band) if math.prod(shape) else ()):
        steps = np.arange(min(height + min(k, 0), width - max(k, 0)))
        side = upper_side if k >= 0 else lower_side
        start = 0 if side == "LEFT" else longest - len(steps)
        span = slice(start, start + len(steps))
        in_matrix = (..., steps - min(k, 0), steps + max(k, 0))
        in_packed = (..., span) if len(band) == 1 else (..., row, span)
        yield in_matrix, in_packed


def _write_band(matrices: Array, packed: Array, band: range, align: str) -> Array:
    if packed.shape != (expected := _packed_shape(matrices.shape, band)):
        raise ValueError(f"the diagonals must have the shape {list(expected)}, not {list(packed.shape)}")
    for in_matrix, in_packed in _diagonals(matrices.shape, band, align):
        matrices[in_matrix] = packed[in_packed]
    return matrices
