"""Discrete Fourier transforms. `n` and `s` give the lengths that the signal is cut or padded to."""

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

_INVERSE_NORMS: dict[str | None, Norm] = {"backward": "forward", "forward": "backward", None: "forward"}


def fft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform along one axis."""
    return _transform("fftn", x, n, axis, norm)


def ifft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `fft`."""
    return _transform("ifftn", x, n, axis, norm)


def rfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform of a real signal, without its negative frequencies."""
    return _transform("rfftn", x, n, axis, norm)


def irfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfft`."""
    return _transform("irfftn", x, n, axis, norm)


def hfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The real transform of a signal with Hermitian symmetry, of which x is half."""
    return irfft(conj(x), n=n, axis=axis, norm=_INVERSE_NORMS.get(norm, norm))


def ihfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return conj(rfft(x, n=n, axis=axis, norm=_INVERSE_NORMS.get(norm, norm)))


def fftn(
    x: Tensor, /, *, s: Sequence[int] | None = None, axes: Sequence[int] | None = None, norm: Norm = "backward"
) -> Tensor:
    """The transform along several axes, by default all."""
    return _transform("fftn", x, s, axes, norm)


def ifftn(
    x: Tensor, /, *, s: Sequence[int] | None = None, axes: Sequence[int] | None = None, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `fftn`."""
    return _transform("ifftn", x, s, axes, norm)


def rfftn(
    x: Tensor, /, *, s: Sequence[int] | None = None, axes: Sequence[int] | None = None, norm: Norm = "backward"
) -> Tensor:
    """`fftn` of a real signal, without the negative frequencies of the last axis."""
    return _transform("rfftn", x, s, axes, norm)


def irfftn(
    x: Tensor, /, *, s: Sequence[int] | None = None, axes: Sequence[int] | None = None, norm: Norm = "backward"
) -> Tensor:
    """The inverse of `rfftn`."""
    return _transform("irfftn", x, s, axes, norm)


def fftfreq(n: int, /, *, d: float = 1.0, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """The frequencies of `fft`, for `n` samples that are `d` apart."""
    cycles = (arange(n, device=device) + n // 2) % n - n // 2
    return astype(cycles / float(n * d), float64 if dtype is None else dtype, device=device)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """The frequencies of `rfft`, for `n` samples that are `d` apart."""
    cycles = arange(integer(n, "n") // 2 + 1, device=device)
    return astype(cycles / float(n * d), float64 if dtype is None else dtype, device=device)


def fftshift(x: Tensor, /, *, axes: Integers | None = None) -> Tensor:
    """The spectrum with frequency 0 in the middle of the given axes, by default all."""
    return _shift(as_tensor(x), axes, 1)


def ifftshift(x: Tensor, /, *, axes: Integers | None = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shift(as_tensor(x), axes, -1)


def _transform(name: str, x: Tensor, s: Integers | None, axes: Integers | None, norm: Norm) -> Tensor:
    x, requested = as_tensor(x), None if s is None else integers(s, "A length")
    resolved_axes = _resolve_axes(x, list(range(-len(requested), 0)) if axes is None and requested else axes)
    if requested is not None and len(requested) != len(resolved_axes):
        raise InvalidArgumentError(f"The lengths {requested} and the axes {resolved_axes} must be as many.")
    lengths = [
        x.shape[axis] if length == -1 else length
        for axis, length in zip(resolved_axes, requested or [-1] * len(resolved_axes), strict=True)
    ]
    if name == "irfftn" and requested is None and lengths:
        lengths[-1] = 2 * (lengths[-1] - 1)
    return run_op(name, x, s=tuple(lengths), axes=resolved_axes, norm=norm or "backward")


def _shift(x: Tensor, axes: Integers | None, direction: int) -> Tensor:
    resolved_axes = _resolve_axes(x, axes)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in resolved_axes], axis=resolved_axes)


def _resolve_axes(x: Tensor, axes: Integers | None) -> tuple[int, ...]:
    return tuple(range(x.ndim) if axes is None else [axis_in(axis, x.ndim) for axis in integers(axes, "An axis")])
