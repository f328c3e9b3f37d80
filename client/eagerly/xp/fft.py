"""Discrete Fourier transforms, as in the `fft` extension of the array API standard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import Integers, as_tensor, axis_in, integer, integers, run_op
from eagerly.xp.creation import arange
from eagerly.xp.dtypes import astype, float64
from eagerly.xp.elementwise import conj
from eagerly.xp.manipulation import roll
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import DType

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft", "irfftn", "rfft",
    "rfftfreq", "rfftn",
]  # fmt: skip

Norm = Literal["backward", "ortho", "forward"]

# `hfft` and `ihfft` are computed by a transform in the opposite direction, which needs the opposite scaling.
_INVERSE_NORMS: dict[str | None, Norm] = {"backward": "forward", "forward": "backward", None: "forward"}


def fft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Compute the discrete Fourier transform along one axis.

    Args:
        x: The signal.
        n: The length to which the input is truncated or zero-padded. The default is the length of the axis.
        axis: The axis to transform.
        norm: Which direction is divided by the signal length: `"backward"` scales the inverse transform, `"forward"`
            scales the forward transform, and `"ortho"` divides both by the square root of the length.

    Returns:
        The complex spectrum, with length `n` along `axis`.
    """
    return _transform("fftn", x, n, axis, norm)


def ifft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Compute the inverse of `fft`.

    Args:
        x: The spectrum.
        n: The length to which the input is truncated or zero-padded. The default is the length of the axis.
        axis: The axis to transform.
        norm: Which direction is divided by the signal length: `"backward"` scales the inverse transform, `"forward"`
            scales the forward transform, and `"ortho"` divides both by the square root of the length.

    Returns:
        The complex signal, with length `n` along `axis`.
    """
    return _transform("ifftn", x, n, axis, norm)


def rfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Compute the discrete Fourier transform of a real signal, omitting the redundant negative frequencies.

    Args:
        x: The real signal.
        n: The length to which the input is truncated or zero-padded. The default is the length of the axis.
        axis: The axis to transform.
        norm: Which direction is divided by the signal length: `"backward"` scales the inverse transform, `"forward"`
            scales the forward transform, and `"ortho"` divides both by the square root of the length.

    Returns:
        The complex spectrum, with length `n // 2 + 1` along `axis`.
    """
    return _transform("rfftn", x, n, axis, norm)


def irfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Compute the inverse of `rfft`.

    Args:
        x: The non-negative frequencies of the spectrum.
        n: The length of the output. The default is `2 * (m - 1)`, where `m` is the length of the input's axis.
        axis: The axis to transform.
        norm: Which direction is divided by the signal length: `"backward"` scales the inverse transform, `"forward"`
            scales the forward transform, and `"ortho"` divides both by the square root of the length.

    Returns:
        The real signal, with length `n` along `axis`.
    """
    return _transform("irfftn", x, n, axis, norm)


def hfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Compute the discrete Fourier transform of a signal with Hermitian symmetry.

    Args:
        x: The first half of the signal.
        n: The length of the output. The default is `2 * (m - 1)`, where `m` is the length of the input's axis.
        axis: The axis to transform.
        norm: Which direction is divided by the signal length: `"backward"` scales the inverse transform, `"forward"`
            scales the forward transform, and `"ortho"` divides both by the square root of the length.

    Returns:
        The real spectrum, with length `n` along `axis`.
    """
    return irfft(conj(x), n=n, axis=axis, norm=_INVERSE_NORMS.get(norm, norm))


def ihfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """Compute the inverse of `hfft`.

    Args:
        x: The real spectrum.
        n: The length to which the input is truncated or zero-padded. The default is the length of the axis.
        axis: The axis to transform.
        norm: Which direction is divided by the signal length: `"backward"` scales the inverse transform, `"forward"`
            scales the forward transform, and `"ortho"` divides both by the square root of the length.

    Returns:
        The first half of the complex signal, with length `n // 2 + 1` along `axis`.
    """
    return conj(rfft(x, n=n, axis=axis, norm=_INVERSE_NORMS.get(norm, norm)))


def fftn(
    x: Tensor, /, *, s: Sequence[int] | None = None, axes: Sequence[int] | None = None, norm: Norm = "backward"
) -> Tensor:
    """Compute the discrete Fourier transform along several axes.

    Args:
        x: The signal.
        s: For each transformed axis, the length to which the input is truncated or zero-padded. -1, or omitting `s`,
            keeps the input's length.
        axes: The axes to transform. The default is the last `len(s)` axes, or all axes if `s` is omitted.
        norm: Which direction is divided by the signal length: `"backward"` scales the inverse transform, `"forward"`
            scales the forward transform, and `"ortho"` divides both by the square root of the length.

    Returns:
        The complex spectrum.
    """
    return _transform("fftn", x, s, axes, norm)


def ifftn(
    x: Tensor, /, *, s: Sequence[int] | None = None, axes: Sequence[int] | None = None, norm: Norm = "backward"
) -> Tensor:
    """Compute the inverse of `fftn`.

    Args:
        x: The spectrum.
        s: For each transformed axis, the length to which the input is truncated or zero-padded. -1, or omitting `s`,
            keeps the input's length.
        axes: The axes to transform. The default is the last `len(s)` axes, or all axes if `s` is omitted.
        norm: Which direction is divided by the signal length: `"backward"` scales the inverse transform, `"forward"`
            scales the forward transform, and `"ortho"` divides both by the square root of the length.

    Returns:
        The complex signal.
    """
    return _transform("ifftn", x, s, axes, norm)


def rfftn(
    x: Tensor, /, *, s: Sequence[int] | None = None, axes: Sequence[int] | None = None, norm: Norm = "backward"
) -> Tensor:
    """Compute the discrete Fourier transform of a real signal along several axes.

    Args:
        x: The real signal.
        s: For each transformed axis, the length to which the input is truncated or zero-padded. -1, or omitting `s`,
            keeps the input's length.
        axes: The axes to transform. The default is the last `len(s)` axes, or all axes if `s` is omitted.
        norm: Which direction is divided by the signal length: `"backward"` scales the inverse transform, `"forward"`
            scales the forward transform, and `"ortho"` divides both by the square root of the length.

    Returns:
        The complex spectrum, without the negative frequencies of the last transformed axis.
    """
    return _transform("rfftn", x, s, axes, norm)


def irfftn(
    x: Tensor, /, *, s: Sequence[int] | None = None, axes: Sequence[int] | None = None, norm: Norm = "backward"
) -> Tensor:
    """Compute the inverse of `rfftn`.

    Args:
        x: The spectrum, without the negative frequencies of the last transformed axis.
        s: The length of the output along each transformed axis. The default is the input's length `m`, except that the
            last transformed axis has length `2 * (m - 1)`.
        axes: The axes to transform. The default is the last `len(s)` axes, or all axes if `s` is omitted.
        norm: Which direction is divided by the signal length: `"backward"` scales the inverse transform, `"forward"`
            scales the forward transform, and `"ortho"` divides both by the square root of the length.

    Returns:
        The real signal.
    """
    return _transform("irfftn", x, s, axes, norm)


def fftfreq(n: int, /, *, d: float = 1.0, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Compute the frequency of each element of the result of `fft`.

    Args:
        n: The number of samples in the signal.
        d: The spacing between samples.
        dtype: The dtype of the result. The default is `float64`.
        device: The name of the device that creates the tensor. By default, the current device scope decides.

    Returns:
        A vector of `n` frequencies in cycles per unit of `d`: zero, the positive ones, and then the negative ones.
    """
    cycles = (arange(n, device=device) + n // 2) % n - n // 2
    return astype(cycles / float(n * d), float64 if dtype is None else dtype, device=device)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Compute the frequency of each element of the result of `rfft`.

    Args:
        n: The number of samples in the signal.
        d: The spacing between samples.
        dtype: The dtype of the result. The default is `float64`.
        device: The name of the device that creates the tensor. By default, the current device scope decides.

    Returns:
        A vector of `n // 2 + 1` non-negative frequencies, in cycles per unit of `d`.
    """
    cycles = arange(integer(n, "n") // 2 + 1, device=device)
    return astype(cycles / float(n * d), float64 if dtype is None else dtype, device=device)


def fftshift(x: Tensor, /, *, axes: Integers | None = None) -> Tensor:
    """Move the zero frequency to the centre of a spectrum.

    Args:
        x: The spectrum.
        axes: The axis or axes to shift. By default, all axes are shifted.

    Returns:
        A tensor with the shape of `x`.
    """
    return _shift(as_tensor(x), axes, direction=1)


def ifftshift(x: Tensor, /, *, axes: Integers | None = None) -> Tensor:
    """Undo `fftshift`: move the zero frequency back to the start.

    Args:
        x: The centred spectrum.
        axes: The axis or axes to shift. By default, all axes are shifted.

    Returns:
        A tensor with the shape of `x`.
    """
    return _shift(as_tensor(x), axes, direction=-1)


def _transform(name: str, x: Tensor, s: Integers | None, axes: Integers | None, norm: Norm) -> Tensor:
    """Issue the named n-dimensional transform, after filling in the defaults of its lengths `s` and its axes."""
    x, requested = as_tensor(x), None if s is None else integers(s, "A length")
    resolved_axes = _resolve_axes(x, list(range(-len(requested), 0)) if axes is None and requested else axes)
    if requested is not None and len(requested) != len(resolved_axes):
        raise InvalidArgumentError(
            f"The lengths {requested} and the axes {resolved_axes} differ in number. Give one length for each axis."
        )
    lengths = [
        x.shape[axis] if length == -1 else length
        for axis, length in zip(resolved_axes, requested or [-1] * len(resolved_axes), strict=True)
    ]
    if name == "irfftn" and requested is None and lengths:
        lengths[-1] = 2 * (lengths[-1] - 1)
    return run_op(name, x, s=tuple(lengths), axes=resolved_axes, norm=norm or "backward")


def _shift(x: Tensor, axes: Integers | None, direction: int) -> Tensor:
    """Roll each axis by half its length, forwards if `direction` is 1 and backwards if it is -1."""
    resolved_axes = _resolve_axes(x, axes)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in resolved_axes], axis=resolved_axes)


def _resolve_axes(x: Tensor, axes: Integers | None) -> tuple[int, ...]:
    """Return the axes as non-negative numbers. None means all axes."""
    return tuple(range(x.ndim) if axes is None else [axis_in(axis, x.ndim) for axis in integers(axes, "An axis")])
