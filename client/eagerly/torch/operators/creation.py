"""Lowerings of the operators that create tensors of constants and ranges."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.table import lowers
from eagerly.torch.operators.views import static_shape
from eagerly_core.ops.specs import DType


def scalar_of(value: Any, dtype: DType) -> Any:
    """Convert a Python number as torch does when it stores one in this dtype. A tensor is cast to the dtype."""
    if isinstance(value, Tensor):
        return xp.astype(value, dtype, copy=False)
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(dtype).item()


@lowers("full")
def _full(size: Sequence[int], value: Any, *, dtype: DType) -> Tensor:
    return xp.full(static_shape(size), scalar_of(value, dtype), dtype=dtype)


@lowers("full_like", "fill.Scalar", "fill.Tensor")
def _full_like(x: Tensor, value: Any, *, dtype: DType) -> Tensor:
    # With a known shape, `x` is not an operand, so it need not be computed or sent to this device.
    return (
        xp.full_like(x, scalar_of(value, dtype), dtype=dtype) if x.size is None else _full(x.shape, value, dtype=dtype)
    )


@lowers("scalar_tensor")
def _scalar_tensor(value: Any, *, dtype: DType) -> Tensor:
    return _full((), value, dtype=dtype)


@lowers("empty.memory_format", "empty_strided", "empty_permuted")
def _empty(size: Sequence[int], *_layout: Any, dtype: DType) -> Tensor:
    return _full(size, 0, dtype=dtype)


@lowers("arange.start_step")
def _arange(start: Any, end: Any, step: Any, *, dtype: DType) -> Tensor:
    static_shape([start, end, step])
    if dtype == xp.int64:  # torch truncates the bounds and the step for this dtype alone.
        start, end, step = int(start), int(end), int(step)
    return xp.arange(
        start,
        end,
        step,
        dtype=dtype if all(type(n) is int for n in (start, end, step)) and np.dtype(dtype).kind in "iu" else xp.float64,
    )
