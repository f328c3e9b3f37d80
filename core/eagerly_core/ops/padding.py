"""The kernels and shape rules of `pad`, which surrounds an array with a constant, and of `crop`, its gradient."""

from typing import Any

import numpy as np

from eagerly_core.ops.specs import UNKNOWN, Array, Shape

Widths = tuple[tuple[int, int], ...]
"""The number of elements to add before and after each axis."""


def pad(x: Array, value: Any, *, widths: Widths) -> Array:
    """Return `x` surrounded by `value`."""
    result = np.empty(padded_shape(x.shape, np.shape(value), widths=widths), x.dtype)
    result[...] = value
    crop(result, widths=widths)[...] = x
    return result


def crop(x: Array, *, widths: Widths) -> Array:
    """Return a view of `x` without its padding. Unlike a slice, this op can be traced when a length is unknown."""
    return x[..., *(slice(before, -after or None) for before, after in widths)]


def padded_shape(x: Shape, value: Shape, *, widths: Widths) -> Shape:
    """Return the shape of `x` after padding."""
    if value:
        raise ValueError("the padding value must be a scalar")
    if len(widths) != len(x) or any(min(pair) < 0 for pair in widths):
        raise ValueError(f"the widths are {widths}; give two that are not negative for each axis, and slice to crop")
    pairs = zip(x, widths, strict=True)
    return tuple(UNKNOWN if length is UNKNOWN else before + length + after for length, (before, after) in pairs)


def cropped_shape(x: Shape, *, widths: Widths) -> Shape:
    """Return the shape of `x` after its padding is removed."""
    pairs = zip(x, widths, strict=True)
    return tuple(UNKNOWN if length is UNKNOWN else length - before - after for length, (before, after) in pairs)
