"""Lowerings of the operators that draw random numbers.

The worker draws a new seed each time it runs one of these. The numbers have torch's distributions, but they are not the
numbers that torch would draw, and `torch.manual_seed` does not affect them.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

from collections.abc import Sequence
from typing import Any

from eagerly import random, xp
from eagerly.gradients.tape import stop_gradient
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.indices import leading_part, static_shape
from eagerly.torch.operators.table import lowers
from eagerly.torch.operators.views import reshape
from eagerly_core.ops.specs import DType


@lowers("rand")
def _rand(size: Sequence[int], *, dtype: DType) -> Tensor:
    return random.uniform(static_shape(size), dtype=dtype)


@lowers("rand_like", "uniform")
def _uniform(x: Tensor, low: float = 0.0, high: float = 1.0, *, dtype: DType) -> Tensor:
    shape = static_shape(x.shape)
    return xp.full(shape, low, dtype=dtype) if low == high else random.uniform(shape, low, high, dtype=dtype)


@lowers("randn")
def _randn(size: Sequence[int], *, dtype: DType) -> Tensor:
    return random.normal(static_shape(size), dtype=dtype)


@lowers("randn_like", "normal_functional")
def _normal_like(x: Tensor, mean: float = 0.0, std: float = 1.0, *, dtype: DType) -> Tensor:
    return random.normal(static_shape(x.shape), mean, std, dtype=dtype)


@lowers("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor", "normal.float_float")
def _normal(mean: Any, std: Any, size: Sequence[int] = (), *, dtype: DType) -> Tensor:
    shapes = [static_shape(getattr(parameter, "shape", size)) for parameter in (mean, std)]
    return stop_gradient(mean + std * random.normal(xp.broadcast_shapes(*shapes), dtype=dtype))


@lowers("randint.low")
def _randint(low: int, high: int, size: Sequence[int]) -> Tensor:
    return random.integers(static_shape(size), low, high)


@lowers("randint")
def _randint_below(high: int, size: Sequence[int]) -> Tensor:
    return _randint(0, high, size)


@lowers("randint_like.low_dtype")
def _randint_like(x: Tensor, low: int, high: int) -> Tensor:
    return _randint(low, high, x.shape)


@lowers("randint_like")
def _randint_like_below(x: Tensor, high: int) -> Tensor:
    return _randint(0, high, x.shape)


@lowers("randperm")
def _randperm(count: int) -> Tensor:
    return random.permutation(*static_shape([count]))


@lowers("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def _bernoulli(x: Tensor, probability: Tensor | float | None = None) -> Tensor:
    return random.uniform(static_shape(x.shape)) < (x if probability is None else probability)


@lowers("exponential")
def _exponential(x: Tensor, rate: float) -> Tensor:
    return xp.log1p(-random.uniform(static_shape(x.shape))) / -rate


@lowers("multinomial")
def _multinomial(weights: Tensor, count: int, replacement: bool) -> Tensor:
    *batch_shape, class_count = static_shape(weights.shape)
    rows = reshape(xp.astype(stop_gradient(weights), xp.float64), [-1, class_count])
    if replacement:
        # Each row's cumulative distribution is moved to its own interval, so that one search serves all rows.
        row_numbers = reshape(xp.arange(len(rows)), [-1, 1])
        totals = xp.cumulative_sum(rows, axis=1)
        bounds = reshape(totals / totals[:, -1:] + row_numbers, [-1])
        flat_indices = xp.searchsorted(bounds, random.uniform((len(rows), count)) + row_numbers, side="right")
        samples = xp.minimum(flat_indices - row_numbers * class_count, class_count - 1)
    else:
        # Dividing the weights by exponential noise and sorting them is the same as drawing classes one after another.
        samples = leading_part(xp.argsort(rows / _exponential(rows, 1.0), descending=True), (len(rows), count))
    return reshape(samples, [*batch_shape, count])
