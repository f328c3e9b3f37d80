"""The kernels of convolution and of its two gradients.

Each kernel is a matrix product with the *columns* of the input (im2col): for each group of channels, a matrix that has
one column for each window and one row for each element that a window reads. The columns repeat each input element once
for each offset in the window, so they are built for a few examples at a time.

A gradient's kernel takes the value whose gradient it computes as its last operand, and reads only its shape and dtype.
An attribute could not hold that shape, because a traced function may not know every length.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from eagerly_core.ops.specs import Array, DType, Shape
from eagerly_core.ops.windows import Index, Window, convolution_shape

BLOCK_ELEMENTS = 1 << 19
"""The number of elements in the columns of one block of examples, unless a single example needs more."""


def conv(x: Array, weight: Array, *, groups: int, **geometry: Any) -> Array:
    """Return the cross-correlation of `x` with the filters in `weight`."""
    shape = convolution_shape(x.shape, weight.shape, groups=groups, **geometry)
    window, result = Window(weight.shape[2:], **geometry), np.empty(shape, np.result_type(x, weight))
    filters = _as_matrices(weight, groups, 1)
    for block in _blocks(x.shape, window):
        product = filters @ _columns(x[block], window, groups, result.dtype)
        target = result[block].swapaxes(0, 1)
        target[...] = product.reshape(target.shape)
    return result


def conv_input_gradient(gradient: Array, weight: Array, x: Array, *, groups: int, **geometry: Any) -> Array:
    """Return the gradient of `conv` with respect to `x`, which is a transposed convolution of `gradient`."""
    window, result = Window(weight.shape[2:], **geometry), np.zeros(x.shape, np.result_type(gradient, weight, x))
    filters = _as_matrices(weight, groups, 1)
    # With one filter in each group, the product is an outer product, at which `matmul` is several times slower.
    multiply = np.multiply if len(weight) == groups else np.matmul
    for block in _blocks(x.shape, window):
        target = result[block].swapaxes(0, 1)
        product = multiply(filters.mT, _as_matrices(gradient[block].swapaxes(0, 1), groups, 1))
        columns = product.reshape(_columns_shape(result[block].shape, window))
        for offset, output_index, input_index in window.slices(x.shape):
            target[input_index] += columns[_at(offset, output_index)]
    return result


def conv_weight_gradient(gradient: Array, x: Array, weight: Array, *, groups: int, **geometry: Any) -> Array:
    """Return the gradient of `conv` with respect to `weight`."""
    window, result = Window(weight.shape[2:], **geometry), np.zeros(weight.shape, np.result_type(gradient, x, weight))
    for block in _blocks(x.shape, window):
        columns = _columns(x[block], window, groups, result.dtype)
        result += (_as_matrices(gradient[block].swapaxes(0, 1), groups, 1) @ columns.mT).reshape(weight.shape)
    return result


def _blocks(x: Shape, window: Window) -> Iterator[slice]:
    """Yield slices that divide the batch into blocks whose columns have at most `BLOCK_ELEMENTS` elements."""
    per_example = math.prod(_columns_shape((1, *x[1:]), window))
    step = max(1, BLOCK_ELEMENTS // max(1, per_example))
    return (slice(start, start + step) for start in range(0, x[0], step))


def _columns_shape(x: Shape, window: Window) -> Shape:
    """Return the shape of the columns before they are flattened: `(channels, *window, batch, *output_lengths)`."""
    return (x[1], *window.size, x[0], *window.output_lengths(x))


def _at(offset: tuple[int, ...], output_index: Index) -> Index:
    """Index unflattened columns at one offset, for the examples and windows that `output_index` selects."""
    return (slice(None), *offset, *output_index)


def _columns(x: Array, window: Window, groups: int, dtype: DType) -> Array:
    """Return the columns of `x`, as one matrix for each group."""
    columns, source = np.zeros(_columns_shape(x.shape, window), dtype), x.swapaxes(0, 1)
    for offset, output_index, input_index in window.slices(x.shape):
        columns[_at(offset, output_index)] = source[input_index]
    return _as_matrices(columns, groups, 1 + len(window.size))


def _as_matrices(x: Array, groups: int, row_axes: int) -> Array:
    """Reshape an array to one matrix for each group. Its first `row_axes` axes, led by channels, give the rows."""
    return x.reshape(groups, math.prod(x.shape[:row_axes]) // groups, math.prod(x.shape[row_axes:]))
