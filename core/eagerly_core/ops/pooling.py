"""The kernels of max pooling, average pooling and their gradients.

Each kernel loops over the offsets within the window, and handles all windows at once for each offset. `geometry` holds
the fields of `Window`.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from eagerly_core.ops.specs import Array, Shape
from eagerly_core.ops.windows import Index, Window, pooling_shape


def max_pool(x: Array, **geometry: Any) -> Array:
    """Return the largest element of each window."""
    result = np.full(pooling_shape(x.shape, **geometry), -np.inf, x.dtype)
    for _, output_index, input_index in Window(**geometry).slices(x.shape):
        np.maximum(result[output_index], x[input_index], out=result[output_index])
    return result


def max_pool_gradient(gradient: Array, x: Array, **geometry: Any) -> Array:
    """Return the gradient of `max_pool`: add each element of `gradient` at the position of its window's maximum."""
    result = np.zeros(x.shape, np.result_type(gradient, x))
    for output_index, input_index, is_maximum in _maxima(x, geometry):
        result[input_index] += np.where(is_maximum, gradient[output_index], 0)
    return result


def max_pool_select(values: Array, x: Array, **geometry: Any) -> Array:
    """Return the element of `values` at the maximum of each window of `x`. This transposes `max_pool_gradient`."""
    result = np.zeros(pooling_shape(x.shape, **geometry), np.result_type(values, x))
    for output_index, input_index, is_maximum in _maxima(x, geometry):
        np.copyto(result[output_index], values[input_index], where=is_maximum)
    return result


def avg_pool(x: Array, *, count_include_pad: bool, **geometry: Any) -> Array:
    """Return the mean of each window."""
    window, result = Window(**geometry), np.zeros(pooling_shape(x.shape, **geometry), x.dtype)
    for _, output_index, input_index in window.slices(x.shape):
        result[output_index] += x[input_index]
    result /= window_areas(x.shape, window, count_include_pad).astype(x.dtype)
    return result


def avg_pool_gradient(gradient: Array, x: Array, *, count_include_pad: bool, **geometry: Any) -> Array:
    """Return the gradient of `avg_pool`. Only the shape and dtype of `x` are read."""
    window, result = Window(**geometry), np.zeros(x.shape, np.result_type(gradient, x))
    shares = gradient / window_areas(x.shape, window, count_include_pad).astype(result.dtype)
    for _, output_index, input_index in window.slices(x.shape):
        result[input_index] += shares[output_index]
    return result


def _maxima(x: Array, geometry: dict[str, Any]) -> Iterator[tuple[Index, Index, Array]]:
    """For each offset in a window, yield its output and input index, and which windows first peak at that offset."""
    maxima = max_pool(x, **geometry)
    is_pending, has_nan = np.ones(maxima.shape, bool), np.isnan(maxima).any()
    for _, output_index, input_index in Window(**geometry).slices(x.shape):
        is_maximum = x[input_index] == maxima[output_index]
        if has_nan:  # A NaN is the maximum of its window, but does not equal itself.
            is_maximum |= np.isnan(x[input_index])
        is_maximum &= is_pending[output_index]
        is_pending[output_index] ^= is_maximum
        yield output_index, input_index, is_maximum


def window_areas(input_shape: Shape, window: Window, count_include_pad: bool) -> Array:
    """Return the number of elements that each window averages. The overhang that `ceil_mode` allows never counts."""
    counts = []
    for axis, windows in enumerate(window.output_lengths(input_shape)):
        starts = np.arange(windows) * window.stride[axis] - window.padding[axis]
        margin = window.padding[axis] if count_include_pad else 0
        counts.append(
            np.minimum(starts + window.size[axis], input_shape[axis + 2] + margin) - np.maximum(starts, -margin)
        )
    return functools.reduce(np.multiply.outer, counts)
