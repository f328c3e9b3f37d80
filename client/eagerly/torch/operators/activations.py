"""Lowerings of the elementwise activation functions, apart from `gelu`, which is in `fused.py`.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

from eagerly import nn, xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.elementwise import scaled
from eagerly.torch.operators.promotion import Operand, cast, cast_all, widen
from eagerly.torch.operators.table import lowers
from eagerly.xp.arguments import run_op
from eagerly_core.ops.specs import DType

lowers("relu")(nn.relu)


@lowers("sigmoid")
def _sigmoid(x: Tensor, *, dtype: DType) -> Tensor:
    if dtype.kind == "c":
        return xp.reciprocal(1 + xp.exp(-x))
    return nn.sigmoid(cast(x, dtype))


@lowers("silu")
def _silu(x: Tensor) -> Tensor:
    return run_op("silu", x)


@lowers("hardtanh")
def _hardtanh(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return run_op("hardtanh", *cast_all(x.dtype, x, low, high))


@lowers("hardsigmoid")
def _hardsigmoid(x: Tensor) -> Tensor:
    return (_hardtanh(widen(x), -3, 3) + 3) / 6


@lowers("hardswish")
def _hardswish(x: Tensor) -> Tensor:
    return x * _hardsigmoid(x)


@lowers("leaky_relu")
def _leaky_relu(x: Tensor, slope: Operand) -> Tensor:
    return xp.where(x > 0, x, x * cast(slope, x.dtype))


@lowers("elu")
def _elu(x: Tensor, alpha: Operand, scale: Operand, input_scale: Operand) -> Tensor:
    x = widen(x)
    is_positive = x > 0
    # The exponential of a large positive element would overflow, and make its gradient NaN.
    negative_part = xp.expm1(scaled(xp.where(is_positive, 0, x), cast(input_scale, x.dtype)))
    return scaled(xp.where(is_positive, x, scaled(negative_part, cast(alpha, x.dtype))), cast(scale, x.dtype))
