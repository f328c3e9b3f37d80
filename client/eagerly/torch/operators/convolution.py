"""Lowerings of convolution, of its gradients, and of the operators that convert between images and their windows.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.indices import static_shape
from eagerly.torch.operators.spatial import all_but_channels, as_floating, per_axis, per_channel
from eagerly.torch.operators.table import lowers
from eagerly.xp.arguments import run_op
from eagerly_core.ops.windows import Window


@lowers("convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    if xp.isdtype(x.dtype, "integral"):
        x, weight = as_floating(x), as_floating(weight)
    geometry = _geometry(x.ndim - 2, stride, padding, dilation)
    if transposed:
        result = _transposed(x, weight, per_axis(output_padding, x.ndim - 2), groups, geometry)
    else:
        result = run_op("conv", x, weight, groups=groups, **geometry)
    return result if bias is None else result + per_channel(bias, result)


@lowers("convolution_backward")
def _convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    output_mask: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients for `x`, the weight and the bias.

    `output_mask` says which of them are needed. It is ignored, because unused results are pruned from the trace.
    """
    options = {"groups": groups, **_geometry(x.ndim - 2, stride, padding, dilation)}
    if transposed:
        # A transposed convolution is the input gradient of an ordinary one, so `x` and `gradient` swap roles here.
        # With an output padding, the ordinary convolution can be longer than `x`, and the excess is cut off.
        padded_x_gradient = run_op("conv", gradient, weight, **options)
        x_gradient = padded_x_gradient[tuple(map(slice, x.shape))]
        padded_x = _extended(x, padded_x_gradient.shape[2:])
        weight_gradient = run_op("conv_weight_gradient", padded_x, gradient, weight, **options)
    else:
        x_gradient = run_op("conv_input_gradient", gradient, weight, x, **options)
        weight_gradient = run_op("conv_weight_gradient", gradient, x, weight, **options)
    return x_gradient, weight_gradient, xp.sum(as_floating(gradient), axis=all_but_channels(gradient))


@lowers("im2col")
def _im2col(x: Tensor, size: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Tensor:
    window = Window(per_axis(size, 2), **_geometry(2, stride, padding, dilation))
    window_counts = window.output_lengths((1, 1, *x.shape[-2:]))
    padded = xp.pad(x, [(0, 0)] * (x.ndim - 2) + [(margin, margin) for margin in window.padding])
    # Along each axis, entry [i, j] is the position in `padded` that window j reads at offset i.
    rows, columns = (
        np.add.outer(np.arange(window.size[axis]) * window.dilation[axis], np.arange(count) * window.stride[axis])
        for axis, count in enumerate(window_counts)
    )
    # Both indices broadcast to the shape (*window.size, *window_counts).
    elements = padded[..., rows[:, None, :, None], columns[None, :, None, :]]
    return xp.reshape(elements, (*x.shape[:-3], x.shape[-3] * math.prod(window.size), math.prod(window_counts)))


@lowers("col2im")
def _col2im(
    x: Tensor, output_size: list[int], size: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> Tensor:
    window = Window(per_axis(size, 2), **_geometry(2, stride, padding, dilation))
    leading_shape = (*x.shape[:-2], x.shape[-2] // math.prod(window.size))
    elements = xp.reshape(x, (*leading_shape, *window.size, *window.output_lengths((1, 1, *output_size))))
    result = xp.zeros((*leading_shape, *output_size), dtype=x.dtype)
    # `offset` is a row and a column within the window. `window_index` selects the windows that lie on the image at that
    # offset, and `pixel_index` the pixels under them. Both begin with an ellipsis, and an index may have only one.
    for offset, window_index, pixel_index in window.slices((1, 1, *output_size)):
        result[pixel_index] += elements[(..., *offset, *window_index[1:])]
    return result


def _geometry(spatial_ndim: int, stride: list[int], padding: list[int], dilation: list[int]) -> dict[str, Any]:
    return {
        "stride": per_axis(stride, spatial_ndim),
        "padding": per_axis(padding, spatial_ndim),
        "dilation": per_axis(dilation, spatial_ndim),
    }


def _transposed(
    x: Tensor, weight: Tensor, output_padding: Sequence[int], groups: int, geometry: dict[str, Any]
) -> Tensor:
    """Return the transposed convolution of `x`.

    Consider the ordinary convolution whose input has the shape of this result. The transposed convolution is the
    gradient for that input, when `x` is the gradient for the output. The zeros below supply only the input's shape.
    """
    window = Window(weight.shape[2:], **geometry)
    lengths = []
    for axis, length in enumerate(x.shape[2:]):
        window_span = window.dilation[axis] * (window.size[axis] - 1) + 1
        last_start = (length - 1) * window.stride[axis]
        lengths.append(last_start + window_span - 2 * window.padding[axis] + output_padding[axis])
    shape = static_shape((x.shape[0], weight.shape[1] * groups, *lengths))
    x = _extended(x, window.output_lengths(shape))
    return run_op("conv_input_gradient", x, weight, xp.zeros(shape, dtype=x.dtype), groups=groups, **geometry)


def _extended(x: Tensor, lengths: Sequence[int]) -> Tensor:
    """Pad the end of each spatial axis of `x` with zeros, up to these lengths.

    If the output padding is at least the stride, the ordinary convolution has more windows than `x` has elements. The
    gradient ops need an element for every window.
    """
    widths = [(0, wanted - length) for wanted, length in zip(lengths, x.shape[2:], strict=True)]
    return xp.pad(x, [(0, 0), (0, 0), *widths]) if any(map(any, widths)) else x
