"""Kernels of two-dimensional convolution and pooling, and of their gradients.

TensorFlow usually puts channels last, and may pad the two ends of an axis differently. The kernels of eagerly's own
table put channels first, and pad both ends alike. So a `_Layout` transposes and pads each input, those kernels run with
no padding, and the layout converts their results back. The names that begin with `_Mkl` are explained in `fused.py`.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.ops.op import Kernel
from eagerly_core.ops.specs import Array, Shape
from eagerly_server.tensorflow.kernels.table import compute, implements
from eagerly_server.tensorflow.memory import reserve

_CHANNELS_FIRST = {"NHWC": (0, 3, 1, 2), "NCHW": (0, 1, 2, 3)}


@dataclass(frozen=True)
class _Layout:
    """Where a window slides over one input.

    Attributes:
        order: The permutation that turns TensorFlow's axes into batch, channels, height and width.
        shape: The input's shape in that order.
        size: The height and width of the window.
        widths: The padding before and after each spatial axis.
        lengths: The number of windows along each spatial axis.
        geometry: The attributes of eagerly's op, for the padded input.
    """

    order: tuple[int, ...]
    shape: Shape
    size: Shape
    widths: list[tuple[int, int]]
    lengths: Shape
    geometry: dict[str, Any]

    @property
    def is_empty(self) -> bool:
        """Whether no window reads any element. eagerly's kernels refuse that case."""
        return 0 in self.shape or 0 in self.lengths

    def padded(self, x: Array | None, dtype: Any, fill: float = 0) -> Array:
        """Return the input with channels first and with its padding. Without `x`, all of the result is `fill`."""
        shape = (
            *self.shape[:2],
            *(length + sum(ends) for length, ends in zip(self.shape[2:], self.widths, strict=True)),
        )
        if x is not None and shape == self.shape:
            return x.transpose(self.order)
        reserve(shape, dtype)
        result = np.full(shape, fill, dtype)
        if x is not None:
            self.cropped(result)[...] = x  # `cropped` returns a view, so this changes `result`.
        return result

    def cropped(self, padded: Array) -> Array:
        """Return the view that undoes `padded`."""
        rows, columns = (slice(start, start + n) for n, (start, _) in zip(self.shape[2:], self.widths, strict=True))
        return self.restored(padded[:, :, rows, columns])

    def restored(self, x: Array) -> Array:
        """Transpose an array that has channels first back to TensorFlow's order of axes."""
        return x.transpose(np.argsort(self.order))

    def zero_result(self, channels: int, dtype: Any) -> Array:
        """Return the result of a forward op on an empty layout."""
        shape = (self.shape[0], channels, *self.lengths)
        reserve(shape, dtype)
        return self.restored(np.zeros(shape, dtype))

    def checked_gradient(self, gradient: Array, channels: int) -> Array:
        """Check the shape of the gradient of a forward op's result, and return it with channels first."""
        gradient = gradient.transpose(self.order)
        expected = (self.shape[0], channels, *self.lengths)
        if gradient.shape != expected:
            raise InvalidArgumentError(
                f"with channels first, the gradient has the shape {gradient.shape}, not {expected}"
            )
        return gradient


def _spatial(values: Sequence[int], order: tuple[int, ...], name: str) -> Shape:
    """Return the height and width of an attribute that has one number for each axis."""
    if len(values) != 4 or min(values) < 1:
        raise InvalidArgumentError(f"{name} must be four positive numbers")
    if (values[order[0]], values[order[1]]) != (1, 1):
        raise UnimplementedError(f"{name} must be 1 for the batch and for the channels")
    return values[order[2]], values[order[3]]


def _order(data_format: str) -> tuple[int, ...]:
    if data_format not in _CHANNELS_FIRST:
        raise InvalidArgumentError(f"the data format must be NHWC or NCHW, not {data_format[:100]!r}")
    return _CHANNELS_FIRST[data_format]


def _layout(
    shape: Sequence[int],
    size: Shape,
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int],
    data_format: str,
    dilations: Sequence[int] = (1, 1, 1, 1),
) -> _Layout:
    """Apply TensorFlow's rules of padding to the shape of an input, the size of a window and an op's attributes."""
    order = _order(data_format)
    if len(shape) != 4 or min(shape) < 0:
        raise InvalidArgumentError(f"the input must have four dimensions, but has the shape {shape[:8]}")
    stride, dilation = _spatial(strides, order, "strides"), _spatial(dilations, order, "dilations")
    widths, lengths = [], []
    for axis, window_length, step, spacing in zip(order[2:], size, stride, dilation, strict=True):
        span = (window_length - 1) * spacing + 1
        before = 0
        after = 0
        if padding == "SAME":
            total = max((math.ceil(shape[axis] / step) - 1) * step + span - shape[axis], 0)
            before, after = total // 2, total - total // 2
        elif padding == "EXPLICIT":
            before, after = explicit_paddings[2 * axis : 2 * axis + 2]
        widths.append((before, after))
        lengths.append(math.trunc((shape[axis] + before + after - span + step) / step))
        if min(before, after, lengths[-1]) < 0:
            raise InvalidArgumentError(f"a window that spans {span} elements does not fit the length {shape[axis]}")
    geometry = {"stride": stride, "padding": (0, 0), "dilation": dilation}
    return _Layout(order, tuple(shape[axis] for axis in order), size, widths, tuple(lengths), geometry)


class _Convolution:
    """One convolution and its gradients, for given shapes of the input and of the filter.

    TensorFlow's filter has the axes height, width, input channels of a group, and output channels. In a depthwise
    convolution each input channel is a group, and the last two axes are the groups and the output channels of each.
    """

    def __init__(self, input_shape: Shape, filter_shape: Shape, is_depthwise: bool, *window: Any) -> None:
        if len(filter_shape) != 4 or min(filter_shape) < 1:
            raise InvalidArgumentError(f"the filter must have four positive lengths, not {filter_shape[:8]}")
        self._layout = layout = _layout(input_shape, filter_shape[:2], *window)
        group_channels, output_channels = (1, math.prod(filter_shape[2:])) if is_depthwise else filter_shape[2:]
        group_count, remainder = divmod(layout.shape[1], group_channels)
        if (
            remainder
            or not group_count
            or output_channels % group_count
            or (is_depthwise and group_count != filter_shape[2])
        ):
            raise InvalidArgumentError(f"the filter {filter_shape} does not fit {layout.shape[1]} input channels")
        self._filter_shape = filter_shape
        self._grouped_shape = (*filter_shape[:2], group_channels, output_channels)
        self._channels = output_channels
        self._geometry = layout.geometry | {"groups": group_count}

    def forward(self, x: Array, filters: Array) -> Array:
        """Return the convolution."""
        if self._layout.is_empty:
            return self._layout.zero_result(self._channels, x.dtype)
        return self._layout.restored(self._compute("conv", self._layout.padded(x, x.dtype), self._weight(filters)))

    def input_gradient(self, filters: Array, gradient: Array) -> Array:
        """Return the gradient with respect to the input."""
        gradient = self._layout.checked_gradient(gradient, self._channels)
        result = self._layout.padded(None, filters.dtype)
        if not self._layout.is_empty:
            result = self._compute("conv_input_gradient", gradient, self._weight(filters), result)
        return self._layout.cropped(result)

    def filter_gradient(self, x: Array, gradient: Array) -> Array:
        """Return the gradient with respect to the filter."""
        reserve(self._filter_shape, x.dtype)
        gradient = self._layout.checked_gradient(gradient, self._channels)
        zeros = np.zeros(self._filter_shape, x.dtype)
        if self._layout.is_empty:
            return zeros
        result = self._compute("conv_weight_gradient", gradient, self._layout.padded(x, x.dtype), self._weight(zeros))
        return result.transpose(2, 3, 1, 0).reshape(self._filter_shape)

    def _weight(self, filters: Array) -> Array:
        return filters.reshape(self._grouped_shape).transpose(3, 2, 0, 1)

    def _compute(self, name: str, *operands: Array) -> Array:
        # The kernels copy all windows of at least one example, which may be far more than the input or the result.
        reserve((self._layout.shape[1], *self._layout.size, *self._layout.lengths), operands[0].dtype)
        result: Array = compute(name, *operands, **self._geometry)
        return result


def _convolution_kernel(part: str, is_depthwise: bool) -> Kernel:
    """Return the kernel of a convolution, or of its gradient for the part "BackpropInput" or "BackpropFilter"."""

    def kernel(
        x: Array,
        filters: Array,
        *gradient: Array,
        strides: Sequence[int],
        padding: str,
        explicit_paddings: Sequence[int] = (),
        data_format: str = "NHWC",
        dilations: Sequence[int] = (1, 1, 1, 1),
    ) -> Array:
        # A gradient op is given only the shape of the value whose gradient it computes.
        options = (is_depthwise, strides, padding, explicit_paddings, data_format, dilations)
        if part == "BackpropInput":
            return _Convolution(tuple(x.tolist()), filters.shape, *options).input_gradient(filters, *gradient)
        if part == "BackpropFilter":
            return _Convolution(x.shape, tuple(filters.tolist()), *options).filter_gradient(x, *gradient)
        return _Convolution(x.shape, filters.shape, *options).forward(x, filters)

    return kernel


for _name in ("Conv2D", "DepthwiseConv2dNative"):
    for _part in ("", "BackpropInput", "BackpropFilter"):
        implements(_name + _part, f"_MklNative{_name}{_part}")(_convolution_kernel(_part, _name != "Conv2D"))


def _pooling(
    shape: Sequence[int],
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int],
    data_format: str,
) -> tuple[_Layout, dict[str, Any]]:
    """Return the layout of a pooling op, and the attributes of eagerly's op."""
    size = _spatial(ksize, _order(data_format), "ksize")
    layout = _layout(shape, size, strides, padding, explicit_paddings, data_format)
    return layout, layout.geometry | {"size": layout.size, "ceil_mode": False}


@implements("MaxPool")
def _max_pool(
    x: Array,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Array:
    layout, geometry = _pooling(x.shape, ksize, strides, padding, explicit_paddings, data_format)
    if layout.is_empty:
        return layout.zero_result(layout.shape[1], x.dtype)
    return layout.restored(compute("max_pool", layout.padded(x, x.dtype, -math.inf), **geometry))


@implements("_MklNativeMaxPool", outputs="output workspace")
@functools.wraps(_max_pool)
def _max_pool_with_workspace(x: Array, **attributes: Any) -> tuple[Array, Array]:
    """Add the result in which oneDNN keeps the positions of the maxima. Our gradient kernel finds them again."""
    return _max_pool(x, **attributes), np.zeros(0, np.uint8)


@implements("MaxPoolGrad", "_MklNativeMaxPoolGrad")
def _max_pool_gradient(
    x: Array,
    _result: Array,
    gradient: Array,
    *_workspace: Array,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Array:
    layout, geometry = _pooling(x.shape, ksize, strides, padding, explicit_paddings, data_format)
    gradient = layout.checked_gradient(gradient, layout.shape[1])
    if layout.is_empty:
        return np.zeros_like(x)
    return layout.cropped(compute("max_pool_gradient", gradient, layout.padded(x, x.dtype, -math.inf), **geometry))


def _coverage(layout: _Layout, dtype: Any) -> Array:
    """Return the fraction of each window that is not padding. TensorFlow leaves padding out of an average."""
    fractions = []
    for axis, step in enumerate(layout.geometry["stride"]):
        starts = np.arange(layout.lengths[axis]) * step - layout.widths[axis][0]
        size = layout.size[axis]
        fractions.append((np.minimum(starts + size, layout.shape[axis + 2]) - np.maximum(starts, 0)) / size)
    return np.outer(fractions[0], fractions[1]).astype(dtype)


@implements("AvgPool", "_MklNativeAvgPool")
def _average_pool(
    x: Array, *, ksize: Sequence[int], strides: Sequence[int], padding: str, data_format: str = "NHWC"
) -> Array:
    layout, geometry = _pooling(x.shape, ksize, strides, padding, (), data_format)
    if layout.is_empty:
        return layout.zero_result(layout.shape[1], x.dtype)
    means = compute("avg_pool", layout.padded(x, x.dtype), count_include_pad=True, **geometry)
    return layout.restored(means / _coverage(layout, x.dtype))


@implements("AvgPoolGrad", "_MklNativeAvgPoolGrad")
def _average_pool_gradient(
    shape: Array,
    gradient: Array,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    data_format: str = "NHWC",
) -> Array:
    layout, geometry = _pooling(shape.tolist(), ksize, strides, padding, (), data_format)
    gradient = layout.checked_gradient(gradient, layout.shape[1])
    result = layout.padded(None, gradient.dtype)
    if not layout.is_empty:
        scaled = gradient / _coverage(layout, gradient.dtype)
        result = compute("avg_pool_gradient", scaled, result, count_include_pad=True, **geometry)
    return layout.cropped(result)
