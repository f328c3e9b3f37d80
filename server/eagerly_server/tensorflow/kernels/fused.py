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
from eagerly_server.tensorflow.kernels import basics, elementwise, matrices, neural, windowed  # noqa: F401 (They fill the table.)
from eagerly_server.tensorflow.kernels.formulas import widening
from eagerly_server.tensorflow.kernels.table import TENSORFLOW_OPS, compute, implements


def _kernel(name: str) -> Kernel:
    return TENSORFLOW_OPS[name].kernel


@implements("_MklFusedMish")
def _mish(x: Array) -> Any:
    return compute("multiply", x, compute("tanh", _kernel("Softplus")(x)))


implements("_MklSwish")(functools.partial(compute, "silu"))

_UNARY_NAMES = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Exp Expm1 Floor Identity Inv Log Log1p Neg Reciprocal Relu
    Relu6 Rint Round Rsqrt Selu Sigmoid Sin Sinh Sqrt Square Tan Tanh _MklFusedMish _MklSwish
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
    """Apply the fused steps in order to `x`, which is the result of the main op."""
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


def _fused_convolution(name: str, *, has_pad: bool = False, fixed_steps: Sequence[str] = ()) -> Kernel:
    """Return the kernel of a fused convolution.

    Args:
        name: The op that computes the convolution itself.
        has_pad: Whether a `Pad` op came before the convolution. Its widths are then the last input.
        fixed_steps: The steps that the op's name implies.
    """

    def kernel(
        x: Array,
        filters: Array,
        *arguments: Array,
        strides: Sequence[int],
        padding: str,
        explicit_paddings: Sequence[int] = (),
        data_format: str = "NHWC",
        dilations: Sequence[int] = (1, 1, 1, 1),
        fused_ops: Sequence[str] = (),
        epsilon: float = 1e-4,
        leakyrelu_alpha: float = 0.2,
    ) -> Array:
        if has_pad:  # The op is only fused if the convolution has no padding of its own.
            padding = "EXPLICIT"
            explicit_paddings = arguments[-1].ravel().tolist()
            arguments = arguments[:-1]
        window = {
            "strides": strides,
            "padding": padding,
            "explicit_paddings": explicit_paddings,
            "dilations": dilations,
        }
        result = _kernel(name)(x, filters, data_format=data_format, **window)
        return _apply_steps(result, [*fixed_steps, *fused_ops], arguments, leakyrelu_alpha, epsilon, data_format)

    return kernel


implements("_FusedConv2D", "_MklNativeFusedConv2D")(_fused_convolution("Conv2D"))
implements("_MklNativeConv2DWithBias")(_fused_convolution("Conv2D", fixed_steps=["BiasAdd"]))
implements("_MklNativePadWithConv2D", "_MklNativePadWithFusedConv2D")(_fused_convolution("Conv2D", has_pad=True))
implements("_FusedDepthwiseConv2dNative", "_MklNativeFusedDepthwiseConv2dNative")(
    _fused_convolution("DepthwiseConv2dNative")
)


@implements("_MklNativeConv2DBackpropFilterWithBias", outputs="output bias_grad")
@functools.wraps(_kernel("Conv2DBackpropFilter"))
def _filter_and_bias_gradients(x: Array, shape: Array, gradient: Array, **attributes: Any) -> tuple[Array, Array]:
    bias_gradient = neural.bias_gradient(gradient, data_format=attributes.get("data_format", "NHWC"))
    return _kernel("Conv2DBackpropFilter")(x, shape, gradient, **attributes), bias_gradient


@implements("_FusedBatchNormEx", "_MklNativeFusedBatchNormEx", outputs=neural.BATCH_NORM_OUTPUTS)
def _fused_batch_norm(
    *inputs: Array,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    activation_mode: str = "Identity",
    data_format: str = "NHWC",
    is_training: bool = True,
) -> tuple[Array, ...]:
    """Normalise as `FusedBatchNormV3` does with the first five inputs, add any others, and apply an activation."""
    y, *statistics = neural.batch_norm(
        *inputs[:5],
        epsilon=epsilon,
        exponential_avg_factor=exponential_avg_factor,
        data_format=data_format,
        is_training=is_training,
    )
    return _apply_steps(y, [*["Add"] * len(inputs[5:]), activation_mode], inputs[5:]), *statistics


@implements("_MklLayerNorm")
@widening
def _layer_norm(x: Array, scale: Array, offset: Array, *, epsilon: float = 1e-3) -> Any:
    return compute("layer_norm", x, scale, offset, eps=epsilon)


@implements("_MklFusedInstanceNorm")
@widening
def _instance_norm(
    x: Array,
    scale: Array,
    offset: Array,
    *,
    reduction_axes: Sequence[int],
    fused_ops: Sequence[str] = (),
    epsilon: float = 1e-4,
    leakyrelu_alpha: float = 0.2,
) -> Array:
    shape = [1 if axis == 0 or axis in reduction_axes else length for axis, length in enumerate(x.shape)]
    normalised = compute("standardise", x, axis=tuple(reduction_axes), eps=epsilon)
    return _apply_steps(normalised * scale.reshape(shape) + offset.reshape(shape), fused_ops, alpha=leakyrelu_alpha)
