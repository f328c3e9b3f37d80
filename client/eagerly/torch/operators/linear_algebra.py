"""Lowerings of matrix products, distances and matrix decompositions.

torch's decompositions also return an error code, or factors that only its own gradient formulas read. Those results are
zeros here, or None if no model can reach them. A matrix that cannot be decomposed raises an error when the result is
read.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

import numpy as np

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.elementwise import scaled
from eagerly.torch.operators.promotion import Operand, cast
from eagerly.torch.operators.table import lowers

_MAX_ROWS_FOR_DIFFERENCES = 25
"""By default, torch computes the Euclidean distances between more rows than this with a matrix product."""


@lowers("mm", "bmm")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def _add_product(bias: Tensor, product: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    """Return `beta * bias + alpha * product`. If `beta` is 0, the bias is ignored even where it is NaN."""
    product = scaled(product, cast(alpha, product.dtype))
    if not isinstance(beta, Tensor) and beta == 0:
        return product
    return xp.add(product, scaled(bias, cast(beta, product.dtype)))


@lowers("addmm", "addmv", "baddbmm")
def _add_matmul(bias: Tensor, a: Tensor, b: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    return _add_product(bias, a @ b, beta, alpha)


@lowers("addbmm")
def _add_summed_matmul(bias: Tensor, a: Tensor, b: Tensor, *, beta: Operand, alpha: Operand) -> Tensor:
    return _add_product(bias, xp.tensordot(a, b, axes=([0, 2], [0, 1])), beta, alpha)


@lowers("_cdist_forward")
def _cross_distances(a: Tensor, b: Tensor, order: float, compute_mode: int | None) -> Tensor:
    """Return the distances between the rows of `a` and `b`. Mode 1 asks for a matrix product, and 2 forbids it."""
    is_large = max(a.shape[-2], b.shape[-2]) > _MAX_ROWS_FOR_DIFFERENCES
    prefers_product = compute_mode == 1 if compute_mode else is_large
    if order != 2 or not prefers_product:
        return xp.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], axis=-1, ord=order)
    squares = xp.vecdot(a, a)[..., :, None] + xp.vecdot(b, b)[..., None, :] - 2 * (a @ b.mT)
    is_zero = squares <= 0  # Rounding can give a negative square, and the root of 0 has no finite gradient.
    return xp.where(is_zero, 0, xp.sqrt(xp.where(is_zero, 1, squares)))


@lowers("_pdist_forward")
def _pairwise_distances(x: Tensor, order: float) -> Tensor:
    first, second = np.triu_indices(x.shape[0], 1)
    return xp.linalg.vector_norm(x[first] - x[second], axis=-1, ord=order)


def _no_errors(x: Tensor) -> Tensor:
    """Return the error code 0 for each matrix of a batch."""
    return xp.zeros(x.shape[:-2], dtype=xp.int32)


@lowers("linalg_inv_ex")
def _inverse(x: Tensor, **_check_errors: bool) -> list[Tensor]:
    return [xp.linalg.inv(x), _no_errors(x)]


@lowers("linalg_cholesky_ex")
def _cholesky(x: Tensor, *, upper: bool, **_check_errors: bool) -> list[Tensor]:
    return [xp.linalg.cholesky(x, upper=upper), _no_errors(x)]


@lowers("_linalg_det")
def _determinant(x: Tensor) -> list[Tensor | None]:
    return [xp.linalg.det(x), None, None]


@lowers("_linalg_slogdet")
def _log_determinant(x: Tensor) -> list[Tensor | None]:
    return [*xp.linalg.slogdet(x), None, None]


def _solve(a: Tensor, b: Tensor, *, left: bool) -> Tensor:
    """Solve `a @ x == b`, or `x @ a == b` if `left` is false."""
    return xp.linalg.solve(a, b) if left else xp.linalg.solve(a.mT, b.mT).mT


@lowers("_linalg_solve_ex")
def _solve_general(a: Tensor, b: Tensor, *, left: bool, **_check_errors: bool) -> list[Tensor | None]:
    are_vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    solution = _solve(a, b[..., None], left=left)[..., 0] if are_vectors else _solve(a, b, left=left)
    return [solution, None, None, _no_errors(a)]


@lowers("linalg_solve_triangular")
def _solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    if unitriangular:  # The diagonal of `a` is ignored, and ones are used in its place.
        off_diagonal = xp.triu(a, k=1) if upper else xp.tril(a, k=-1)
        triangle = off_diagonal + xp.eye(a.shape[-1], dtype=a.dtype)
    else:
        triangle = xp.triu(a) if upper else xp.tril(a)
    return _solve(triangle, b, left=left)


@lowers("linalg_qr")
def _qr(x: Tensor, mode: str) -> list[Tensor]:
    q, r = xp.linalg.qr(x, mode="complete" if mode == "complete" else "reduced")
    return [xp.zeros((0,), dtype=x.dtype) if mode == "r" else q, r]


@lowers("_linalg_eigh")
def _eigh(x: Tensor, triangle: str, has_vectors: bool) -> list[Tensor | None]:
    lower = x if triangle.upper() == "L" else xp.conj(x.mT)  # eagerly's ops read the lower triangle.
    return list(xp.linalg.eigh(lower)) if has_vectors else [xp.linalg.eigvalsh(lower), None]


@lowers("_linalg_svd")
def _svd(x: Tensor, full_matrices: bool, has_vectors: bool, **_driver: str | None) -> list[Tensor | None]:
    return list(xp.linalg.svd(x, full_matrices=full_matrices)) if has_vectors else [None, xp.linalg.svdvals(x), None]
