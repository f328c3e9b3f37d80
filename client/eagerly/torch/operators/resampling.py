"""Lowerings of interpolation to another size, and of sampling an image at the points of a grid.

Along one axis, each output element is a weighted sum of a few input elements. A *tap* is one term of that sum: a
position in the input and a weight. For interpolation, the taps depend only on the lengths, so NumPy computes them
during the trace, and the axes are resized one after another. For a grid they depend on data, so ops compute them.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.spatial import as_floating
from eagerly.torch.operators.table import lowers
from eagerly_core.ops.specs import Array, DType

Taps = list[tuple[Any, Any]]
"""The positions and the weights of each tap, for all output elements."""

TapRule = Callable[[int, Array, Any, bool], Taps]
"""Gives the taps from the input's length, the output positions, the step in the input, and `align_corners`."""

_BILINEAR, _NEAREST, _BICUBIC = range(3)  # These are the values of a grid sampler's `interpolation_mode`.
_ZEROS, _BORDER, _REFLECTION = range(3)  # These are the values of its `padding_mode`.


def _nearest(offset: float, x: Tensor, size: list[int] | None, *factors: Any) -> Tensor:
    """Copy the input element that lies under each output element's start (an offset of 0) or centre (0.5)."""
    for axis, new_length, factor in _resized_axes(x, size, factors):
        length = x.shape[axis]
        if new_length != length:
            sources = (np.arange(new_length, dtype=np.float32) + offset) * _step(
                length, new_length, factor, np.dtype("float32")
            )
            x = xp.take(x, np.minimum(sources.astype(np.int64), length - 1), axis=axis)
    return x


def _interpolate(rule: TapRule, x: Tensor, size: list[int] | None, align_corners: bool, *factors: Any) -> Tensor:
    result = as_floating(x)
    for axis, new_length, factor in _resized_axes(x, size, factors):
        length = x.shape[axis]
        dtype = result.dtype
        # A factor such as 1.05 can leave the length unchanged. torch then copies the axis, except in its cubic kernel,
        # which still steps through the input by `1 / factor`.
        if new_length == length and (rule is not _cubic_taps or not factor):
            continue
        if not align_corners:
            step = _step(length, new_length, factor, dtype)
        elif new_length > 1:
            step = _step(length - 1, new_length - 1, None, dtype)
        else:  # A single output element lies on the first corner.
            step = dtype.type(0)
        terms = [
            xp.take(result, np.clip(positions, 0, length - 1).astype(np.int64), axis=axis)
            * weights.astype(dtype).reshape(new_length, *[1] * (x.ndim - axis - 1))
            for positions, weights in rule(length, np.arange(new_length, dtype=dtype), step, align_corners)
        ]
        result = functools.reduce(operator.add, terms)
        if x.dtype == xp.uint8:  # torch rounds and clips the intermediate image to uint8 after each axis.
            result = xp.clip(xp.floor(result + 0.5), 0, 255)
    return result


def _linear_taps(length: int, outputs: Array, step: Any, align_corners: bool) -> Taps:
    sources = np.clip(_sources(outputs, step, align_corners), 0, length - 1)
    return _linear_neighbours(np.floor(sources), sources % 1)


def _cubic_taps(length: int, outputs: Array, step: Any, align_corners: bool) -> Taps:
    sources = _sources(outputs, step, align_corners)
    return _cubic_neighbours(np.floor(sources), sources - np.floor(sources))


def _antialiased_taps(
    kernel: Callable[[Array], Array], radius: int, length: int, outputs: Array, step: Any, align_corners: bool
) -> Taps:
    """Return the taps of a filter that widens when the image shrinks, so that every input element contributes."""
    stretch = max(step, 1)  # The filter is this many times wider than `kernel`.
    centres = (outputs + 0.5) * step
    first = np.maximum(np.floor(centres - radius * stretch + 0.5), 0)
    positions = first + np.arange(math.ceil(2 * radius * stretch), dtype=outputs.dtype)[:, None]
    distances = np.abs(positions + 0.5 - centres) / stretch
    weights = np.where((distances < radius) & (positions < length), kernel(distances), 0)
    totals = weights.sum(0)
    return list(zip(positions, weights / np.where(totals == 0, 1, totals), strict=True))


def _triangle(distance: Array) -> Array:
    return 1 - distance


def _catmull_rom(distance: Array) -> Any:
    return np.where(distance < 1, _cubic_near(distance, -0.5), _cubic_far(distance, -0.5))


def _lanczos(distance: Array) -> Any:
    return np.sinc(distance) * np.sinc(distance / 3)


for _name, _lowering in {
    **{f"upsample_nearest{axes}d": functools.partial(_nearest, 0) for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d": functools.partial(_nearest, 0.5) for axes in (1, 2, 3)},
    "upsample_linear1d": functools.partial(_interpolate, _linear_taps),
    "upsample_bilinear2d": functools.partial(_interpolate, _linear_taps),
    "upsample_trilinear3d": functools.partial(_interpolate, _linear_taps),
    "upsample_bicubic2d": functools.partial(_interpolate, _cubic_taps),
    "_upsample_bilinear2d_aa": functools.partial(_interpolate, functools.partial(_antialiased_taps, _triangle, 1)),
    "_upsample_bicubic2d_aa": functools.partial(_interpolate, functools.partial(_antialiased_taps, _catmull_rom, 2)),
    "_upsample_lanczos2d_aa": functools.partial(_interpolate, functools.partial(_antialiased_taps, _lanczos, 3)),
}.items():
    lowers(_name, f"{_name}.vec")(_lowering)


@lowers("grid_sampler_2d", "grid_sampler_3d")
def _grid_sampler(x: Tensor, grid: Tensor, mode: int, padding_mode: int, align_corners: bool) -> Tensor:
    batch, channels, *lengths = x.shape
    # With the channels last, each tap reads whole rows of one matrix.
    pixels = xp.reshape(xp.moveaxis(as_floating(x), 1, -1), (batch * math.prod(lengths), channels))
    batch_indices = xp.reshape(xp.arange(batch), (batch, *[1] * len(lengths)))
    coordinates = reversed(xp.unstack(as_floating(grid), axis=-1))  # A grid's first coordinate is for the last axis.
    taps_by_axis = [
        _grid_taps(*pair, mode, padding_mode, align_corners) for pair in zip(coordinates, lengths, strict=True)
    ]
    terms = []
    # Each combination of one tap from every axis is one term of the sum.
    for taps in itertools.product(*taps_by_axis):
        positions, weights = zip(*taps, strict=True)
        rows = batch_indices  # Each axis is folded in below, which gives the row numbers in `pixels`.
        are_inside = []
        for position, length in zip(positions, lengths, strict=True):
            are_inside.append((position >= 0) & (position < length))
            rows = rows * length + xp.astype(xp.where(are_inside[-1], position, 0), xp.int64)
        values = xp.where(functools.reduce(operator.and_, are_inside)[..., None], xp.take(pixels, rows, axis=0), 0)
        terms.append(values if mode == _NEAREST else values * functools.reduce(operator.mul, weights)[..., None])
    return xp.moveaxis(functools.reduce(operator.add, terms), -1, 1)


def _grid_taps(coordinates: Tensor, length: int, mode: int, padding_mode: int, align_corners: bool) -> Taps:
    """Return the taps along one axis, for coordinates that run from -1 to 1 across the image."""
    sources = (coordinates + 1) * ((length - 1) / 2) if align_corners else (coordinates + 1) * (length / 2) - 0.5
    if mode == _BICUBIC:
        taps = _cubic_neighbours(xp.floor(sources), sources - xp.floor(sources))
        return [
            (_apply_padding(positions, length, padding_mode, align_corners), weights) for positions, weights in taps
        ]
    sources = _apply_padding(sources, length, padding_mode, align_corners)
    if mode == _NEAREST:
        return [(xp.round(sources), 1)]
    return _linear_neighbours(xp.floor(sources), sources - xp.floor(sources))


def _apply_padding(positions: Tensor, length: int, padding_mode: int, align_corners: bool) -> Tensor:
    """Map positions outside the image to the border, or reflect them. With zeros as padding, they stay outside."""
    if padding_mode == _ZEROS:
        return positions
    if padding_mode == _REFLECTION and length > 1:
        edge, span = (0, length - 1) if align_corners else (-0.5, length)
        within_period = xp.abs(positions - edge) % (2 * span)
        positions = xp.where(within_period < span, within_period, 2 * span - within_period) + edge
    # Unlike `clip`, this gives no gradient on the border itself, and moves NaN to 0, as torch does.
    return xp.where(positions > 0, xp.where(positions < length - 1, positions, length - 1), 0)


def _resized_axes(x: Tensor, size: list[int] | None, factors: tuple[Any, ...]) -> list[tuple[int, int, float | None]]:
    """Return each spatial axis with its new length and its scale factor. The last axis comes first, as in torch.

    The overloads named "vec" take either a size or one list of factors. The others take a size and then, for each
    axis, a factor or None.
    """
    if len(factors) == 1 and not isinstance(factors[0], int | float):
        factors = factors[0] or (None,) * (x.ndim - 2)
    size = size or [int(length * factor) for length, factor in zip(x.shape[2:], factors, strict=True)]
    return list(zip(range(2, x.ndim), size, factors, strict=True))[::-1]


def _step(length: int, new_length: int, factor: float | None, dtype: DType) -> Any:
    """Return the distance in the input between neighbouring outputs, rounded to the dtype as torch rounds it."""
    return dtype.type(1 / factor if factor else length / new_length)


def _sources(outputs: Array, step: Any, align_corners: bool) -> Any:
    """Return the fractional position in the input of each output element."""
    return outputs * step if align_corners else (outputs + 0.5) * step - 0.5


def _linear_neighbours(whole: Any, fraction: Any) -> Taps:
    """Return the taps of linear interpolation at `whole + fraction`. These are either NumPy arrays or tensors."""
    return [(whole, 1 - fraction), (whole + 1, fraction)]


def _cubic_neighbours(whole: Any, fraction: Any) -> Taps:
    """Return the taps of cubic interpolation at `whole + fraction`. These are either NumPy arrays or tensors."""
    return [
        (whole - 1, _cubic_far(fraction + 1, -0.75)),
        (whole, _cubic_near(fraction, -0.75)),
        (whole + 1, _cubic_near(1 - fraction, -0.75)),
        (whole + 2, _cubic_far(2 - fraction, -0.75)),
    ]


def _cubic_near(distance: Any, slope: float) -> Any:
    """Evaluate Keys's cubic convolution kernel at distances from 0 to 1. `slope` is its derivative at 1."""
    return ((slope + 2) * distance - (slope + 3)) * distance * distance + 1


def _cubic_far(distance: Any, slope: float) -> Any:
    """Evaluate Keys's cubic convolution kernel at distances from 1 to 2."""
    return slope * (distance - 1) * (distance - 2) * (distance - 2)
