"""The kernels that create and open variables and add to their rows, and the shape rules of variables' own ops.

A kernel is the function that computes an op. `VariableCell` has the kernels that read and destroy a variable. A named
variable belongs to a run, which is the namespace that the clients of one program share.
"""

from typing import Any

import numpy as np

from eagerly_core.ops import shapes
from eagerly_core.ops.indexing import Pattern
from eagerly_core.ops.kernel_context import KernelContext
from eagerly_core.ops.specs import DTYPES, Array, Scalar, Shape, Spec
from eagerly_core.ops.variables import VariableCell


def create(context: KernelContext, value: Any, *, name: str | None, exist_ok: bool) -> VariableCell:
    """Return a new variable with this value. With `exist_ok`, return the run's variable of this name if it exists."""
    spec = context.backend.describe(value)
    if not isinstance(spec, Spec):
        raise TypeError("a variable holds a tensor")
    return (
        VariableCell(value, spec)
        if name is None
        else context.variables.create(context.run, name, value, spec, exist_ok)
    )


def find(context: KernelContext, *, name: str, shape: Shape, dtype: str) -> VariableCell:
    """Return the run's variable of this name, which must have this shape and dtype."""
    return context.variables.find(context.run, name, Spec(DTYPES[dtype], shape))


def add_to_rows(x: Array, values: Array | Scalar, rows: Array | int) -> Array:
    """Add `values` to `x[rows]` in place, and return `x`. A row that is named twice is added to twice."""
    rows = np.asarray(rows)
    for row in (int(rows.min()), int(rows.max())) if rows.size else ():
        if not -len(x) <= row < len(x):
            raise IndexError(f"index {row} is out of bounds for axis 0 with size {len(x)}")
    rows = rows.astype(np.intp, casting="same_kind", copy=False)
    addends = np.broadcast_to(np.asarray(values, x.dtype), rows.shape + x.shape[1:])
    if x.flags.c_contiguous and x.size:  # `np.add.at` is many times faster when all of its arguments have one axis.
        width = x.size // len(x)
        np.add.at(x.reshape(-1), (rows.reshape(-1, 1) * width + np.arange(width)).reshape(-1), addends.reshape(-1))
    else:
        np.add.at(x, rows, addends)
    return x


def read_shape(x: Shape, *index: Shape, pattern: Pattern | None = None) -> Shape:
    """Return the shape of a variable's value, or of the part of it that an index selects."""
    return x if pattern is None else shapes.selection(x, *index, pattern=pattern)


def scatter_shape(x: Shape, values: Shape, rows: Shape) -> Shape:
    """Return the variable's shape, after checking that `values` broadcasts to `x[rows]`."""
    if not x:
        raise ValueError("a variable with no axes has no rows")
    shapes.broadcast_to(values, shape=rows + x[1:])
    return x
