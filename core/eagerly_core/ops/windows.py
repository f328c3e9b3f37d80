"""The geometry of the windows that convolution and pooling slide over a tensor, and the shape rules of those ops.

A tensor has the shape `(batch, channels, *spatial)`, with one to three spatial axes. Along one spatial axis, output
position `i` reads the input positions `i * stride + offset * dilation - padding`, for each `offset` below the window's
size. A position outside the input is padding. These are torch's conventions.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from eagerly_core.ops.specs import UNKNOWN, Shape

MAX_SPATIAL_AXES = 3

Index = tuple[Any, ...]


@dataclass(frozen=True)
class Window:
    """A sliding window. Each tuple has one number for each spatial axis.

    Attributes:
        size: The number of elements that the window reads.
        stride: The distance between the starts of neighbouring windows.
        padding: The number of positions that are added before and after the input.
        dilation: The distance between neighbouring elements of one window.
        ceil_mode: Whether a last window that overhangs the padded input is kept.
    """

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool = False

    def output_lengths(self, x: Shape) -> Shape:
        """Return the number of windows along each spatial axis of the shape `x`, or raise ValueError if none fits."""
        if not 1 <= len(x) - 2 <= MAX_SPATIAL_AXES:
            raise ValueError("the input must have the shape (batch, channels, *spatial), with 1 to 3 spatial axes")
        for name, least in [("size", 1), ("stride", 1), ("padding", 0), ("dilation", 1)]:
            values = getattr(self, name)
            if len(values) != len(x) - 2 or min(values) < least:
                raise ValueError(
                    f"the window's {name} is {values}; give one integer of at least {least}, or one for each of the "
                    f"{len(x) - 2} spatial axes"
                )
        return tuple(UNKNOWN if length is UNKNOWN else self._count(axis, length) for axis, length in enumerate(x[2:]))

    def slices(self, x: Shape) -> Iterator[tuple[tuple[int, ...], Index, Index]]:
        """Yield `(offset, outputs, inputs)` for each offset within the window, in row-major order.

        `inputs` indexes the elements that the windows read at that offset, in an array of the shape `x`. `outputs`
        indexes those windows in the result. Windows that read padding at the offset are left out of both, so no kernel
        has to make a padded copy of its input.
        """
        axes = [list(self._slices_along(axis, length)) for axis, length in enumerate(x[2:])]
        for combination in itertools.product(*axes):
            offset, outputs, inputs = zip(*combination, strict=True)
            yield offset, (..., *outputs), (..., *inputs)

    def _count(self, axis: int, length: int) -> int:
        stride, padding = self.stride[axis], self.padding[axis]
        span = (self.size[axis] - 1) * self.dilation[axis] + 1
        count = (length + 2 * padding - span + (stride - 1 if self.ceil_mode else 0)) // stride + 1
        if self.ceil_mode and (count - 1) * stride >= length + padding:  # No window may start after the input ends.
            count -= 1
        if count < 1 or length < 1:
            raise ValueError(
                f"a window that spans {span} elements does not fit axis {axis + 2}, which has the length {length} and "
                f"the padding {padding}; channels must come before the spatial axes"
            )
        return count

    def _slices_along(self, axis: int, length: int) -> Iterator[tuple[int, slice, slice]]:
        stride, padding, dilation = self.stride[axis], self.padding[axis], self.dilation[axis]
        count, offset = self._count(axis, length), 0
        while offset < self.size[axis]:
            shift = offset * dilation - padding
            # At this offset, the windows before `first` read before the input, and those after `last` read after it.
            first, last = max(0, -(shift // stride)), min(count - 1, (length - 1 - shift) // stride)
            if first <= last:
                yield offset, slice(first, last + 1), slice(first * stride + shift, last * stride + shift + 1, stride)
                offset += 1
            elif first == 0:
                return
            else:  # Skip to where the next window reaches the input, so that a huge padding takes no time.
                offset = -(((min(first, count) - 1) * stride - padding) // dilation)


def convolution_shape(x: Shape, weight: Shape, *, groups: int, **window: Any) -> Shape:
    """Return the shape of a convolution. `window` holds the stride, padding and dilation."""
    if len(weight) != len(x):
        raise ValueError(
            "the input must have the shape (batch, in_channels, *spatial), and the weight the shape "
            "(out_channels, in_channels / groups, *kernel_size)"
        )
    lengths = Window(weight[2:], **window).output_lengths(x)
    if groups < 1 or weight[0] % groups:
        raise ValueError(f"groups is {groups}, and must be a positive divisor of the {weight[0]} output channels")
    if x[1] not in (UNKNOWN, weight[1] * groups):
        raise ValueError(
            f"with groups={groups} the weight takes {weight[1] * groups} input channels, but axis 1 of the input has "
            f"{x[1]}; channels must come before the spatial axes"
        )
    return (x[0], weight[0], *lengths)


def pooling_shape(x: Shape, *, count_include_pad: bool = False, **window: Any) -> Shape:
    """Return the shape of a pooling op. `window` holds the fields of `Window`."""
    lengths = Window(**window).output_lengths(x)
    if any(padding > size // 2 for padding, size in zip(window["padding"], window["size"], strict=True)):
        raise ValueError(f"the padding {window['padding']} must be at most half of the window's size {window['size']}")
    return (*x[:2], *lengths)


def pooled_last(*shapes: Shape, **attributes: Any) -> Shape:
    """Return the shape that results from pooling the last operand."""
    return pooling_shape(shapes[-1], **attributes)


def last(*shapes: Shape, **_: Any) -> Shape:
    """Return the shape of the last operand, which is the value whose gradient the op computes."""
    return shapes[-1]
