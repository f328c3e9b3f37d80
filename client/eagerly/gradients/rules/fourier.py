"""Gradient rules for the Fourier transforms.

In each rule, `x` is the op's input and `g` is the gradient of its result. A transform first crops or pads `x` to the
lengths `s`, and then multiplies it by a symmetric matrix. So its transpose is the same transform, followed by padding
or cropping to the shape of `x`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly import xp
from eagerly.gradients.registry import GradientRule
from eagerly.xp.manipulation import slice_along_axis


def _resized_like(values: Any, x: Any, axes: tuple[int, ...]) -> Any:
    """Crop the values, or pad them with zeros, to the lengths that `x` has along the axes."""
    widths = [(0, 0)] * x.ndim
    for axis in axes:
        values = slice_along_axis(values, axis, slice(x.shape[axis]))
        widths[axis] = (0, x.shape[axis] - values.shape[axis])
    return xp.pad(values, widths) if any(after for _, after in widths) else values


def _transposed(transform: Callable[..., Any]) -> GradientRule:
    return lambda g, y, x, s, axes, norm: _resized_like(transform(g, s=s, axes=axes, norm=norm), x, axes)


def _inverse_real(g: Any, _: Any, x: Any, *, s: tuple[int, ...], axes: tuple[int, ...], norm: Any) -> Any:
    """Count each frequency twice, since it also stands for its conjugate, except 0 and the Nyquist frequency."""
    counts = np.where(2 * np.arange(s[-1] // 2 + 1) % s[-1], 2, 1).astype(g.dtype)
    half = slice_along_axis(xp.fft.ifftn(g, axes=axes, norm=norm), axes[-1], slice(len(counts)))
    return _resized_like(half * counts.reshape(-1, *[1] * (x.ndim - 1 - axes[-1])), x, axes)


RULES: dict[str, GradientRule | None] = {
    "fftn": _transposed(xp.fft.fftn),
    "ifftn": _transposed(xp.fft.ifftn),
    "irfftn": _inverse_real,
    "rfftn": _transposed(xp.fft.fftn),  # The lengths `s` pad the gradient with zeros for the omitted frequencies.
}
