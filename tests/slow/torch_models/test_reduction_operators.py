"""Reductions, cumulative operators and sorts give torch's values, dtypes and gradients."""

from math import inf, nan

import torch

from tests.slow.torch_models.operators import booleans, check_operators, floats, in_groups, integers, sample

X, SCALAR, EMPTY, FLAGS = floats(2, 3, 4), floats(), floats(0, 2), booleans(2, 3)
TIES = torch.tensor([[1.0, 3.0, 3.0, 0.0], [0.0, 2.0, 0.0, 2.0]])
WITH_NAN = torch.tensor([[1.0, nan, -inf], [2.0, inf, 0.0]])
LONG = torch.ones(3000, 2, dtype=torch.float16)  # A running sum in float16 would stop at 2048.
BOUNDARIES = torch.tensor([0.0, 1.0, 1.0, 2.5])

SAMPLES = {
    "all": [sample(TIES)],
    "all.dims": [sample(TIES, [0, 1], True)],
    "sum": [sample(TIES)],
    "searchsorted.Scalar": [sample(BOUNDARIES, 1)],
    "bucketize.Scalar": [sample(1, BOUNDARIES, right=True)],
    "sum.dim_IntList": [
        sample(X, [0, -1], True),
        sample(FLAGS, []),
        sample(SCALAR, [0]),
        sample(LONG, [0]),
        sample(X, None, dtype=torch.int32).without_gradient(),
    ],
    "mean": [sample(X), sample(integers(3), dtype=torch.float32)],
    "mean.dim": [sample(X, [-1], True), sample(LONG, [0]), sample(EMPTY, [1])],
    "prod": [sample(TIES), sample(EMPTY)],
    "prod.dim_int": [sample(TIES, 1, True), sample(integers(3, dtype=torch.int8), 0)],
    "amax": [sample(TIES, [1]), sample(WITH_NAN, [1], True).without_gradient()],
    "amin": [sample(TIES), sample(FLAGS, [0])],
    "max": [sample(TIES)],
    "min": [sample(TIES)],
    "max.dim": [sample(TIES, 1), sample(WITH_NAN, -1, True), sample(SCALAR, 0)],
    "min.dim": [sample(TIES, 1), sample(FLAGS, 0)],
    "argmax": [sample(TIES), sample(WITH_NAN, 1, True)],
    "argmin": [sample(TIES, None, True), sample(SCALAR, -1)],
    "any": [sample(EMPTY), sample(FLAGS.to(torch.uint8))],
    "any.dim": [sample(FLAGS, 1, True)],
    "any.dims": [sample(TIES, []), sample(FLAGS, [0, 1])],
    "all.dim": [sample(TIES, 0)],
    "var.correction": [sample(X, [0, 2], correction=0, keepdim=True), sample(X)],
    "var.dim": [sample(X, [1], False)],
    "var_mean.correction": [sample(X, [1])],
    "std.correction": [sample(X, [1]), sample(torch.ones(3))],
    "linalg_vector_norm": [sample(X, 2, [-1], True), sample(TIES, inf), sample(torch.zeros(2))],
    "dist": [sample(X, floats(4), 3)],
    "logsumexp": [sample(X * 500, [0, 2]), sample(torch.full((2,), -inf), [0], True).without_gradient()],
    "cumsum": [sample(X, 1), sample(FLAGS, -1), sample(SCALAR, 0), sample(LONG, 0)],
    "cumprod": [sample(TIES, 1)],
    "logcumsumexp": [sample(X, 1)],
    "cummax": [sample(TIES, 1), sample(WITH_NAN, 1)],
    "cummin": [sample(TIES, -1)],
    "sort": [sample(X, 1), sample(WITH_NAN, -1, True)],
    "sort.stable": [sample(TIES, stable=True, descending=True)],
    "topk": [sample(X, 2), sample(X, 1, 1, False), sample(X, 0)],
    "kthvalue": [sample(X, 2, 1)],
    "median": [sample(TIES), sample(integers(5))],
    "median.dim": [sample(X, 2), sample(WITH_NAN, 1, True)],
    "searchsorted.Tensor": [sample(BOUNDARIES, TIES, right=True), sample(TIES, TIES, sorter=TIES.argsort())],
    "bucketize.Tensor": [sample(integers(4), BOUNDARIES, out_int32=True)],
}


@in_groups(SAMPLES)
def test_an_operator_agrees_with_torch(samples, clusters):
    check_operators(samples, clusters)
