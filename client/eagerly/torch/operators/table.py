"""The table that maps each ATen operator to a *lowering*: a function that computes the operator with eagerly's ops.

An *operator* is one of torch's primitives, which belong to its ATen library. An *op* is one of eagerly's primitives.

A lowering runs while a converted model is being traced, so the lengths of its tensors are ordinary integers, unless
they depend on data. It needs no gradient of its own, because the ops that it issues have theirs.

- It receives the operator's positional arguments in the order of the ATen schema, and the keyword-only arguments by
  name. Omitted arguments have been given the schema's defaults. Tensors are eagerly's, and dtypes are NumPy's.
- It does not receive the keyword-only arguments in `IGNORED_ARGUMENTS`, which do not affect values.
- If it has a keyword-only parameter called `dtype`, that is the dtype of the operator's first result. torch promotes
  dtypes by other rules than NumPy does, so a lowering converts its operands to this dtype where that matters.
- If it has keyword-only parameters called `dim_order` and `offset`, they say how torch would store its first operand:
  with the axes in this order, outermost first, and beginning at this element of the storage.
- It returns a tensor, or a sequence of them, and each is then converted to the dtype that torch gives. Results that the
  model does not use are pruned from the trace, so they cost nothing.
- It never changes a tensor in place. It raises `UnimplementedError` for arguments that it cannot handle.

An operator that has an entry is kept whole when a model is exported. Any other is decomposed by torch, so the entries
for the core ATen operators cover nearly all of torch.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Lowering = Callable[..., Any]
L = TypeVar("L", bound=Lowering)

OPERATORS: dict[str, Lowering] = {}
"""The lowering of each operator, by its name and overload, such as "add.Tensor". A default overload has no suffix."""

IGNORED_ARGUMENTS = frozenset({"device", "dtype", "generator", "layout", "memory_format", "non_blocking", "pin_memory"})


def lowers(*names: str) -> Callable[[L], L]:
    """Return a decorator that enters a function in the table as the lowering of the named operators."""

    def enter(lowering: L) -> L:
        if duplicates := OPERATORS.keys() & names:
            raise ValueError(f"The operators {sorted(duplicates)} have a lowering already.")
        OPERATORS.update(dict.fromkeys(names, lowering))
        return lowering

    return enter
