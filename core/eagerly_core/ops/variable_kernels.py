"""The kernels that create and open variables. The other kernels of variables are methods of `VariableCell`.

A kernel is the function that computes an op. A named variable belongs to a run, which is the namespace that the clients
of one program share.
"""

from typing import Any

from eagerly_core.ops.kernel_context import KernelContext
from eagerly_core.ops.specs import DTYPES, Shape, Spec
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
