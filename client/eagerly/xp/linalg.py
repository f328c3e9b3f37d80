"""Linear algebra, as in the `linalg` extension of the array API standard.

A tensor with more than two axes is treated as a stack of matrices in its last two axes. An error that depends on the
data, such as a singular matrix, is raised when the result is read.
"""

from __future__ import annotations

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
    """The result of `eig` and `eigh`.

    Attributes:
        eigenvalues: The eigenvalues, of shape `(..., M)`.
        eigenvectors: The matching unit eigenvectors as columns, of shape `(..., M, M)`.
    """

    eigenvalues: Tensor
    eigenvectors: Tensor


class QR(NamedTuple):
    """The result of `qr`.

    Attributes:
        Q: The factor with orthonormal columns.
        R: The upper triangular factor.
    """

    Q: Tensor
    R: Tensor


class SignedLog(NamedTuple):
    """The result of `slogdet`.

    Attributes:
        sign: The sign of the determinant, which is 0 for a singular matrix.
        logabsdet: The natural logarithm of the determinant's absolute value.
    """

    sign: Tensor
    logabsdet: Tensor


class SVD(NamedTuple):
    """The result of `svd`.

    Attributes:
        U: The left singular vectors, as columns.
        S: The singular values, in descending order.
        Vh: The conjugated right singular vectors, as rows.
    """

    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """Compute the Cholesky decomposition of a positive definite matrix.

    Args:
        x: A symmetric or Hermitian matrix, or a stack of them, of shape `(..., M, M)`.
        upper: Return the upper triangular factor, which is the conjugate transpose of the lower one.

    Returns:
        The lower triangular `L` for which `L @ conj(L).mT` equals `x`, or the upper factor if `upper` is true.
    """
    return run_op("cholesky", x, upper=bool(upper))


def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """Compute the cross product of three-element vectors.

    Args:
        x1: The first vectors.
        x2: The second vectors. The other axes broadcast with those of `x1`.
        axis: The axis that holds the vectors.

    Returns:
        The cross products, along `axis`.

    Raises:
        InvalidArgumentError: `axis` does not have length 3 in both tensors.
    """
    x1, x2 = as_tensor(x1), as_tensor(x2)
    if any(x.shape[axis_in(axis, x.ndim)] != 3 for x in (x1, x2)):
        raise InvalidArgumentError(f"cross needs length 3 along axis {axis} of both {x1.shape} and {x2.shape}.")
    a, b = unstack(x1, axis=axis), unstack(x2, axis=axis)
    return stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis=axis)


def det(x: Tensor, /) -> Tensor:
    """Compute the determinant.

    Args:
        x: A square matrix or a stack of square matrices, of shape `(..., M, M)`.

    Returns:
        The determinants, of shape `x.shape[:-2]`.
    """
    return run_op("det", x)


def slogdet(x: Tensor, /) -> SignedLog:
    """Compute the sign and the logarithm of the determinant, which avoids overflow and underflow.

    Args:
        x: A square matrix or a stack of square matrices, of shape `(..., M, M)`.

    Returns:
        A named tuple `(sign, logabsdet)`. The determinant is `sign * exp(logabsdet)`.
    """
    return SignedLog(*run_tuple_op("slogdet", x))


def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """Extract a diagonal of each matrix.

    Args:
        x: A matrix or a stack of matrices, of shape `(..., M, N)`.
        offset: The diagonal to extract. 0 is the main diagonal, a positive number is above it, and a negative number is
            below it.

    Returns:
        A tensor whose last axis holds the diagonal.
    """
    return run_op("diagonal", x, offset=integer(offset, "offset"))


def trace(x: Tensor, /, *, offset: int = 0, dtype: DType | None = None) -> Tensor:
    """Sum a diagonal of each matrix.

    Args:
        x: A matrix or a stack of matrices, of shape `(..., M, N)`.
        offset: The diagonal to sum. 0 is the main diagonal, a positive number is above it, and a negative number is
            below it.
        dtype: The dtype in which to compute the result. By default, booleans and integers are widened to 64 bits, and
            other dtypes are kept.

    Returns:
        The sums, of shape `x.shape[:-2]`.
    """
    return reductions.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def eig(x: Tensor, /) -> Eigen:
    """Compute the eigenvalues and eigenvectors of a general square matrix.

    Args:
        x: A square matrix or a stack of square matrices, of shape `(..., M, M)`.

    Returns:
        A named tuple `(eigenvalues, eigenvectors)`, with the eigenvectors as columns. Both are always complex.
    """
    return Eigen(*run_tuple_op("eig", x))


def eigvals(x: Tensor, /) -> Tensor:
    """Compute the eigenvalues of a general square matrix.

    Args:
        x: A square matrix or a stack of square matrices, of shape `(..., M, M)`.

    Returns:
        The eigenvalues, of shape `(..., M)`. They are always complex.
    """
    return run_op("eigvals", x)


def eigh(x: Tensor, /) -> Eigen:
    """Compute the eigenvalues and eigenvectors of a symmetric or Hermitian matrix.

    Args:
        x: A symmetric or Hermitian matrix, or a stack of them, of shape `(..., M, M)`.

    Returns:
        A named tuple `(eigenvalues, eigenvectors)`. The eigenvalues are real and ascending, and the eigenvectors are
        columns.
    """
    return Eigen(*run_tuple_op("eigh", x))


def eigvalsh(x: Tensor, /) -> Tensor:
    """Compute the eigenvalues of a symmetric or Hermitian matrix.

    Args:
        x: A symmetric or Hermitian matrix, or a stack of them, of shape `(..., M, M)`.

    Returns:
        The real eigenvalues in ascending order, of shape `(..., M)`.
    """
    return run_op("eigvalsh", x)


def inv(x: Tensor, /) -> Tensor:
    """Compute the inverse of a matrix.

    Args:
        x: A square matrix or a stack of square matrices, of shape `(..., M, M)`.

    Returns:
        The inverses, with the shape of `x`.
    """
    return run_op("inv", x)


def pinv(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Tensor:
    """Compute the Moore-Penrose pseudo-inverse.

    Args:
        x: A matrix or a stack of matrices, of shape `(..., M, N)`.
        rtol: Singular values up to `rtol` times the largest one count as 0. The default is `max(M, N)` times the
            machine epsilon of the dtype.

    Returns:
        The pseudo-inverses, of shape `(..., N, M)`.
    """
    return run_op("pinv", x := as_tensor(x), _default_tolerance(x) if rtol is None else rtol)


def matrix_rank(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Tensor:
    """Compute the rank of a matrix, which is its number of non-zero singular values.

    Args:
        x: A matrix or a stack of matrices, of shape `(..., M, N)`.
        rtol: Singular values up to `rtol` times the largest one count as 0. The default is `max(M, N)` times the
            machine epsilon of the dtype.

    Returns:
        The ranks, as integers of shape `x.shape[:-2]`.
    """
    values, tolerance = svdvals(x := as_tensor(x)), _default_tolerance(x) if rtol is None else rtol
    # The singular values are in descending order, so the first is the largest.
    return reductions.sum(
        values > values[..., :1] * (tolerance[..., None] if isinstance(tolerance, Tensor) else tolerance), axis=-1
    )


def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """Raise a square matrix to an integer power.

    Args:
        x: A square matrix or a stack of square matrices, of shape `(..., M, M)`.
        n: The exponent. 0 gives the identity matrix, and a negative exponent raises the inverse to `-n`.

    Returns:
        A tensor with the shape of `x`.
    """
    return run_op("matrix_power", inv(x) if integer(n, "n") < 0 else x, n=abs(integer(n, "n")))


def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Compute the outer product of two vectors.

    Args:
        x1: A vector of length `M`.
        x2: A vector of length `N`.

    Returns:
        A matrix of shape `(M, N)` whose element `[i, j]` is `x1[i] * x2[j]`.

    Raises:
        InvalidArgumentError: An argument is not a vector.
    """
    x1, x2 = as_tensor(x1), as_tensor(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise InvalidArgumentError(f"outer takes two vectors, and the shapes are {x1.shape} and {x2.shape}.")
    return x1[:, None] * x2


def qr(x: Tensor, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QR:
    """Compute the QR decomposition.

    Args:
        x: A matrix or a stack of matrices, of shape `(..., M, N)`.
        mode: With `"reduced"`, `Q` has `min(M, N)` columns. With `"complete"`, it has `M` columns.

    Returns:
        A named tuple `(Q, R)`, where `Q` has orthonormal columns, `R` is upper triangular, and `Q @ R` equals `x`.
    """
    return QR(*run_tuple_op("qr", x, mode=str(mode)))


def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Solve a system of linear equations.

    Args:
        x1: The coefficient matrices, of shape `(..., M, M)`.
        x2: The right-hand sides: a vector of shape `(M,)`, or matrices of shape `(..., M, K)`.

    Returns:
        The solution `X` of `x1 @ X == x2`.
    """
    return run_op("solve", x1, x2)


def svd(x: Tensor, /, *, full_matrices: bool = True) -> SVD:
    """Compute the singular value decomposition.

    Args:
        x: A matrix or a stack of matrices, of shape `(..., M, N)`.
        full_matrices: If true, `U` and `Vh` are square. Otherwise each holds only `min(M, N)` singular vectors.

    Returns:
        A named tuple `(U, S, Vh)`, with the singular values `S` in descending order.
    """
    return SVD(*run_tuple_op("svd", x, full_matrices=bool(full_matrices)))


def svdvals(x: Tensor, /) -> Tensor:
    """Compute the singular values.

    Args:
        x: A matrix or a stack of matrices, of shape `(..., M, N)`.

    Returns:
        The singular values in descending order, of shape `(..., min(M, N))`.
    """
    return run_op("svdvals", x)


def vector_norm(x: Tensor, /, *, axis: Integers | None = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """Compute a vector norm.

    Args:
        x: The input tensor.
        axis: The axis or axes that form each vector. By default, the whole tensor is one vector.
        keepdims: Keep each reduced axis in the result, with length 1.
        ord: The order `p` of the norm `sum(abs(x) ** p) ** (1 / p)`. `inf` gives the largest absolute value, `-inf`
            gives the smallest, and 0 counts the non-zero elements.

    Returns:
        The norms, with a real floating-point dtype.
    """
    axes = None if axis is None else integers(axis, "An axis")
    return run_op("vector_norm", as_tensor(x), axis=axes, keepdims=bool(keepdims), ord=float(ord))


def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro") -> Tensor:
    """Compute a matrix norm.

    Args:
        x: A matrix or a stack of matrices, of shape `(..., M, N)`.
        keepdims: Keep the last two axes in the result, with length 1.
        ord: `"fro"` for the Frobenius norm, `"nuc"` for the sum of the singular values, 1 for the largest absolute
            column sum, `inf` for the largest absolute row sum, or 2 for the largest singular value. -1, `-inf` and -2
            take the smallest instead.

    Returns:
        The norm of each matrix, with a real floating-point dtype.

    Raises:
        InvalidArgumentError: `ord` is none of these values.
    """
    if ord == "fro":
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        magnitudes = svdvals(x)
    elif ord in (1, -1, math.inf, -math.inf):
        magnitudes = vector_norm(x, axis=-2 if ord in (1, -1) else -1, ord=1)
    else:
        raise InvalidArgumentError(f"ord is {ord!r}. Use 'fro', 'nuc', 1, 2, inf, or the negative of one of those.")
    # `max` and `min` reject an empty axis, so `sum` also serves to give an empty matrix the norm 0.
    reduce = (
        reductions.sum if ord == "nuc" or not magnitudes.shape[-1] else reductions.max if ord > 0 else reductions.min
    )
    norm = reduce(magnitudes, axis=-1)
    return norm[..., None, None] if keepdims else norm


def _default_tolerance(x: Tensor) -> float:
    """Return the default `rtol`: the larger matrix dimension times the machine epsilon of the dtype."""
    is_float_or_complex = category(x.dtype) in "fc"
    return max(x.shape[-2:], default=1) * finfo(x if is_float_or_complex else float64).eps
