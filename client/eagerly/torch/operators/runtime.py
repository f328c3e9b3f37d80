"""Lowerings of control flow, and of the operators that give a tensor's lengths and values to Python.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

import math
from typing import Any

from eagerly import xp
from eagerly.functions.control import cond, while_loop
from eagerly.gradients.tape import stop_gradient
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.table import lowers
from eagerly.torch.program import AtenProgram
from eagerly_core.errors import UnimplementedError
from eagerly_core.ops.specs import UNKNOWN

lowers("detach")(stop_gradient)


@lowers("cond")
def _cond(condition: Tensor | bool, if_true: AtenProgram, if_false: AtenProgram, operands: list[Any]) -> list[Any]:
    return cond(condition, lambda: if_true.run(operands), lambda: if_false.run(operands))


@lowers("while_loop")
def _while_loop(condition: AtenProgram, body: AtenProgram, state: list[Any], constants: list[Any]) -> list[Any]:
    return while_loop(
        lambda *values: condition.run([*values, *constants])[0], lambda *values: body.run([*values, *constants]), state
    )


@lowers("_local_scalar_dense", "item")
def _item(x: Tensor) -> Tensor:
    """Return the value as a tensor with no axes, since a trace cannot read it. Later operators use it as a number."""
    return xp.reshape(x, ())


@lowers("sym_size.int")
def _length(x: Tensor, dim: int) -> int:
    return _static_lengths([x.shape[dim]])[0]


@lowers("sym_numel")
def _element_count(x: Tensor) -> int:
    return math.prod(_static_lengths(x.shape))


@lowers("sym_stride.int")
def _stride(x: Tensor, dim: int) -> int:
    """Return a stride of the tensor in row-major order, which is the layout that the lowerings assume."""
    return math.prod(_static_lengths(x.shape[dim % x.ndim + 1 :]))


@lowers("sym_storage_offset")
def _storage_offset(_x: Tensor) -> int:
    return 0


@lowers("sym_is_contiguous")
def _is_contiguous(_x: Tensor, *_memory_format: Any) -> bool:
    return True


def _static_lengths(lengths: Any) -> list[int]:
    """Return the lengths, or raise `UnimplementedError` if one of them depends on data."""
    if UNKNOWN in lengths:
        raise UnimplementedError("the module computes with a length that depends on data.")
    return list(lengths)
