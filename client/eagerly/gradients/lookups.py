"""The gradient of `variable[index]`, which is sparse if the index is one array of row numbers."""

from typing import Any

from eagerly import xp
from eagerly.gradients.registry import RULES
from eagerly.tensors.sparse import SparseRows
from eagerly.tensors.tensor import Tensor
from eagerly_core.ops.indexing import ARRAY, Pattern


def lookup_gradient(gradient: Tensor, result: Tensor, variable: Tensor, *index: Any, pattern: Pattern) -> Any:
    """Apply the gradient rule of a lookup. Only the dtype and shape of `variable` are used, as it may be a cell.

    `pattern` gives the type of each item of the index, such as a slice or an array, and `index` gives their values.
    """
    length, *row_shape = variable.shape
    if pattern != (ARRAY, *[(row_length, 1) for row_length in row_shape]) or not variable.size:
        gather_rule: Any = RULES["gather"]
        return gather_rule(gradient, result, xp.zeros(variable.shape, dtype=variable.dtype), *index, pattern=pattern)
    rows = index[0]
    if rows.ndim != 1:
        rows, gradient = xp.reshape(rows, (-1,)), xp.reshape(gradient, (-1, *row_shape))
    if rows.dtype != xp.int64:
        rows = xp.astype(rows, xp.int64)
    # An optimiser combines the gradients of equal row numbers, so each row must have only one number.
    rows = xp.where(rows < 0, rows + length, rows)
    return [SparseRows(rows, gradient, variable.shape), *[None] * len(index)]
