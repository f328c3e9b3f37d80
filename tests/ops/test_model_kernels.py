"""The kernels that models spend their time in, on arrays large enough for blocks and reuse, against float64."""

import math

import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from eagerly.xp.arguments import run_op

pytestmark = pytest.mark.usefixtures("on_a_worker")

X = np.random.default_rng(0).normal(0, 3, (3, 101, 130)).astype(np.float32)


def log_softmax(x, axis):
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def layer_norm(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def gelu(x):
    return x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


FUNCTIONS = {
    "gelu": (eg.nn.gelu, gelu),
    "tanh gelu": (
        lambda x: eg.nn.gelu(x, approximate=True),
        lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ),
    "softmax": (eg.nn.softmax, lambda x: np.exp(log_softmax(x, -1))),
    "log_softmax": (lambda x: eg.nn.log_softmax(x, 1), lambda x: log_softmax(x, 1)),
    "layer_norm": (eg.nn.layer_norm, lambda x: layer_norm(x, -1)),
    "layer_norm of two axes": (lambda x: eg.nn.layer_norm(x, axis=(1, 2)), lambda x: layer_norm(x, (1, 2))),
    "layer_norm of inner axes": (lambda x: eg.nn.layer_norm(x, axis=(0, 2)), lambda x: layer_norm(x, (0, 2))),
    "layer_norm with a weight and a bias": (
        lambda x: run_op("layer_norm", x, x[0, 0] / 10, x[1, 0], eps=1e-5),
        lambda x: layer_norm(x, -1) * x[0, 0] / 10 + x[1, 0],
    ),
    "linear": (lambda x: run_op("linear", x, x[0] / 130, x[1, :, 0]), lambda x: x @ x[0].T / 130 + x[1, :, 0]),
    "mean": (lambda x: xp.mean(x, axis=(0, 2)), lambda x: x.mean((0, 2))),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0)], ids=["row-major", "column-major"])
@pytest.mark.parametrize(("function", "reference"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_kernel_is_accurate_and_overwrites_only_a_temporary(function, reference, axes, dtype):
    x, expected = xp.permute_dims(xp.asarray(X.astype(dtype)), axes) * 1, reference(X.transpose(axes).astype(float))
    tolerance = 20 * np.finfo(dtype).eps
    for result in (function(x), eg.function(lambda x: function(x * 1))(x)):
        assert result.numpy().dtype == dtype
        np.testing.assert_allclose(result.numpy(), expected, tolerance, tolerance)
    np.testing.assert_array_equal(x.numpy(), X.transpose(axes))


def test_float32_gelu_is_accurate_over_its_whole_range(pytestconfig):
    tolerance = 2e-6 if pytestconfig.getoption("backend") == "torch" else 1e-6
    large = np.geomspace(10, 3e38, 200)
    # The parts are separate calls, because the torch backend leaves an array with a huge element to NumPy.
    for values in (np.linspace(-10, 10, 100_001), large, -large):
        x = values.astype(np.float32)
        error = np.abs(eg.nn.gelu(xp.asarray(x)).numpy() - gelu(x.astype(float)))
        assert np.all(error <= tolerance * np.maximum(x, 1))
    for special in np.float32([[np.inf] * 2, [np.nan] * 2]):
        np.testing.assert_array_equal(eg.nn.gelu(xp.asarray(special)).numpy(), special)


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 1, 3, 4), (0, 3, 4), (2, 3, 0)])
@pytest.mark.parametrize("dtypes", [("float32", "float32"), ("int8", "float32"), ("uint8", "int8"), ("bool", "bool")])
def test_a_stack_times_a_matrix(shape, dtypes):
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 3, shape).astype(dtypes[0]), rng.integers(0, 3, (5, shape[-1])).astype(dtypes[1])
    np.testing.assert_array_equal((xp.flip(xp.asarray(x)) @ xp.asarray(w).T).numpy(), np.flip(x) @ w.T, strict=True)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_take_from_a_transposed_tensor(axis):
    x = xp.asarray(X).mT
    np.testing.assert_array_equal(xp.take(x, xp.asarray([2, -1, 2]), axis=axis).numpy(), X.mT.take([2, -1, 2], axis))
    with pytest.raises(eg.errors.OutOfRangeError):
        xp.take(x, xp.asarray([130]), axis=axis).numpy()
