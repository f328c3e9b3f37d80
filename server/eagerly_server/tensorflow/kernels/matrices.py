"""Kernels of matrix products and decompositions.

A client with oneDNN renames some ops in the components that it sends, so `MatMul` may arrive as `_MklMatMul`.

`compute` runs an op of eagerly's own op table. `widening` makes a kernel compute half-precision inputs in float32.
"""

from typing import Any

import numpy as np

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import Array, DType
from eagerly_server.tensorflow.kernels.formulas import widening
from eagerly_server.tensorflow.kernels.table import compute, implements
from eagerly_server.tensorflow.memory import reserve


def _adjoint(x: Array, is_wanted: bool) -> Array:
    """Check that `x` is a stack of matrices, and return their conjugate transposes if those are wanted."""
    if x.ndim < 2:
        raise InvalidArgumentError(f"the input must have at least two dimensions, but has the shape {x.shape}")
    if not is_wanted:
        return x
    return x.conj().mT if x.dtype.kind == "c" else x.mT


@implements("MatMul", "_MklMatMul")
def matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    """Return the product of two matrices."""
    if a.ndim != 2 or b.ndim != 2:
        raise InvalidArgumentError(f"the inputs must be matrices, but have the shapes {a.shape} and {b.shape}")
    return compute("matmul", a.T if transpose_a else a, b.T if transpose_b else b)


@implements("BatchMatMul", "BatchMatMulV2", "_MklBatchMatMul", "_MklBatchMatMulV2")
def batch_matmul(x: Array, y: Array, *, adj_x: bool = False, adj_y: bool = False) -> Any:
    """Return the products of two stacks of matrices, which broadcast together."""
    return compute("matmul", _adjoint(x, adj_x), _adjoint(y, adj_y))


@implements("BatchMatMulV3")
def _batch_matmul_as(x: Array, y: Array, *, Tout: DType, adj_x: bool = False, adj_y: bool = False) -> Any:
    return batch_matmul(x.astype(Tout, copy=False), y.astype(Tout, copy=False), adj_x=adj_x, adj_y=adj_y)


@implements("Einsum", "_MklEinsum")
@widening
def _einsum(*operands: Array, equation: str) -> Any:
    """Compute an equation of one or two operands. `tf.einsum` divides a longer one into these."""
    inputs, arrow, output = equation.partition("->")
    if not arrow or len(operands) > 2:
        raise InvalidArgumentError(f"the equation {equation[:100]!r} needs '->', and one or two operands")
    lengths: dict[str, int] = {}
    batch_shapes = []
    for labels, x in zip(inputs.split(","), operands, strict=True):
        before, _, after = labels.partition("...")
        end = x.ndim - len(after)
        batch_shapes.append(x.shape[len(before) : end])
        for label, length in zip(before + after, x.shape[: len(before)] + x.shape[end:], strict=True):
            if lengths.setdefault(label, length) != length:
                raise InvalidArgumentError(f"the label {label} has the lengths {lengths[label]} and {length}")
    before, _, after = output.partition("...")
    if not set(before + after) <= lengths.keys():
        raise InvalidArgumentError(f"the output of {equation[:100]!r} has a label that no operand has")
    shape = (
        *(lengths[label] for label in before),
        *np.broadcast_shapes(*batch_shapes),
        *(lengths[label] for label in after),
    )
    reserve(shape, operands[0].dtype)
    distinct_output = "".join(dict.fromkeys(output)).replace(".", "...")
    product = np.einsum(f"{inputs}->{distinct_output}", *operands, optimize=len(operands) == 2)
    if distinct_output == output:
        return product.astype(operands[0].dtype, copy=False)
    # A repeated output label, as in the gradient of a trace, puts the product on a diagonal. NumPy lacks this form.
    result = np.zeros(shape, operands[0].dtype)
    diagonal = np.einsum(f"{output}->{distinct_output}", result)  # This is a view, so writing to it changes `result`.
    diagonal[...] = product
    return result


@implements("Qr", outputs="q r")
@widening
def _qr(x: Array, *, full_matrices: bool = False) -> Any:
    """Decompose by Householder reflections. LAPACK chooses their signs as Eigen does, so the factors are the same."""
    return tuple(compute("qr", x, mode="complete" if full_matrices else "reduced"))


@implements("MatrixInverse")
@widening
def _inverse(x: Array, *, adjoint: bool = False) -> Any:
    return compute("inv", _adjoint(x, adjoint))


@implements("MatrixSolve")
@widening
def _solve(matrix: Array, right: Array, *, adjoint: bool = False) -> Any:
    # For `right`, `_adjoint` only checks that it is a stack of matrices.
    return compute("solve", _adjoint(matrix, adjoint), _adjoint(right, is_wanted=False))


@implements("MatrixTriangularSolve")
@widening
def _solve_triangular(matrix: Array, right: Array, *, lower: bool = True, adjoint: bool = False) -> Any:
    return _solve(compute("tril" if lower else "triu", matrix, k=0), right, adjoint=adjoint)


@implements("MatrixDeterminant")
@widening
def _determinant(x: Array) -> Any:
    return compute("det", x)


@implements("Cholesky")
def _cholesky(x: Array) -> Any:
    """Return the lower factors. As in TensorFlow, a matrix that is not positive definite gets a factor of NaNs."""
    try:
        return compute("cholesky", x, upper=False)
    except np.linalg.LinAlgError:
        return np.tril(np.full_like(x, np.nan)) if x.ndim == 2 else np.stack([_cholesky(matrix) for matrix in x])
