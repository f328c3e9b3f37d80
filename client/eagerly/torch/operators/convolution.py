"""Lowerings of convolution, of its gradients, and of the operators that convert between images and their windows."""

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
    options = {"groups": groups, **_geometry(x.ndim - 2, stride, padding, dilation)}
    if transposed:
        windows = run_op("conv", gradient, weight, **options)
        of_x = windows[tuple(map(slice, x.shape))]
        of_weight = run_op("conv_weight_gradient", _extended(x, windows.shape[2:]), gradient, weight, **options)
    else:
        of_x = run_op("conv_input_gradient", gradient, weight, x, **options)
        of_weight = run_op("conv_weight_gradient", gradient, x, weight, **options)
    return of_x, of_weight, xp.sum(as_floating(gradient), axis=all_but_channels(gradient))


@lowers("im2col")
def _im2col(x: Tensor, size: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Tensor:
    window = Window(per_axis(size, 2), **_geometry(2, stride, padding, dilation))
    lengths = window.output_lengths((1, 1, *x.shape[-2:]))
    padded = xp.pad(x, [(0, 0)] * (x.ndim - 2) + [(width, width) for width in window.padding])
    rows, columns = (
        np.add.outer(np.arange(size) * gap, np.arange(count) * step)
        for size, gap, count, step in zip(window.size, window.dilation, lengths, window.stride, strict=True)
    )
    # Both indices broadcast to the shape (*window.size, *lengths).
    elements = padded[..., rows[:, None, :, None], columns[None, :, None, :]]
    return xp.reshape(elements, (*x.shape[:-3], x.shape[-3] * math.prod(window.size), math.prod(lengths)))


@lowers("col2im")
def _col2im(
    x: Tensor, output_size: list[int], size: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> Tensor:
    window = Window(per_axis(size, 2), **_geometry(2, stride, padding, dilation))
    leading = (*x.shape[:-2], x.shape[-2] // math.prod(window.size))
    elements = xp.reshape(x, (*leading, *window.size, *window.output_lengths((1, 1, *output_size))))
    result = xp.zeros((*leading, *output_size), dtype=x.dtype)
    for offset, windows, pixels in window.slices((1, 1, *output_size)):
        result[pixels] += elements[(..., *offset, *windows[1:])]
    return result


def _geometry(axes: int, stride: list[int], padding: list[int], dilation: list[int]) -> dict[str, Any]:
    return {"stride": per_axis(stride, axes), "padding": per_axis(padding, axes), "dilation": per_axis(dilation, axes)}


def _transposed(
    x: Tensor, weight: Tensor, output_padding: Sequence[int], groups: int, geometry: dict[str, Any]
) -> Tensor:
    """Return a transposed convolution, which is the gradient of the convolution that maps its result's shape to `x`."""
    window = Window(weight.shape[2:], **geometry)
    axes = zip(x.shape[2:], window.stride, window.padding, window.dilation, window.size, output_padding, strict=True)
    lengths = [(n - 1) * step - 2 * width + gap * (size - 1) + 1 + extra for n, step, width, gap, size, extra in axes]
    shape = static_shape((x.shape[0], weight.shape[1] * groups, *lengths))
    x = _extended(x, window.output_lengths(shape))
    return run_op("conv_input_gradient", x, weight, xp.zeros(shape, dtype=x.dtype), groups=groups, **geometry)


def _extended(x: Tensor, lengths: Sequence[int]) -> Tensor:
    """Append zeros up to these spatial lengths. An output padding of a whole stride makes room for more windows."""
    widths = [(0, wanted - length) for wanted, length in zip(lengths, x.shape[2:], strict=True)]
    return xp.pad(x, [(0, 0), (0, 0), *widths]) if any(map(any, widths)) else x
