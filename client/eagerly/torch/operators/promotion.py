"""torch's rules for dtypes, which lowerings apply before they issue an op.

eagerly promotes as NumPy does: int64 with float32 gives float64, and a tensor with no axes counts as much as any other.
torch gives float32 in the first case, and lets such a tensor decide only the category (boolean, integer, floating-point
or complex). So a lowering converts its operands to torch's dtype first, which issues no op if they have it already.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

from typing import Any

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly_core.ops.specs import DType, category, is_half

Operand = Any
"""A tensor or a Python number. An exported graph may have either where the operator's schema names the other."""

_CATEGORY_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
_NUMBER_DTYPES: dict[type, DType] = {bool: xp.bool, int: xp.int64, float: xp.float32, complex: xp.complex64}


def cast(value: Operand, dtype: DType) -> Operand:
    """Convert a tensor to a dtype, or a Python number to the Python type and range of that dtype.

    As in torch, an integer that is out of range wraps around, and a complex tensor loses its imaginary part.
    """
    kind = category(dtype)
    if isinstance(value, Tensor):
        if value.dtype == dtype:
            return value
        if value.dtype.kind == "c" and kind not in "cb":
            value = xp.real(value)
        return xp.astype(value, dtype)
    if kind in "iu":
        lowest = xp.iinfo(dtype).min
        return (int(value) - lowest) % 256**dtype.itemsize + lowest
    return {"b": bool, "f": float, "c": complex}[kind](value)


def cast_all(dtype: DType, *operands: Operand) -> list[Operand]:
    """Convert the operands of one op to a dtype. If all are Python numbers, the first becomes a tensor."""
    first, *others = [cast(operand, dtype) for operand in operands]
    has_tensor = any(isinstance(operand, Tensor) for operand in operands)
    return [first if has_tensor else xp.full((), first, dtype=dtype), *others]


def accumulation_dtype(dtype: DType) -> DType:
    """Return the dtype for a formula of several ops. It is float32 for half precision, to round only once."""
    return xp.float32 if is_half(dtype) else dtype


def widen(x: Tensor) -> Tensor:
    """Convert a half-precision tensor to float32, and return any other tensor unchanged."""
    return xp.astype(x, xp.float32) if is_half(x.dtype) else x


def common_dtype(*operands: Operand) -> DType:
    """Return the dtype that `torch.result_type` gives for the operands.

    Tensors with axes have the highest priority, then tensors without axes, and then Python numbers. An operand of lower
    priority matters only if it is of a higher category.
    """
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    groups = [
        [tensor.dtype for tensor in tensors if tensor.ndim],
        [tensor.dtype for tensor in tensors if not tensor.ndim],
        [_NUMBER_DTYPES[type(operand)] for operand in operands if not isinstance(operand, Tensor)],
    ]
    result, *candidates = [_promote(group) for group in groups if group]
    for candidate in candidates:
        if _rank(candidate) > _rank(result):
            # A floating-point dtype keeps its precision when it becomes complex.
            result = xp.result_type(result, xp.complex64) if category(result) == "f" else candidate
    return result


def _promote(dtypes: list[DType]) -> DType:
    """Return the common dtype of operands of equal priority. An integer never widens a floating-point dtype."""
    return xp.result_type(*([dtype for dtype in dtypes if category(dtype) in "fc"] or dtypes))


def _rank(dtype: DType) -> int:
    return _CATEGORY_RANKS[category(dtype)]
