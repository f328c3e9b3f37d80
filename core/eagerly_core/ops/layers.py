"""The kernels and shape rules of `linear`, `layer_norm` and `attention`.

Other ops could compute them. As single ops, they need fewer temporary arrays, and torch has a fast kernel for each.
"""

import math
from typing import Any

import numpy as np

from eagerly_core.ops import kernels, neural, shapes
from eagerly_core.ops.specs import Array, Shape

SCORE_ELEMENTS = 1 << 20
"""Attention computes about this many scores at a time, so that its memory grows linearly with a sequence's length."""

MIN_QUERIES = 64
"""Attention takes at least this many queries at a time, because products of thinner matrices are slow."""


def linear(x: Array, weight: Array, bias: Array | None = None) -> Any:
    """Return `x @ weight.T + bias`."""
    product = kernels.matmul(x, weight.T)
    return product if bias is None else np.add(product, bias, out=product if product.dtype == bias.dtype else None)


def linear_shape(x: Shape, weight: Shape, bias: Shape | None = None) -> Shape:
    """Return the shape of `linear`, whose weight has a row for each output feature."""
    if len(weight) != 2 or bias not in (None, weight[:1]):
        raise ValueError("the weight must be a matrix, and the bias must have a number for each of its rows")
    return shapes.matmul(x, weight[::-1])


def layer_norm(x: Array, weight: Array, bias: Array, *, eps: float) -> Any:
    """Standardise `x` over as many last axes as the weight has, and then scale and shift it."""
    widened = x.astype(np.result_type(x, weight, bias), copy=False)
    result = neural.standardise(widened, axis=tuple(range(-weight.ndim, 0)), eps=eps)
    result *= weight
    result += bias
    return result


def layer_norm_shape(x: Shape, weight: Shape, bias: Shape, **_: Any) -> Shape:
    """Return the shape of `layer_norm`, which is that of its input."""
    if not weight or bias != weight or x[-len(weight) :] != weight:
        raise ValueError("the weight and the bias must have the shape of the input's last axes")
    return x


def attention(query: Array, key: Array, value: Array, mask: Any = None, *, scale: float, is_causal: bool) -> Array:
    """Return `softmax(query @ key.mT * scale + mask) @ value`. A query whose scores are all -inf gives zeros.

    With `is_causal`, query `i` attends only to the keys up to `i`.
    """
    operands = [query, key, value] if mask is None else [query, key, value, mask]
    result = np.empty(attention_shape(*map(np.shape, operands)), np.result_type(*operands))
    leading, queries, keys = result.shape[:-2], query.shape[-2], key.shape[-2]
    query = np.broadcast_to(query, (*leading, *query.shape[-2:]))  # Then the scores have every axis of the mask.
    step = max(MIN_QUERIES, SCORE_ELEMENTS // max(math.prod(leading) * keys, 1))
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        visible = min(stop, keys) if is_causal else keys
        scores = np.multiply(query[..., start:stop, :], scale, dtype=result.dtype) @ key[..., :visible, :].mT
        if mask is not None:
            scores += np.broadcast_to(mask, (*leading, queries, keys))[..., start:stop, :visible]
        if is_causal:
            np.copyto(scores, -np.inf, where=np.arange(visible) > np.arange(start, stop)[:, None])
        _average(scores, value[..., :visible, :], out=result[..., start:stop, :])
    return result


def attention_shape(query: Shape, key: Shape, value: Shape, mask: Shape = (), **_: Any) -> Shape:
    """Return the shape of `attention`, in which the axes before the last two broadcast."""
    scores = shapes.matmul(shapes.matrices(query), (*shapes.matrices(key)[:-2], key[-1], key[-2]))
    result = shapes.matmul(scores, shapes.matrices(value))
    shapes.broadcast_to(mask, shape=(*result[:-1], key[-2]))
    return result


def _average(scores: Array, value: Array, out: Array) -> None:
    """Write `softmax(scores) @ value` to `out`, and overwrite the scores."""
    # With a finite maximum, a row that is all -inf gets weights of 0 instead of NaN.
    scores -= np.maximum.reduce(scores, -1, keepdims=True, initial=np.finfo(scores.dtype).min)
    np.exp(scores, out=scores)
    np.matmul(scores, value, out=out)
    # Any other row has a weight of 1, so this limit changes only a total of 0. A product sums faster than `sum` does.
    out /= np.maximum(kernels.matmul(scores, np.ones((scores.shape[-1], 1), scores.dtype)), 1)
