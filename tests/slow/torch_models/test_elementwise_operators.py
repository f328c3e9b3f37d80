"""The elementwise operators give torch's values, dtypes and gradients."""

from math import inf, nan

import torch
from torch import bfloat16, float16, float32, int32, uint8

import eagerly as eg
from tests.slow.torch_models.operators import (
    assert_same,
    booleans,
    check_operators,
    floats,
    in_groups,
    integers,
    sample,
)

X, ROW, UNIT = floats(2, 3), floats(3), floats(4, low=0.1, high=0.9)
SINGLE, HALF, BRAIN = (floats(3, dtype=dtype) for dtype in (float32, float16, bfloat16))
WHOLE, DIVISORS = torch.tensor([-7, -1, 0, 1, 6]), torch.tensor([[2], [-3]])
BOUNDARIES = torch.tensor([-3.0, -1.0, -0.5, 0.0, 1.0, 2.5, 3.0, 200.0])
SPECIAL = torch.tensor([-inf, -1.5, -0.0, 0.5, 2.5, inf, nan])
FLAGS = booleans(2, 3)


def values(*args, **kwargs):
    return sample(*args, **kwargs).without_gradient()


def each(names, *samples):
    return {name: list(samples) for name in names.split()}


SAMPLES = {
    **each("acos asin asinh atan atanh cosh erfc exp2 expm1 log10 log1p log2 sinh tan tanh", sample(UNIT)),
    **each("cos exp log reciprocal rsqrt sigmoid sin sqrt", sample(UNIT), sample(WHOLE)),
    **each("ceil floor round sign trunc", values(SPECIAL), sample(WHOLE)),
    **each("isinf isnan logical_not neg signbit", sample(SPECIAL)),
    **each("abs hardsigmoid hardswish leaky_relu relu silu", sample(BOUNDARIES)),
    **each("atan2 copysign.Tensor hypot", sample(X, ROW)),
    **each("fmax fmin", sample(SPECIAL, SPECIAL.flip(0))),
    **each("maximum minimum", sample(BOUNDARIES, torch.tensor(1))),
    **each("logical_and logical_or logical_xor", sample(FLAGS, ROW)),
    **each("bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor", sample(FLAGS, integers(3, dtype=int32))),
    **each("bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar __lshift__.Scalar", sample(WHOLE, 3)),
    # In float64, these operands would differ.
    **each("eq.Tensor ne.Tensor lt.Tensor", sample(torch.tensor([0.1, 0.0]), torch.tensor(0.1, dtype=torch.float64))),
    **each("le.Tensor gt.Tensor ge.Tensor", sample(torch.tensor([2**24 + 1, 0, 2**25]), torch.tensor([2.0**24]))),
    **each("eq.Scalar ne.Scalar le.Scalar", sample(WHOLE, 1.0)),
    **each("lt.Scalar gt.Scalar ge.Scalar", sample(WHOLE, 0.5), sample(SPECIAL, 0)),
    **each("add.Scalar sub.Scalar", sample(WHOLE, 1.5, 2)),
    **each("fmod.Tensor remainder.Tensor", sample(BOUNDARIES, DIVISORS.float()), sample(WHOLE, DIVISORS)),
    **each("fmod.Scalar remainder.Scalar div.Scalar mul.Scalar", sample(WHOLE, -2), sample(X, 0.7)),
    "acosh": [sample(UNIT + 1)],
    "erf": [sample(X), sample(BOUNDARIES), values(SPECIAL), sample(BRAIN)],
    "elu": [sample(BOUNDARIES, 0.5, 2, 1.5)],
    "hardtanh": [sample(BOUNDARIES, 0, 3), sample(WHOLE), values(SPECIAL), sample(HALF)],
    "nextafter": [values(X, ROW)],
    "round.decimals": [sample(X, decimals=1)],
    "bitwise_not": [sample(WHOLE), sample(FLAGS)],
    "bitwise_right_shift.Tensor": [sample(WHOLE, DIVISORS.abs())],
    "add.Tensor": [
        sample(X, ROW, alpha=-2),
        sample(HALF, floats()),
        sample(SINGLE, integers(3)),
        sample(FLAGS, booleans(3)),
        sample(integers(3, low=0, dtype=uint8), -1),
    ],
    "sub.Tensor": [sample(HALF, BRAIN), sample(X, 2, alpha=3)],
    "mul.Tensor": [sample(FLAGS, torch.finfo(float32).min), values(HALF / 100, 1e5), sample(BRAIN, FLAGS)],
    "div.Tensor": [sample(X, ROW), sample(WHOLE, WHOLE.flip(0))],
    "div.Tensor_mode": [
        sample(a, DIVISORS, rounding_mode=mode) for a in (WHOLE, BOUNDARIES) for mode in ("floor", "trunc")
    ],
    "div.Scalar_mode": [sample(WHOLE, 2, rounding_mode=mode) for mode in (None, "trunc")],
    "pow.Tensor_Scalar": [sample(BOUNDARIES.abs(), power) for power in (0, 1, 2, 3, 0.5, -0.5, -1, 1.7)],
    "pow.Tensor_Tensor": [sample(BOUNDARIES.abs(), torch.tensor([[0.0], [2.0]])), sample(WHOLE, DIVISORS)],
    "pow.Scalar": [sample(2, X), sample(0.5, WHOLE)],
    "clamp": [sample(BOUNDARIES, -1, 1), sample(WHOLE, None, 0.5), sample(X, 1, -1), values(SPECIAL, 0)],
    "clamp.Tensor": [sample(X, ROW, floats(2, 1)), values(SPECIAL, None, SPECIAL.flip(0))],
    "where.self": [sample(FLAGS, HALF, floats()), sample(FLAGS, integers(3), SINGLE)],
    "_to_copy": [sample(X, dtype=dtype) for dtype in (bfloat16, int32, torch.bool, None)],
    **each("__lshift__.Tensor __rshift__.Tensor bitwise_left_shift.Tensor", sample(WHOLE, DIVISORS.abs())),
    **each("__rshift__.Scalar bitwise_left_shift.Tensor_Scalar bitwise_right_shift.Tensor_Scalar", sample(WHOLE, 2)),
    **each("bitwise_left_shift.Scalar_Tensor bitwise_right_shift.Scalar_Tensor", sample(90, DIVISORS.abs())),
    **each("bitwise_and.Scalar_Tensor bitwise_or.Scalar_Tensor bitwise_xor.Scalar_Tensor", sample(5, WHOLE)),
    **each("_conj _conj_physical", values(torch.complex(X, X.flip(0)))),
    "_neg_view": [values(X)],
    "remainder.Scalar_Tensor": [sample(7, DIVISORS)],
    "copysign.Scalar": [sample(X, -1)],
}


@in_groups(SAMPLES)
def test_an_operator_agrees_with_torch(samples, clusters):
    check_operators(samples, clusters)


class ScalarsFromData(torch.nn.Module):
    def forward(self, x, scale):
        number = scale.item()
        return [x * number, torch.add(x, x, alpha=number), x.clamp(max=number), x.abs() ** number, x > number]


def test_a_scalar_that_is_read_from_a_tensor_does_not_widen_the_result():
    module, arguments = ScalarsFromData(), (SINGLE, torch.tensor(0.3, dtype=torch.float64))
    for ours, theirs in zip(eg.torch.convert(module, arguments)(*arguments), module(*arguments), strict=True):
        assert_same(ours, theirs)
