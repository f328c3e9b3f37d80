"""Kernels of the ops into which a client's graph optimiser, Grappler, fuses several ops of a function.

The attribute `fused_ops` names the steps that follow the main op, in order. Each step takes its further inputs from the
front of the op's list `args`. Which forms arrive depends on how the client was built: those whose names begin with
`_Mkl` come from a client that uses oneDNN.
"""

import functools
from collections.abc import Sequence
from typing import Any

from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.ops.op import Kernel
from eagerly_core.ops.specs import Array
from eagerly_server.tensorflow.kernels import elementwise, matrices, neural  # noqa: F401
from eagerly_server.tensorflow.kernels.table import TENSORFLOW_OPS, compute, implements


def _kernel(name: str) -> Kernel:
    return TENSORFLOW_OPS[name].kernel


@implements("_MklFusedMish")
def _mish(x: Array) -> Any:
    return compute("multiply", x, compute("tanh", _kernel("Softplus")(x)))


implements("_MklSwish")(functools.partial(compute, "silu"))

_UNARY_NAMES = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Exp Expm1 Floor Inv Log Log1p Neg Reciprocal Relu Relu6 Rint
    Round Rsqrt Selu Sigmoid Sin Sinh Sqrt Square Tan Tanh _MklFusedMish _MklSwish
"""
_UNARY_STEPS: dict[str, Kernel] = {name: _kernel(name) for name in _UNARY_NAMES.split()} | {
    "GeluApproximate": functools.partial(compute, "gelu", approximate=True),
    "GeluExact": functools.partial(compute, "gelu", approximate=False),
}


def _apply_steps(
    x: Array,
    steps: Sequence[str],
    arguments: Sequence[Array] = (),
    alpha: float = 0.2,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
) -> Array:
    """Apply the steps that were fused to an op to its result `x`."""
    remaining = list(arguments)
    for step in steps:
        if step == "BiasAdd":
            x = neural.add_bias(x, remaining.pop(0).reshape(-1), data_format=data_format)
        elif step in ("Add", "Mul"):
            x = _kernel(step)(x, remaining.pop(0))
        elif step == "FusedBatchNorm":
            statistics = [remaining.pop(0) for _ in ("scale", "offset", "mean", "variance")]
            x = neural.batch_norm(x, *statistics, epsilon=epsilon, data_format=data_format, is_training=False)[0]
        elif step == "LeakyRelu":
            x = neural.leaky_relu(x, alpha=alpha)
        elif step in _UNARY_STEPS:
            x = _UNARY_STEPS[step](x)
        else:
            raise UnimplementedError(f"eagerly has no fused step {step[:100]!r}")
    if remaining:
        raise InvalidArgumentError(f"the fused steps leave {len(remaining)} of the inputs unused")
    return x


@implements("_UnaryOpsComposition")
def _composition(x: Array, *, op_names: Sequence[str]) -> Array:
    return _apply_steps(x, op_names)


@implements("_FusedMatMul", "_MklNativeFusedMatMul")
def _fused_matmul(
    a: Array,
    b: Array,
    *arguments: Array,
    transpose_a: bool = False,
    transpose_b: bool = False,
    fused_ops: Sequence[str] = (),
    leakyrelu_alpha: float = 0.2,
) -> Array:
    product = matrices.matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    return _apply_steps(product, fused_ops, arguments, leakyrelu_alpha)


@implements("_MklFusedBatchMatMulV2")
def _fused_batch_matmul(
    x: Array, y: Array, *arguments: Array, adj_x: bool = False, adj_y: bool = False, fused_ops: Sequence[str] = ()
) -> Array:
    return _apply_steps(matrices.batch_matmul(x, y, adj_x=adj_x, adj_y=adj_y), fused_ops, arguments)
