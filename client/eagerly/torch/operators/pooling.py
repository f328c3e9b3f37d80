"""Lowerings of max pooling, average pooling, their adaptive forms and their gradients.

One lowering serves an operator for every number of spatial axes, which it receives as `spatial_ndim`. An index that max
pooling returns is the position of an element among the flattened spatial axes of its channel.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

import functools
import math
from typing import Any

import numpy as np

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.indices import static_shape
from eagerly.torch.operators.scattering import add_at
from eagerly.torch.operators.spatial import as_floating, per_axis
from eagerly.torch.operators.table import Lowering, lowers
from eagerly.xp.arguments import run_op
from eagerly_core.ops.pooling import window_areas
from eagerly_core.ops.specs import Array
from eagerly_core.ops.windows import Window


def _max_pool(spatial_ndim: int, x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    window = _window(spatial_ndim, *options)
    x = as_floating(x) if xp.isdtype(x.dtype, "integral") else x
    maxima = _pool("max_pool", x, **window)
    lengths = static_shape(x.shape[-spatial_ndim:])
    # The indices come from pooling each element's position. The pooling ops take only floating-point numbers, so the
    # positions are float64, which holds them exactly.
    positions = xp.zeros_like(x, dtype=xp.float64) + xp.reshape(xp.arange(math.prod(lengths)), lengths)
    # For each window, this op returns the element of `positions` at the place where `x` has its first maximum.
    first_maximum = _pool("max_pool_select", positions, x, **window)
    # In a window that has NaNs, torch chooses the last of them. A window without any gives -1 here.
    last_nan = _pool("max_pool", xp.where(xp.isnan(x), positions, -1), **window)
    return maxima, xp.astype(xp.where(last_nan >= 0, last_nan, first_maximum), xp.int64)


def _avg_pool(
    spatial_ndim: int,
    x: Tensor,
    size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Tensor:
    window = _window(spatial_ndim, size, stride, padding, [1], ceil_mode)
    means = _pool("avg_pool", as_floating(x), **window, count_include_pad=count_include_pad)
    if divisor is None:
        return means
    # The op takes no divisor, so undo its division. Half precision is float32 by now, so its sums do not overflow.
    sums = means * _default_divisors(x, window, count_include_pad).astype(means.dtype)
    if xp.isdtype(x.dtype, "integral"):
        # A sum of integers is whole. Remove the rounding error, or the conversion back to integers could be off by one.
        sums = xp.round(sums)
    return sums / divisor


def _avg_pool_backward(
    spatial_ndim: int,
    gradient: Tensor,
    x: Tensor,
    size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    window = _window(spatial_ndim, size, stride, padding, [1], ceil_mode)
    gradient = as_floating(gradient)
    if divisor is not None:
        gradient = gradient * (_default_divisors(x, window, count_include_pad) / divisor).astype(gradient.dtype)
    return _pool("avg_pool_gradient", gradient, as_floating(x), **window, count_include_pad=count_include_pad)


def _adaptive_avg_pool(spatial_ndim: int, x: Tensor, output_size: list[int]) -> Tensor:
    x = as_floating(x)
    output_lengths = per_axis(output_size, spatial_ndim)
    if set(output_lengths) == {1}:
        return xp.mean(x, axis=tuple(range(-spatial_ndim, 0)), keepdims=True)
    for axis, output_length in enumerate(output_lengths, x.ndim - spatial_ndim):
        if output_length != x.shape[axis]:
            positions, is_inside = _adaptive_windows(x.shape[axis], output_length)
            is_inside = is_inside.reshape(*is_inside.shape, *[1] * (x.ndim - axis - 1))
            elements = xp.take(x, positions, axis=axis)
            sums = xp.sum(elements if is_inside.all() else xp.where(is_inside, elements, 0), axis=axis + 1)
            x = sums / is_inside.sum(1).astype(x.dtype)
    return x


def _adaptive_avg_pool_backward(spatial_ndim: int, gradient: Tensor, x: Tensor) -> Tensor:
    gradient = as_floating(gradient)
    for axis in range(x.ndim - spatial_ndim, x.ndim):
        positions, is_inside = _adaptive_windows(x.shape[axis], gradient.shape[axis])
        # Each element that a window reads gets an equal share of that window's gradient.
        window_numbers, _ = np.nonzero(is_inside)
        divisors = is_inside.sum(1).reshape(-1, *[1] * (x.ndim - axis - 1)).astype(gradient.dtype)
        shape = (*x.shape[: axis + 1], *gradient.shape[axis + 1 :])
        key = (*[slice(None)] * axis, positions[is_inside])
        shares = xp.take(gradient / divisors, window_numbers, axis=axis)
        gradient = add_at(xp.zeros(shape, dtype=gradient.dtype), key, shares)
    return gradient


def _adaptive_max_pool(spatial_ndim: int, x: Tensor, output_size: list[int]) -> tuple[Tensor, Tensor]:
    # Repeating elements gives every window the same size, after which the windows are those of ordinary pooling.
    positions = np.arange(math.prod(x.shape[-spatial_ndim:])).reshape(x.shape[-spatial_ndim:])
    size = []
    for axis, output_length in enumerate(per_axis(output_size, spatial_ndim), -spatial_ndim):
        window_positions, _ = _adaptive_windows(x.shape[axis], output_length)
        size.append(window_positions.shape[1])
        if window_positions.size != x.shape[axis]:
            x = xp.take(x, window_positions.ravel(), axis=axis)
            positions = positions.take(window_positions.ravel(), axis)
    maxima, indices = _max_pool(spatial_ndim, x, size, size, [0], [1], False)
    return maxima, xp.take(xp.asarray(positions.ravel()), indices)


def _fractional_max_pool(
    spatial_ndim: int, x: Tensor, size: list[int], output_size: list[int], samples: Tensor
) -> tuple[Tensor, Tensor]:
    """Pool windows whose spacing depends on `samples`, which has a random number for each channel and axis."""
    leading_shape, lengths = x.shape[:-spatial_ndim], x.shape[-spatial_ndim:]
    samples_by_axis = xp.unstack(xp.reshape(samples, (*leading_shape, 1, spatial_ndim)), axis=-1)
    if spatial_ndim == 2:  # With two axes, torch's first number is for the last axis.
        samples_by_axis = samples_by_axis[::-1]
    positions = xp.zeros((*leading_shape, *[1] * spatial_ndim), dtype=xp.int64)
    axis_settings = zip(lengths, size, output_size, samples_by_axis, strict=True)
    for axis, (length, window_size, count, sample) in enumerate(axis_settings):
        last_start = length - window_size
        step = last_start / max(count - 1, 1)
        window_numbers = xp.arange(count, dtype=sample.dtype)
        # This is torch's formula. The sample decides where the fractional steps round up, and the last window is fixed.
        starts = xp.trunc((window_numbers + sample) * step) - xp.trunc(sample * step)
        starts = xp.where(window_numbers < count - 1, starts, last_start)
        along_axis = xp.astype(starts, xp.int64)[..., None] + xp.arange(window_size)
        shape = [count * window_size if other == axis else 1 for other in range(spatial_ndim)]
        positions = positions * length + xp.reshape(along_axis, (*leading_shape, *shape))
    elements = _take_in_channels(spatial_ndim, x, positions)
    maxima, indices = _max_pool(spatial_ndim, elements, size, size, [0], [1], False)
    return maxima, _take_in_channels(spatial_ndim, positions, indices)


def _max_pool_backward(spatial_ndim: int, gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
    """Add each gradient at the index that the forward operator gave, which is the last argument."""
    channels = math.prod(x.shape[:-spatial_ndim])
    shape = (channels, math.prod(gradient.shape[-spatial_ndim:]))
    key = (xp.arange(channels)[:, None], xp.reshape(options[-1], shape))
    gradient = xp.reshape(as_floating(gradient), shape)
    zeros = xp.zeros((channels, math.prod(x.shape[-spatial_ndim:])), dtype=gradient.dtype)
    return xp.reshape(add_at(zeros, key, gradient), x.shape)


for _spatial_ndim in (1, 2, 3):
    lowers(f"avg_pool{_spatial_ndim}d")(functools.partial(_avg_pool, _spatial_ndim))
lowers("adaptive_avg_pool1d")(functools.partial(_adaptive_avg_pool, 1))
_FOR_TWO_AND_THREE_AXES: dict[str, Lowering] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "fractional_max_pool{}d": _fractional_max_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
}
for _name, _lowering in _FOR_TWO_AND_THREE_AXES.items():
    for _spatial_ndim in (2, 3):
        lowers(_name.format(_spatial_ndim))(functools.partial(_lowering, _spatial_ndim))


def _window(
    spatial_ndim: int, size: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> dict[str, Any]:
    """Return the attributes of a pooling op. An empty stride means the window's size."""
    options = {"size": size, "stride": stride or size, "padding": padding, "dilation": dilation}
    return {name: per_axis(values, spatial_ndim) for name, values in options.items()} | {"ceil_mode": bool(ceil_mode)}


def _pool(name: str, *operands: Tensor, **attributes: Any) -> Tensor:
    """Issue a pooling op, whose operands may lack the batch axis."""
    if operands[0].ndim == len(attributes["size"]) + 2:
        return run_op(name, *operands, **attributes)
    return run_op(name, *[operand[None] for operand in operands], **attributes)[0]


def _default_divisors(x: Tensor, window: dict[str, Any], count_include_pad: bool) -> Array:
    """Return the number by which the op `avg_pool` divides the sum of each window."""
    return window_areas((1, 1, *x.shape[-len(window["size"]) :]), Window(**window), count_include_pad)


def _adaptive_windows(length: int, window_count: int) -> tuple[Array, Array]:
    """Return the positions that each window of adaptive pooling reads along one axis, as the rows of a matrix.

    A window that is shorter than the longest repeats its last position. The second matrix is False at those repeats.
    """
    window_numbers = np.arange(window_count)[:, None]
    starts = window_numbers * length // window_count
    stops = ((window_numbers + 1) * length + window_count - 1) // window_count  # This division rounds up.
    positions = starts + np.arange((stops - starts).max(initial=1))
    return np.minimum(positions, stops - 1), positions < stops


def _take_in_channels(spatial_ndim: int, x: Tensor, positions: Tensor) -> Tensor:
    """Return the elements at these positions among the flattened spatial axes of each channel."""
    flattened = [
        xp.reshape(tensor, (*tensor.shape[:-spatial_ndim], math.prod(tensor.shape[-spatial_ndim:])))
        for tensor in (x, positions)
    ]
    return xp.reshape(xp.take_along_axis(*flattened), positions.shape)
