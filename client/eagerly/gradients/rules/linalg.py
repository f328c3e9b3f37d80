"""Gradient rules for matrix products and linear algebra.

In each rule, `y` is the op's result and `g` is the gradient of `y`. Both are tuples for an op with several results. For
an op that takes a symmetric matrix, the gradient is symmetric too.
"""

from typing import Any

from eagerly import xp
from eagerly.gradients.registry import GradientRule, per_input
from eagerly.gradients.rules.elementwise import divide_or_zero
from eagerly.gradients.rules.reductions import products_of_others
from eagerly.xp import linalg
from eagerly.xp.arguments import run_op
from eagerly_core.errors import InvalidArgumentError


def _matmul_wrt_left(g: Any, _: Any, a: Any, b: Any) -> Any:
    if b.ndim == 1:
        return xp.expand_dims(g, -1) * b
    return xp.squeeze(b @ xp.expand_dims(g, -1), -1) if a.ndim == 1 else g @ b.mT


def _matmul_wrt_right(g: Any, _: Any, a: Any, b: Any) -> Any:
    if b.ndim == 1:
        return xp.expand_dims(g, -1) * a
    return xp.expand_dims(a, -1) * xp.expand_dims(g, -2) if a.ndim == 1 else a.mT @ g


def _solve(g: Any, y: Any, a: Any, b: Any) -> Any:
    """Return the gradients of `y = solve(a, b)`. The gradient for `a` is computed only if it is needed."""
    columns, solution = (xp.expand_dims(value, -1) if b.ndim == 1 else value for value in (g, y))
    grad_b = linalg.solve(a.mT, columns)
    return lambda: -grad_b @ solution.mT, xp.squeeze(grad_b, -1) if b.ndim == 1 else grad_b


def _matrix_power(g: Any, _: Any, x: Any, *, n: int) -> Any:
    """Return the gradient of a matrix power, the top right block of `[[x.mT, g], [0, x.mT]]` to the power n."""
    side, transposed = x.shape[-1], x.mT
    rows = [xp.concat([transposed, g], axis=-1), xp.concat([xp.zeros_like(x), transposed], axis=-1)]
    return linalg.matrix_power(xp.concat(rows, axis=-2), n)[..., :side, side:]


def _real_only(name: str, rule: GradientRule) -> GradientRule:
    """Wrap a rule whose formula holds only for real matrices, so that it refuses complex ones."""

    def checked(g: Any, y: Any, x: Any, *more: Any, **attributes: Any) -> Any:
        if x.dtype.kind == "c":
            raise InvalidArgumentError(f"The op {name} has a gradient only for real matrices.")
        return rule(g, y, x, *more, **attributes)

    return checked


def _symmetric(x: Any) -> Any:
    return (x + x.mT) / 2


def _column_scales(scales: Any) -> Any:
    """Reshape vectors so that multiplying a matrix by one scales column j by element j."""
    return xp.expand_dims(scales, -2)


def _diagonal_matrix(values: Any) -> Any:
    return _column_scales(values) * xp.eye(values.shape[-1], dtype=values.dtype)


def _inverse_gaps(values: Any) -> Any:
    """Return the matrix whose element (i, j) is `1 / (values[j] - values[i])`, or 0 where the two are equal."""
    return divide_or_zero(1, _column_scales(values) - xp.expand_dims(values, -1))


def _cholesky(g: Any, y: Any, _: Any, *, upper: bool) -> Any:
    g, lower = (g.mT, y.mT) if upper else (g, y)
    inner, inverse = xp.tril(lower.mT @ g), linalg.inv(lower)
    return _symmetric(inverse.mT @ (inner - _diagonal_matrix(linalg.diagonal(inner)) / 2) @ inverse)


def _eigh(g: Any, y: Any, _: Any) -> Any:
    (values, vectors), (grad_values, grad_vectors) = y, g
    return _symmetric(
        vectors @ (_diagonal_matrix(grad_values) + _inverse_gaps(values) * (vectors.mT @ grad_vectors)) @ vectors.mT
    )


def _eigenvalues(g: Any, _: Any, x: Any) -> Any:
    vectors = linalg.eigh(x).eigenvectors
    return (vectors * _column_scales(g)) @ vectors.mT


def _singular_values(g: Any, _: Any, x: Any) -> Any:
    u, _, vh = linalg.svd(x, full_matrices=False)
    return (u * _column_scales(g)) @ vh


def _svd(g: Any, y: Any, x: Any, *, full_matrices: bool) -> Any:
    """Return the gradient of an SVD. The extra vectors of `full_matrices` are arbitrary, so they pass no gradient."""
    # `y` is (u, s, vh), and `g` holds their gradients in the same order.
    s, rank = y[1], y[1].shape[-1]
    (u, grad_u), (v, grad_v) = ([matrix[..., :rank] for matrix in pair] for pair in [(y[0], g[0]), (y[2].mT, g[2].mT)])
    gaps, left, right = _inverse_gaps(s * s), u.mT @ grad_u, v.mT @ grad_v
    inner = gaps * ((left - left.mT) * _column_scales(s) + xp.expand_dims(s, -1) * (right - right.mT))
    inverse = _column_scales(divide_or_zero(1, s))
    outer = ((grad_u - u @ left) * inverse) @ v.mT + (u * inverse) @ (grad_v - v @ right).mT
    return u @ (inner + _diagonal_matrix(g[1])) @ v.mT + outer


def _qr(g: Any, y: Any, x: Any, *, mode: str) -> Any:
    (q, r), (grad_q, grad_r) = y, g
    if r.shape[-2] != r.shape[-1]:
        raise InvalidArgumentError(
            "The op qr has a gradient only where R is square: for a tall matrix, in reduced mode."
        )
    inner = r @ grad_r.mT - grad_q.mT @ q
    return linalg.solve(r, (grad_q + q @ (xp.tril(inner) + xp.tril(inner, k=-1).mT)).mT).mT


def _pseudo_inverse(g: Any, y: Any, x: Any, _: Any) -> Any:
    left, right = g.mT @ y @ y.mT, y.mT @ y @ g.mT
    return [left - x @ y @ left + right - right @ y @ x - y.mT @ g @ y.mT, None]


def _per_matrix(values: Any) -> Any:
    """Add two axes to one scalar for each matrix, so that the scalars broadcast against the matrices."""
    return xp.expand_dims(values, (-2, -1))


def _determinant(g: Any, y: Any, x: Any) -> Any:
    """Return the gradient times the matrix of cofactors, which is `det(x) * inv(x).mT` for an invertible matrix."""
    is_singular, identity = _per_matrix(y == 0), xp.eye(x.shape[-1], dtype=x.dtype)
    from_inverse = _per_matrix(y) * linalg.inv(xp.where(is_singular, identity, x)).mT
    return _per_matrix(g) * xp.where(is_singular, _cofactors(xp.where(is_singular, x, identity)), from_inverse)


def _cofactors(x: Any) -> Any:
    """Return the cofactors of matrices that may be singular. The result and its first derivative are exact.

    The singular vectors serve as a constant basis in which x is diagonal, so repeated singular values do no harm. In
    that basis, each cofactor is a single product, apart from terms of second order in the off-diagonal elements.
    """
    u, _, vh = linalg.svd(run_op("stop_gradient", x))
    left, right, is_diagonal = xp.conj(u), xp.conj(vh), xp.eye(x.shape[-1], dtype=xp.bool)
    rotated = left.mT @ x @ right.mT
    products = products_of_others(xp.where(is_diagonal, 1, _column_scales(linalg.diagonal(rotated))), x.ndim - 1)
    cofactors = products * xp.where(is_diagonal, 1, -rotated.mT)
    return _per_matrix(linalg.det(u @ vh)) * (left @ cofactors @ right)


_FOR_REAL_MATRICES: dict[str, GradientRule] = {
    "cholesky": _cholesky,
    "eigh": _eigh,
    "eigvalsh": _eigenvalues,
    "pinv": _pseudo_inverse,
    "qr": _qr,
    "slogdet": lambda g, y, x: _per_matrix(g[1]) * linalg.inv(x).mT,  # `y` is (sign, logabsdet).
    "svd": _svd,
    "svdvals": _singular_values,
}

RULES: dict[str, GradientRule | None] = {
    **{name: _real_only(name, rule) for name, rule in _FOR_REAL_MATRICES.items()},
    "contract": per_input(
        lambda g, y, a, b, left, right, output: run_op("contract", g, b, left=output, right=right, output=left),
        lambda g, y, a, b, left, right, output: run_op("contract", a, g, left=left, right=output, output=right),
    ),
    "det": _determinant,
    "inv": lambda g, y, x: -y.mT @ g @ y.mT,
    "matmul": per_input(_matmul_wrt_left, _matmul_wrt_right),
    "matrix_power": _matrix_power,
    "solve": _solve,
    "vecdot": per_input(
        lambda g, y, a, b: xp.conj(xp.expand_dims(g, -1) * b), lambda g, y, a, b: xp.expand_dims(g, -1) * xp.conj(a)
    ),
}
