"""Products of matrices and vectors."""

from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.operations import operation
from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import Operand, tensor


def matmul(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 @ x2`."""
    return Tensor(dispatch(operation("matmul"), x1, x2))


def matrix_transpose(x: Tensor, /) -> Tensor:
    """The tensor with its last two axes swapped."""
    return tensor(x).mT
