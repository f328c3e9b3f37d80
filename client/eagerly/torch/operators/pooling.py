"""Lowerings of max pooling, average pooling, their adaptive forms and their gradients.

One lowering serves an operator for every number of spatial axes. An index that max pooling returns is the position of
an element among the flattened spatial axes of its channel.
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


def _max_pool(axes: int, x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    window = _window(axes, *options)
    x = as_floating(x) if xp.isdtype(x.dtype, "integral") else x
    maxima = _pool("max_pool", x, **window)
    # The pooling ops take only floating-point numbers. In a window that has several NaNs, torch chooses the last.
    lengths = static_shape(x.shape[-axes:])
    positions = xp.zeros_like(x, dtype=xp.float64) + xp.reshape(xp.arange(math.prod(lengths)), lengths)
    first_maximum = _pool("max_pool_select", positions, x, **window)
    last_nan = _pool("max_pool", xp.where(xp.isnan(x), positions, -1), **window)
    return maxima, xp.astype(xp.where(last_nan >= 0, last_nan, first_maximum), xp.int64)


def _avg_pool(
    axes: int,
    x: Tensor,
    size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Tensor:
    window = _window(axes, size, stride, padding, [1], ceil_mode)
    means = _pool("avg_pool", as_floating(x), **window, count_include_pad=count_include_pad)
    if divisor is None:
        return means
    sums = means * _areas(x, window, count_include_pad).astype(means.dtype)
    return (xp.round(sums) if xp.isdtype(x.dtype, "integral") else sums) / divisor


def _avg_pool_backward(
    axes: int,
    gradient: Tensor,
    x: Tensor,
    size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    window, gradient = _window(axes, size, stride, padding, [1], ceil_mode), as_floating(gradient)
    if divisor is not None:
        gradient = gradient * (_areas(x, window, count_include_pad) / divisor).astype(gradient.dtype)
    return _pool("avg_pool_gradient", gradient, as_floating(x), **window, count_include_pad=count_include_pad)


def _adaptive_avg_pool(axes: int, x: Tensor, output_size: list[int]) -> Tensor:
    x, counts = as_floating(x), per_axis(output_size, axes)
    if set(counts) == {1}:
        return xp.mean(x, axis=tuple(range(-axes, 0)), keepdims=True)
    for axis, count in enumerate(counts, x.ndim - axes):
        if count != x.shape[axis]:
            positions, is_inside = _adaptive_windows(x.shape[axis], count)
            is_inside = is_inside.reshape(*is_inside.shape, *[1] * (x.ndim - axis - 1))
            elements = xp.take(x, positions, axis=axis)
            sums = xp.sum(elements if is_inside.all() else xp.where(is_inside, elements, 0), axis=axis + 1)
            x = sums / is_inside.sum(1).astype(x.dtype)
    return x


def _adaptive_avg_pool_backward(axes: int, gradient: Tensor, x: Tensor) -> Tensor:
    gradient = as_floating(gradient)
    for axis in range(x.ndim - axes, x.ndim):
        positions, is_inside = _adaptive_windows(x.shape[axis], gradient.shape[axis])
        windows, _ = np.nonzero(is_inside)
        areas = is_inside.sum(1).reshape(-1, *[1] * (x.ndim - axis - 1)).astype(gradient.dtype)
        shape = (*x.shape[: axis + 1], *gradient.shape[axis + 1 :])
        key = (*[slice(None)] * axis, positions[is_inside])
        gradient = add_at(xp.zeros(shape, dtype=gradient.dtype), key, xp.take(gradient / areas, windows, axis=axis))
    return gradient


def _adaptive_max_pool(axes: int, x: Tensor, output_size: list[int]) -> tuple[Tensor, Tensor]:
    # Repeating elements gives every window the same size, after which the windows are those of ordinary pooling.
    positions = np.arange(math.prod(x.shape[-axes:])).reshape(x.shape[-axes:])
    size = []
    for axis, count in enumerate(per_axis(output_size, axes), -axes):
        windows, _ = _adaptive_windows(x.shape[axis], count)
        size.append(windows.shape[1])
        if windows.size != x.shape[axis]:
            x, positions = xp.take(x, windows.ravel(), axis=axis), positions.take(windows.ravel(), axis)
    maxima, chosen = _max_pool(axes, x, size, size, [0], [1], False)
    return maxima, xp.take(xp.asarray(positions.ravel()), chosen)


def _fractional_max_pool(
    axes: int, x: Tensor, size: list[int], output_size: list[int], samples: Tensor
) -> tuple[Tensor, Tensor]:
    """Pool windows whose spacing depends on `samples`, which has a random number for each channel and axis."""
    leading, lengths = x.shape[:-axes], x.shape[-axes:]
    shifts = xp.unstack(xp.reshape(samples, (*leading, 1, axes)), axis=-1)
    shifts = shifts[::-1] if axes == 2 else shifts  # With two axes, torch's first number is for the last axis.
    positions = xp.zeros((*leading, *[1] * axes), dtype=xp.int64)
    for axis, (length, width, count, shift) in enumerate(zip(lengths, size, output_size, shifts, strict=True)):
        step, windows = (length - width) / max(count - 1, 1), xp.arange(count, dtype=shift.dtype)
        starts = xp.where(
            windows < count - 1, xp.trunc((windows + shift) * step) - xp.trunc(shift * step), length - width
        )
        along_axis = xp.astype(starts, xp.int64)[..., None] + xp.arange(width)
        shape = [count * width if other == axis else 1 for other in range(axes)]
        positions = positions * length + xp.reshape(along_axis, (*leading, *shape))
    elements = _take_in_channels(axes, x, positions)
    maxima, chosen = _max_pool(axes, elements, size, size, [0], [1], False)
    return maxima, _take_in_channels(axes, positions, chosen)


def _max_pool_backward(axes: int, gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
    """Add each gradient at the index that the forward operator gave, which is the last argument."""
    channels = math.prod(x.shape[:-axes])
    shape = (channels, math.prod(gradient.shape[-axes:]))
    key = (xp.arange(channels)[:, None], xp.reshape(options[-1], shape))
    gradient = xp.reshape(as_floating(gradient), shape)
    zeros = xp.zeros((channels, math.prod(x.shape[-axes:])), dtype=gradient.dtype)
    return xp.reshape(add_at(zeros, key, gradient), x.shape)


for _axes in (1, 2, 3):
    lowers(f"avg_pool{_axes}d")(functools.partial(_avg_pool, _axes))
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
    for _axes in (2, 3):
        lowers(_name.format(_axes))(functools.partial(_lowering, _axes))


def _window(
    axes: int, size: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> dict[str, Any]:
    """Return the attributes of a pooling op. An empty stride means the window's size."""
    options = {"size": size, "stride": stride or size, "padding": padding, "dilation": dilation}
    return {name: per_axis(values, axes) for name, values in options.items()} | {"ceil_mode": bool(ceil_mode)}


def _pool(name: str, *operands: Tensor, **attributes: Any) -> Tensor:
    """Issue a pooling op, whose operands may lack the batch axis."""
    if operands[0].ndim == len(attributes["size"]) + 2:
        return run_op(name, *operands, **attributes)
    return run_op(name, *[operand[None] for operand in operands], **attributes)[0]


def _areas(x: Tensor, window: dict[str, Any], count_include_pad: bool) -> Array:
    """Return the number by which our average pooling divides the sum of each window."""
    return window_areas((1, 1, *x.shape[-len(window["size"]) :]), Window(**window), count_include_pad)


def _adaptive_windows(length: int, count: int) -> tuple[Array, Array]:
    """Return the positions that each window of adaptive pooling reads along one axis, as the rows of a matrix.

    A window that is shorter than the longest repeats its last position. The second matrix is False at those repeats.
    """
    windows = np.arange(count)[:, None]
    starts, stops = windows * length // count, -(-(windows + 1) * length // count)
    positions = starts + np.arange((stops - starts).max(initial=1))
    return np.minimum(positions, stops - 1), positions < stops


def _take_in_channels(axes: int, x: Tensor, positions: Tensor) -> Tensor:
    """Return the elements at these positions among the flattened spatial axes of each channel."""
    flattened = [xp.reshape(each, (*each.shape[:-axes], math.prod(each.shape[-axes:]))) for each in (x, positions)]
    return xp.reshape(xp.take_along_axis(*flattened), positions.shape)
