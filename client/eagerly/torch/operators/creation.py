"""Lowerings of the operators that create tensors of constants and ranges.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.indices import scalar_of, static_shape
from eagerly.torch.operators.table import lowers
from eagerly_core.ops.kernels import range_length
from eagerly_core.ops.specs import DType


@lowers("full")
def _full(size: Sequence[int], value: Any, *, dtype: DType) -> Tensor:
    return xp.full(static_shape(size), scalar_of(value, dtype), dtype=dtype)


@lowers("full_like", "fill.Scalar", "fill.Tensor")
def _full_like(x: Tensor, value: Any, *, dtype: DType) -> Tensor:
    # With a known shape, `x` is not an operand, so it need not be computed or sent to this device.
    if x.size is not None:
        return _full(x.shape, value, dtype=dtype)
    return xp.full_like(x, scalar_of(value, dtype), dtype=dtype)


@lowers("scalar_tensor")
def _scalar_tensor(value: Any, *, dtype: DType) -> Tensor:
    return _full((), value, dtype=dtype)


@lowers("empty.memory_format", "empty_strided", "empty_permuted")
def _empty(size: Sequence[int], *_layout: Any, dtype: DType) -> Tensor:
    return _full(size, 0, dtype=dtype)


@lowers("arange.start_step")
def _arange(start: Any, end: Any, step: Any, *, dtype: DType) -> Tensor:
    length = range_length(*static_shape([start, end, step]))
    if not xp.isdtype(dtype, "integral"):  # Double precision keeps rounding errors from adding up, as in torch.
        return xp.arange(start, end, step, dtype=xp.float64)
    start, step = int(start), int(step)  # torch truncates these two after it has computed the length.
    if step == 0:  # A fractional step was truncated to zero.
        return _full([length], start, dtype=dtype)
    return xp.arange(start, start + length * step, step, dtype=dtype)


@lowers("tril_indices")
def _lower_triangle_indices(rows: int, columns: int, offset: int) -> Tensor:
    return xp.asarray(np.stack(np.tril_indices(rows, offset, columns)))


@lowers("triu_indices")
def _upper_triangle_indices(rows: int, columns: int, offset: int) -> Tensor:
    return xp.asarray(np.stack(np.triu_indices(rows, offset, columns)))
