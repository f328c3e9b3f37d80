"""The elementwise, reduction, matrix and neural network ops, and their fused forms, behave as TensorFlow's do."""

import inspect
import itertools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry

from eagerly_server.tensorflow.kernels.table import TENSORFLOW_OPS
from tests.slow.tensorflow_ops.comparing import OURS, THEIRS, as_array, assert_same, compare

FLOATS = "float32 float64 float16 bfloat16"
INEXACT = f"{FLOATS} complex64"
UNARY = {
    "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Rint Lgamma": "float32 float64",
    "Exp Expm1 Log Log1p Sqrt Rsqrt Tanh Reciprocal Inv": INEXACT,
    "Ceil Floor Sigmoid Erf Erfc IsFinite IsInf IsNan Elu Selu Softplus Softsign LeakyRelu L2Loss": FLOATS,
    "Abs Relu Relu6 Round": f"{FLOATS} int32",
    "Neg Sign Square": f"{INEXACT} int32 int64",
    "Conj": "complex64 complex128",
    "Angle ComplexAbs Imag Real": "complex64",
    "Invert": "int32 uint8",
    "LogicalNot": "bool",
}
BINARY = {
    "Add": "float32 object",
    "AddV2": f"{INEXACT} int8 int32",
    "Sub Mul SquaredDifference": INEXACT,
    "Div Pow": "float32 int32",
    "RealDiv DivNoNan MulNoNan Xdivy Xlogy Xlog1py": "float32 float16 complex64",
    "FloorDiv FloorMod Maximum Minimum": "float32 bfloat16 uint8 int64 int32",
    "Mod TruncateMod TruncateDiv": "float32 int32",
    "Greater GreaterEqual Less LessEqual": "float32 bfloat16 int64",
    "Equal NotEqual": "float32 int32 bool object",
    "Atan2 Complex NextAfter": "float32",
    "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift": "int32 uint8",
    "LogicalAnd LogicalOr": "bool",
}
GRADIENTS = {
    "TanhGrad SigmoidGrad SqrtGrad RsqrtGrad ReciprocalGrad InvGrad": "float32 float16 complex64",
    "ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SoftplusGrad SoftsignGrad": "float32 float64 float16",
}
REDUCTIONS = {"Sum Mean Prod": "float32 int32 complex64", "Max Min": "float32 bfloat16 int32", "All Any": "bool"}
OTHERS = """
    AddN Cast Select SelectV2 ClipByValue CheckNumerics CheckNumericsV2 Assert ArgMax ArgMin Cumsum Cumprod TopKV2
    InTopKV2 MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum Qr MatrixInverse MatrixSolve MatrixTriangularSolve
    MatrixDeterminant Cholesky BiasAdd BiasAddGrad Softmax LogSoftmax SoftmaxCrossEntropyWithLogits
    SparseSoftmaxCrossEntropyWithLogits FusedBatchNormV3 FusedBatchNormGradV3 Conv2D Conv2DBackpropInput
    Conv2DBackpropFilter DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter
    MaxPool MaxPoolGrad AvgPool AvgPoolGrad
"""
RENAMED = """
    _MklMatMul _MklBatchMatMul _MklBatchMatMulV2 _MklEinsum _MklSoftmax _MklNativeFusedBatchNormV3
    _MklNativeFusedBatchNormGradV3 _MklNativeConv2D _MklNativeConv2DBackpropInput _MklNativeConv2DBackpropFilter
    _MklNativeDepthwiseConv2dNative _MklNativeDepthwiseConv2dNativeBackpropInput
    _MklNativeDepthwiseConv2dNativeBackpropFilter _MklNativeAvgPool _MklNativeAvgPoolGrad _MklNativeMaxPoolGrad
"""
FUSED = """
    _UnaryOpsComposition _FusedMatMul _MklNativeFusedMatMul _MklFusedBatchMatMulV2 _MklSwish _MklFusedMish _FusedConv2D
    _MklNativeFusedConv2D _MklNativeConv2DWithBias _MklNativePadWithConv2D _MklNativePadWithFusedConv2D
    _FusedDepthwiseConv2dNative _MklNativeFusedDepthwiseConv2dNative _MklNativeConv2DBackpropFilterWithBias
    _FusedBatchNormEx _MklNativeFusedBatchNormEx _MklLayerNorm _MklFusedInstanceNorm _MklNativeMaxPool
"""
TESTED = " ".join([*UNARY, *BINARY, *GRADIENTS, *REDUCTIONS, OTHERS, RENAMED, FUSED]).split()


@pytest.fixture
def sample():
    """Return a function that generates arrays, of which about a third are exactly zero or whole if `has_ties`."""
    random = np.random.default_rng(0)

    def generate(*shape, dtype="float32", has_ties=False):
        values = random.normal(0, 2, shape)
        if has_ties:
            values = np.where(random.random(shape) < 0.3, np.trunc(values), values)
        if dtype == "object":
            return np.array([b"ab"[: int(abs(value))] for value in values.flat], object).reshape(shape)
        if dtype.startswith("complex"):
            values = values + 1j * values * random.uniform(0.2, 1, shape)
        return np.asarray(values > 0 if dtype == "bool" else abs(values) if dtype[0] == "u" else values).astype(dtype)

    return generate


def each_op(table):
    """Give each op the first dtype of its row, and one more in turn. TensorFlow is slow to set up each such pair."""
    rows = []
    for ops, dtypes in table.items():
        first, *others = dtypes.split()
        for position, op in enumerate(ops.split()):
            rows.append((op, [first, others[-1 - position % len(others)]] if others else [first]))
    return pytest.mark.parametrize(("op", "dtypes"), rows, ids=[op for op, _ in rows])


def check(op, *inputs, **attributes):
    """Compare an op whose inputs are given by position, and return whether it succeeded."""
    return compare(op, **named(op, inputs), **attributes)


def named(op, inputs):
    return dict(zip(inspect.signature(getattr(tf.raw_ops, op)).parameters, inputs, strict=False))


def ints(*values):
    return np.array(values, np.int32)


@each_op(UNARY)
def test_unary(op, dtypes, sample):
    for dtype in dtypes:
        assert check(op, sample(4, 6, dtype=dtype, has_ties=not dtype.startswith("complex")))
    assert check(op, sample(0, 2, dtype=dtypes[0]))
    assert check(op, sample(dtype=dtypes[0]))
    if dtypes[0] == "float32":
        assert check(op, np.float32([np.nan, np.inf, -np.inf, 0.5, 2.5, -100, 80]))


@each_op(BINARY)
def test_binary(op, dtypes, sample):
    for dtype in dtypes:
        x, y = (sample(*shape, dtype=dtype, has_ties=dtype != "complex64") for shape in [(5, 1), (6,)])
        if "int" in dtype and ("Div" in op or "Mod" in op or op == "Pow"):
            if not op.startswith("Truncate"):  # For these two, TensorFlow reports an internal error.
                assert not check(op, x, np.array([1, -1 if op == "Pow" else 0], dtype))
            y = abs(y) if op == "Pow" else np.where(y == 0, 3, y)
        assert check(op, x, y)
    assert check(op, sample(dtype=dtypes[-1]), y[0, ...] if op != "Pow" else y)
    assert check(op, sample(0, 1, dtype=dtypes[0]), sample(2, dtype=dtypes[0]))
    assert not check(op, sample(3, dtype=dtypes[0]), sample(2, dtype=dtypes[0]))


@each_op(GRADIENTS)
def test_elementwise_gradients(op, dtypes, sample):
    for dtype in dtypes:
        assert check(op, sample(20, dtype=dtype), sample(20, dtype=dtype, has_ties=True))
    assert check(op, sample(0), sample(0))
    assert not check(op, sample(3), sample(2))


@each_op(REDUCTIONS)
def test_reductions(op, dtypes, sample):
    for dtype in dtypes:
        assert check(op, sample(2, 3, 4, dtype=dtype), ints(0, -1), keep_dims=True)
        assert check(op, sample(3, 4, dtype=dtype), np.int64(1))
    for shape, axes in [((0, 2), [0]), ((0, 2), [1]), ((3,), []), ((), [])]:
        assert check(op, sample(*shape, dtype=dtypes[0]), ints(*axes))
    for axes in ([2], [0, 0]):
        assert not check(op, sample(2, 2, dtype=dtypes[0]), ints(*axes))


def test_casts(sample):
    for source, target in itertools.permutations(["bool", "int32", "float32", "bfloat16", "complex64"], 2):
        assert check("Cast", sample(9, dtype=source, has_ties=True), DstT=tf.as_dtype(target))
    assert check("Cast", np.int64([2**40 + 5, -1]), DstT=tf.uint8)
    assert not check("Cast", sample(2, dtype="object"), DstT=tf.int32)


def test_choices_and_checks(sample):
    for op, shape, dtype in itertools.product(["Select", "SelectV2"], [(), (2,), (3,), (2, 3)], ["float32", "object"]):
        check(op, sample(*shape, dtype="bool"), sample(2, 3, dtype=dtype), sample(2, 3, dtype=dtype))
    for op in ("Equal", "NotEqual"):
        assert check(op, sample(2), sample(3), incompatible_shape_error=False)
    assert check("ClipByValue", sample(9), np.float32(-1), np.float32(1))
    assert check("ClipByValue", sample(9), np.float32(-1), abs(sample(9)))
    assert not check("ClipByValue", sample(2, 9), sample(9), sample(9))
    assert check("AddN", [sample(2, 3) for _ in range(3)])
    assert not check("AddN", [sample(2), sample(1)])
    for op, value in itertools.product(["CheckNumerics", "CheckNumericsV2"], [1, np.nan, -np.inf]):
        assert check(op, np.float32([0, value]), message="loss") == (value == 1)
    for condition in (True, False):
        assert check("Assert", np.bool(condition), [b"too large", sample(5)]) == condition


def test_positions_and_running_totals(sample):
    x = sample(3, 20, dtype="int32")
    for op in ("ArgMax", "ArgMin"):
        assert check(op, x, np.int32(-1))
        assert check(op, sample(3, 4), np.int32(0), output_type=tf.int32)
        assert not check(op, sample(0, 2), np.int32(0))
    for op, exclusive, reverse in itertools.product(["Cumsum", "Cumprod"], [False, True], [False, True]):
        for values in (x, sample(2, 3), sample(2, 0)):
            assert check(op, values, np.int32(-1), exclusive=exclusive, reverse=reverse)
    for k in (0, 7, 20, 21):
        assert check("TopKV2", x, np.int32(k)) == (k <= 20)
    assert check("InTopKV2", sample(6, 4, has_ties=True), ints(0, 1, 2, 3, 4, -1), np.int32(2))


def test_products(sample):
    for dtype, left, right in [("float32", False, True), ("int32", False, False), ("complex64", True, True)]:
        a, b = sample(2, 3, 3, dtype=dtype), sample(2, 3, 3, dtype=dtype)
        assert check("MatMul", a[0], b[0], transpose_a=left, transpose_b=right)
        assert check("BatchMatMul", a, b, adj_x=left, adj_y=right)
        assert check("BatchMatMulV2", a, b[0], adj_x=left, adj_y=right)
    assert check("MatMul", sample(2, 0), sample(0, 3))
    assert check("MatMul", sample(2, 2, dtype="bfloat16"), sample(2, 3, dtype="bfloat16"))
    assert check("BatchMatMulV3", sample(2, 3, dtype="int8"), sample(3, 2, dtype="int8"), Tout=tf.int32)
    for op, shape in itertools.product(["MatMul", "BatchMatMulV2"], [(3,), (2, 3)]):
        assert not check(op, sample(2, 3), sample(*shape))
    equations = {"abc,cd->abd": [(2, 3, 4), (4, 2)], "...ij,...j->...i": [(2, 1, 3, 4), (5, 4)], "ii->": [(3, 3)]}
    equations |= {"ab,ab->": [(2, 3), (2, 3)], "ab,bc->ca": [(2, 0), (0, 3)], "a...->...a": [(2, 3, 4)]}
    equations |= {"i->ii": [(3,)], "...i,j->j...ij": [(2, 3), (2,)]}
    for equation, shapes in equations.items():
        assert check("Einsum", [sample(*shape) for shape in shapes], equation=equation)
    assert not check("Einsum", [sample(2, 1), sample(3, 2)], equation="ab,bc->ac")


def test_decompositions(sample):
    for shape, is_full in itertools.product([(5, 3), (3, 5), (2, 4, 4), (1, 1), (0, 3, 3)], [False, True]):
        assert check("Qr", sample(*shape), full_matrices=is_full)
    for dtype, adjoint in itertools.product(["float64", "complex128"], [False, True]):
        x, right = sample(2, 3, 3, dtype=dtype), sample(2, 3, 1, dtype=dtype)
        assert check("MatrixInverse", x, adjoint=adjoint)
        assert check("MatrixSolve", x, right, adjoint=adjoint)
        assert check("MatrixTriangularSolve", x, right, adjoint=adjoint, lower=dtype == "float64")
        assert check("MatrixDeterminant", x)
        assert check("Cholesky", x @ x.conj().mT)
    # After a failure TensorFlow leaves the upper triangle uninitialised, so these matrices have none.
    assert check("Cholesky", np.float64([[[4]], [[-1]]]))
    assert not check("MatrixInverse", np.zeros((2, 2)))
    assert not check("Cholesky", sample(2, 3))


def test_biases_and_losses(sample):
    for dtype, data_format in itertools.product(["float32", "float16"], ["NHWC", "NCHW"]):
        assert check("BiasAdd", sample(2, 3, 2, 3, dtype=dtype), sample(3, dtype=dtype), data_format=data_format)
        assert check("BiasAddGrad", sample(2, 3, 1, 2, dtype=dtype), data_format=data_format)
    assert not check("BiasAdd", sample(2, 3), sample(1))
    for dtype, rows in [("float32", 3), ("float32", 0), ("float64", 3), ("float16", 3)]:
        logits = sample(rows, 4, dtype=dtype)
        assert check("Softmax", logits)
        assert check("LogSoftmax", logits)
        assert check("SoftmaxCrossEntropyWithLogits", logits, abs(sample(rows, 4, dtype=dtype)) / 4)
        assert check("SparseSoftmaxCrossEntropyWithLogits", logits, ints(3, 0, 1)[:rows])
    for labels in ([0, 4], [-1, 0], [0]):
        assert not check("SparseSoftmaxCrossEntropyWithLogits", sample(2, 4), ints(*labels))


@pytest.mark.parametrize(("is_training", "factor"), [(True, 1.0), (True, 0.1), (False, 1.0)])
def test_batch_normalisation(is_training, factor, sample):
    inputs = [sample(2, 3, 2, 4), sample(4), sample(4), sample(4), abs(sample(4)) + 1]
    gradient, outcomes = sample(2, 3, 2, 4), []
    for device in (OURS, THEIRS):  # The op's other results are opaque, so they are checked through the gradients.
        with tf.device(device), tf.GradientTape() as tape:
            tape.watch(tensors := [tf.identity(x) for x in inputs])
            results = tf.compat.v1.nn.fused_batch_norm(*tensors, is_training=is_training, exponential_avg_factor=factor)
            outcomes.append(
                [*results[: 3 if is_training else 1], *tape.gradient(results[0], tensors[:3], tf.identity(gradient))]
            )
    for ours, theirs in zip(*outcomes, strict=True):
        assert_same(as_array(ours), as_array(theirs))


@pytest.mark.parametrize("padding", ["SAME", "VALID", "EXPLICIT"])
@pytest.mark.parametrize(("batch", "stride"), [(2, 1), (2, 2), (0, 1)])
def test_windows(padding, batch, stride, sample):
    x, filters, sizes = sample(batch, 6, 5, 2) / 4, sample(2, 3, 2, 4), [1, 2, 3, 1]
    window = {"strides": [1, stride, stride, 1], "padding": padding}
    window |= {"explicit_paddings": [0, 0, 1, 0, 1, 2, 0, 0]} if padding == "EXPLICIT" else {}

    def forward(op, *inputs, **attributes):
        assert check(op, *inputs, **window, **attributes)
        result = getattr(tf.raw_ops, op)(**named(op, inputs), **window, **attributes)
        return result.numpy(), sample(*result.shape)

    for op in ("Conv2D", "DepthwiseConv2dNative"):
        _, gradient = forward(op, x, filters)
        assert check(f"{op}BackpropInput", ints(*x.shape), filters, gradient, **window)
        if batch or op == "Conv2D":  # Otherwise TensorFlow returns memory that it has not initialised.
            assert check(f"{op}BackpropFilter", x, ints(*filters.shape), gradient, **window)
    result, gradient = forward("MaxPool", x, ksize=sizes)
    assert check("MaxPoolGrad", x, result, gradient, ksize=sizes, **window)
    if padding != "EXPLICIT":
        _, gradient = forward("AvgPool", x, ksize=sizes)
        assert check("AvgPoolGrad", ints(*x.shape), gradient, ksize=sizes, **window)


def test_unusual_convolutions(sample):
    window = {"strides": [1, 1, 1, 1], "padding": "VALID"}
    assert check("Conv2D", sample(1, 6, 6, 2), sample(2, 2, 2, 1), dilations=[1, 2, 3, 1], **window)
    assert check("Conv2D", sample(1, 3, 3, 4), sample(2, 2, 2, 6), **window)  # This has two groups.
    assert not check("Conv2D", sample(1, 2, 2, 1), sample(5, 5, 1, 1), **window)
    assert not check("Conv2D", sample(1, 3, 3, 3), sample(2, 2, 2, 1), **window)
    assert not check("Conv2D", sample(3, 3, 2), sample(2, 2, 2, 1), **window)


def test_renamed_ops_share_a_kernel():
    for name in RENAMED.split():
        assert TENSORFLOW_OPS[name].kernel is TENSORFLOW_OPS[name.removeprefix("_Mkl").removeprefix("Native")].kernel


def test_fused_ops_equal_their_parts(sample):
    """Send each fused op by itself, because those that Grappler makes depend on the client's build and processor."""
    a, b, x, filters, bias = sample(3, 2), sample(2, 2), sample(2, 4, 4, 2), sample(2, 2, 2, 2) / 4, sample(2)
    window, widths = {"strides": [1, 1, 1, 1], "padding": "VALID"}, np.int32([[0, 0], [1, 2], [0, 1], [0, 0]])
    statistics, nn = [sample(2), sample(2), sample(2), abs(sample(2)) + 1], tf.nn
    convolved, padded = nn.conv2d(x, filters, **window), nn.conv2d(np.pad(x, widths), filters, **window)

    def normalised(y):
        return nn.batch_normalization(y, statistics[2], statistics[3], statistics[1], statistics[0], 1e-4)

    def standardised(axes, epsilon):
        return nn.batch_normalization(x, *nn.moments(tf.constant(x), axes, keepdims=True), bias, statistics[0], epsilon)

    def expect(ops, inputs, *expected, **attributes):
        for op in filter(op_def_registry.get, ops.split()):
            definition, types = op_def_registry.get(op), {"T": 1, "U": 1, "TArgs": [1] * (len(inputs) - 2)}
            counts = {"num_args": len(inputs) - 2 - ("PadWith" in op), "num_side_inputs": 0, "num_host_args": 0}
            implied = {
                each.name: (types | counts)[each.name] for each in definition.attr if each.name in types | counts
            }
            flat = tuple(itertools.chain(*(implied | attributes).items()))
            tensors = [tf.constant(value) for value in inputs]
            with tf.device(OURS):
                results = execute.execute(op, len(definition.output_arg), tensors, flat, context.context())
            for ours, theirs in zip(results, expected, strict=False):
                assert ours.device.startswith("/job:worker")
                assert_same(as_array(ours), np.asarray(theirs), op)

    activations = {"Relu": nn.relu, "LeakyRelu": nn.leaky_relu, "GeluExact": nn.gelu, "Elu": nn.elu}
    activations["GeluApproximate"] = lambda y: nn.gelu(y, approximate=True)
    for name, activation in activations.items():
        steps = ["BiasAdd", name]
        expect("_FusedMatMul _MklNativeFusedMatMul", [a, b, bias], activation(a @ b + bias), fused_ops=steps)
    expect("_MklFusedBatchMatMulV2", [x, b, bias[0], bias], x @ b * bias[0] + bias, fused_ops=["Mul", "Add"])
    expect("_UnaryOpsComposition", [a], tf.sqrt(tf.exp(-a)), op_names=["Neg", "Exp", "Sqrt"])
    expect("_MklSwish", [a], nn.silu(a))
    expect("_MklFusedMish", [a], a * tf.tanh(nn.softplus(a)))
    fused, biased = "_FusedConv2D _MklNativeFusedConv2D", {"fused_ops": ["BiasAdd", "Relu6"], **window}
    expect(fused, [x, filters, bias], nn.relu6(convolved + bias), **biased)
    expect(fused, [x, filters, *statistics], normalised(convolved), fused_ops=["FusedBatchNorm"], **window)
    expect("_MklNativeConv2DWithBias", [x, filters, bias], convolved + bias, **window)
    expect("_MklNativePadWithConv2D", [x, filters, widths], padded, **window)
    expect("_MklNativePadWithFusedConv2D", [x, filters, bias, widths], nn.relu6(padded + bias), **biased)
    fused, thin = "_FusedDepthwiseConv2dNative _MklNativeFusedDepthwiseConv2dNative", filters[..., :1]
    expect(fused, [x, thin, bias], nn.relu6(nn.depthwise_conv2d(x, thin, **window) + bias), **biased)
    inputs = [x, ints(*filters.shape), convolved]
    gradients = tf.compat.v1.nn.conv2d_backprop_filter(*inputs, **window), tf.reduce_sum(convolved, [0, 1, 2])
    expect("_MklNativeConv2DBackpropFilterWithBias", inputs, *gradients, **window)
    fused = "_FusedBatchNormEx _MklNativeFusedBatchNormEx"
    inputs = [np.tile(values, 2) for values in (x, *statistics)]  # The op needs a multiple of four channels.
    expect(fused, inputs, np.tile(nn.relu(normalised(x)), 2), activation_mode="Relu", is_training=False)
    expect("_MklLayerNorm", [x, statistics[0], bias], standardised([3], 1e-3))
    expect("_MklFusedInstanceNorm", [x, statistics[0], bias], standardised([1, 2], 1e-4), reduction_axes=[1, 2])
    expect("_MklNativeMaxPool", [x], nn.max_pool2d(x, 2, **window), ksize=[1, 2, 2, 1], **window)


def test_a_network_that_grappler_rewrites(sample):
    """Call a function from this process, which therefore optimises the component that it sends to our task."""
    shapes = [(2, 6, 6, 2), (3, 3, 2, 4), (4,), (2, 2, 4, 1), (4,), (4,), (4, 3), (3,)]
    values, nn = [sample(*shape) / 4 for shape in shapes], tf.nn

    def loss_and_gradients(device, tensors):
        with tf.device(device), tf.GradientTape() as tape:
            tape.watch(tensors)
            x, filters, bias, depthwise, scale, offset, weight, last_bias = tensors
            x = nn.relu(nn.bias_add(nn.conv2d(x, filters, 1, "SAME"), bias))
            x = nn.depthwise_conv2d(nn.max_pool2d(x, 2, 2, "SAME"), depthwise, [1, 1, 1, 1], "SAME")
            x = nn.avg_pool2d(nn.relu(tf.compat.v1.nn.fused_batch_norm(x, scale, offset)[0]), 3, 3, "VALID")
            x = nn.gelu(nn.bias_add(nn.silu(tf.reshape(x, [2, 4])) @ weight, last_bias))
            loss = tf.reduce_mean(tf.sqrt(tf.exp(-tf.square(nn.softmax(x)))))
        with tf.device(device):
            return [loss, *tape.gradient(loss, tensors)]

    function = tf.function(loss_and_gradients, autograph=False)
    outcomes = [function(device, [tf.constant(value) for value in values]) for device in (OURS, THEIRS)]
    assert outcomes[0][0].device.startswith("/job:worker")
    for ours, theirs in zip(*outcomes, strict=True):
        assert_same(as_array(ours), as_array(theirs))
