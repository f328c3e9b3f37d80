"""Lowerings of the Fourier transforms, and of the operators that build complex numbers or take them apart.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.promotion import cast
from eagerly.torch.operators.table import lowers
from eagerly.xp.fft import Norm
from eagerly_core.ops.specs import DType

# torch's `normalization` is 0, 1 or 2, for a result that is divided by 1, by the root of the length, or by the length.
_FORWARD_NORMS: list[Norm] = ["backward", "ortho", "forward"]
_INVERSE_NORMS = _FORWARD_NORMS[::-1]

lowers("_conj", "_conj_physical")(xp.conj)
lowers("_neg_view")(xp.negative)


@lowers("_fft_r2c")
def _real_to_complex(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Tensor:
    return (xp.fft.rfftn if onesided else xp.fft.fftn)(x, axes=dims, norm=_FORWARD_NORMS[normalization])


@lowers("_fft_c2r")
def _complex_to_real(x: Tensor, dims: list[int], normalization: int, last_length: int) -> Tensor:
    lengths = [*(x.shape[dim] for dim in dims[:-1]), last_length]
    return xp.fft.irfftn(x, s=lengths, axes=dims, norm=_INVERSE_NORMS[normalization])


@lowers("_fft_c2c")
def _complex_to_complex(x: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    if not dims:
        return x
    transform, norms = (xp.fft.fftn, _FORWARD_NORMS) if forward else (xp.fft.ifftn, _INVERSE_NORMS)
    return transform(x, axes=dims, norm=norms[normalization])


@lowers("complex")
def _complex(real: Tensor, imaginary: Tensor) -> Tensor:
    """Combine two parts. An imaginary part that is not finite makes the real part NaN, which it does not in torch."""
    return real + imaginary * 1j


@lowers("polar")
def _polar(radius: Tensor, angle: Tensor) -> Tensor:
    return radius * xp.exp(angle * 1j)


@lowers("view_as_complex")
def _from_pairs(x: Tensor) -> Tensor:
    return _complex(x[..., 0], x[..., 1])


@lowers("view_as_real")
def _to_pairs(x: Tensor) -> Tensor:
    return xp.stack([xp.real(x), xp.imag(x)], axis=-1)


@lowers("angle")
def _angle(x: Tensor, *, dtype: DType) -> Tensor:
    if x.dtype.kind == "c":
        return xp.atan2(xp.imag(x), xp.real(x))
    return xp.ceil(xp.clip(-cast(x, dtype), 0, 1)) * xp.pi  # This is pi for a negative number, and NaN for NaN.
