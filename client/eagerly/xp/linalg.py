"""Linear algebra. A tensor of more than two dimensions is a stack of matrices."""

import math
from typing import Literal, NamedTuple

from eagerly.tensors.tensor import Tensor
from eagerly.xp import reductions
from eagerly.xp.arguments import Integers, as_tensor, axis_in, integer, integers, run_op, run_tuple_op
from eagerly.xp.dtypes import finfo, float64
from eagerly.xp.manipulation import stack, unstack
from eagerly.xp.products import matmul, matrix_transpose, tensordot, vecdot
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import DType, category

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul", "matrix_norm",
    "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr", "slogdet", "solve", "svd", "svdvals",
    "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class SignedLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """The triangular L for which `L @ L.mT` is the positive definite x, or with `upper` its conjugate transpose."""
    return run_op("cholesky", x, upper=bool(upper))


def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of length 3 along an axis."""
    x1, x2 = as_tensor(x1), as_tensor(x2)
    if any(x.shape[axis_in(axis, x.ndim)] != 3 for x in (x1, x2)):
        raise InvalidArgumentError(f"cross needs length 3 along axis {axis} of both {x1.shape} and {x2.shape}.")
    a, b = unstack(x1, axis=axis), unstack(x2, axis=axis)
    return stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis=axis)


def det(x: Tensor, /) -> Tensor:
    """The determinant."""
    return run_op("det", x)


def slogdet(x: Tensor, /) -> SignedLog:
    """The determinant's sign, and the logarithm of its size."""
    return SignedLog(*run_tuple_op("slogdet", x))


def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """The diagonal that is `offset` places above the main one."""
    return run_op("diagonal", x, offset=integer(offset, "offset"))


def trace(x: Tensor, /, *, offset: int = 0, dtype: DType | None = None) -> Tensor:
    """The sum of a diagonal."""
    return reductions.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def eig(x: Tensor, /) -> Eigen:
    """The eigenvalues, and the eigenvectors as columns. Both are always complex."""
    return Eigen(*run_tuple_op("eig", x))


def eigvals(x: Tensor, /) -> Tensor:
    """The eigenvalues, which are always complex."""
    return run_op("eigvals", x)


def eigh(x: Tensor, /) -> Eigen:
    """The ascending eigenvalues of a symmetric or Hermitian matrix, and its eigenvectors as columns."""
    return Eigen(*run_tuple_op("eigh", x))


def eigvalsh(x: Tensor, /) -> Tensor:
    """The ascending eigenvalues of a symmetric or Hermitian matrix."""
    return run_op("eigvalsh", x)


def inv(x: Tensor, /) -> Tensor:
    """The inverse."""
    return run_op("inv", x)


def pinv(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as 0."""
    return run_op("pinv", x := as_tensor(x), _default_tolerance(x) if rtol is None else rtol)


def matrix_rank(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Tensor:
    """How many singular values are above `rtol` times the largest."""
    values, tolerance = svdvals(x := as_tensor(x)), _default_tolerance(x) if rtol is None else rtol
    return reductions.sum(
        values > values[..., :1] * (tolerance[..., None] if isinstance(tolerance, Tensor) else tolerance), axis=-1
    )


def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """The product of `n` copies of x or, if that is negative, of its inverse."""
    return run_op("matrix_power", inv(x) if integer(n, "n") < 0 else x, n=abs(integer(n, "n")))


def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The matrix of all products of two vectors' elements."""
    x1, x2 = as_tensor(x1), as_tensor(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise InvalidArgumentError(f"outer takes two vectors, and the shapes are {x1.shape} and {x2.shape}.")
    return x1[:, None] * x2


def qr(x: Tensor, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QR:
    """Orthonormal columns and an upper triangle, whose product is x."""
    return QR(*run_tuple_op("qr", x, mode=str(mode)))


def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The X for which `x1 @ X` is x2."""
    return run_op("solve", x1, x2)


def svd(x: Tensor, /, *, full_matrices: bool = True) -> SVD:
    """The singular value decomposition."""
    return SVD(*run_tuple_op("svd", x, full_matrices=bool(full_matrices)))


def svdvals(x: Tensor, /) -> Tensor:
    """The singular values, largest first."""
    return run_op("svdvals", x)


def vector_norm(x: Tensor, /, *, axis: Integers | None = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """The norm of the vectors along the given axes, by default all."""
    axes = None if axis is None else integers(axis, "An axis")
    return run_op("vector_norm", as_tensor(x), axis=axes, keepdims=bool(keepdims), ord=float(ord))


def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro") -> Tensor:
    """The Frobenius norm, the nuclear one, or that of the order 1, 2 or infinity, or of their negatives."""
    if ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        magnitudes = svdvals(x)
    elif ord in (1, -1, math.inf, -math.inf):
        magnitudes = vector_norm(x, axis=-2 if ord in (1, -1) else -1, ord=1)
    else:
        raise InvalidArgumentError(f"ord is {ord!r}. Use 'fro', 'nuc', 1, 2, inf, or the negative of one of those.")
    reduce = (
        reductions.sum if ord == "nuc" or not magnitudes.shape[-1] else reductions.max if ord > 0 else reductions.min
    )
    norm = reduce(magnitudes, axis=-1)
    return norm[..., None, None] if keepdims else norm


def _default_tolerance(x: Tensor) -> float:
    return max(x.shape[-2:], default=1) * finfo(x if category(x.dtype) in "fc" else float64).eps
