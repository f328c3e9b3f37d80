"""Gradient rules for `linear`, `layer_norm` and `attention`.

In each rule, `y` is the op's result and `g` is the gradient of `y`.
"""

from typing import Any

from eagerly import nn, xp
from eagerly.gradients.registry import GradientRule
from eagerly.gradients.rules.elementwise import standardise_gradient
from eagerly.xp.arguments import run_op


def _linear(g: Any, _: Any, x: Any, weight: Any, *bias: Any) -> Any:
    """Return the gradients of `x @ weight.T + bias`. The weight's gradient sums over the batch in one product."""
    *batch, inputs, outputs = range(x.ndim + 1)
    labels = {"left": (*batch, outputs), "right": (*batch, inputs), "output": (outputs, inputs)}
    return [lambda: g @ weight, lambda: run_op("contract", g, x, **labels), *[g for _ in bias]]


def _layer_norm(g: Any, _: Any, x: Any, weight: Any, bias: Any, *, eps: float) -> Any:
    """Return the gradients of `standardise(x) * weight + bias`."""
    axis = tuple(range(-weight.ndim, 0))
    normalised = nn.layer_norm(x, axis=axis, eps=eps)
    return lambda: standardise_gradient(g * weight, normalised, x, axis=axis, eps=eps), lambda: g * normalised, g


def _attention(g: Any, y: Any, query: Any, key: Any, value: Any, *mask: Any, scale: float, is_causal: bool) -> Any:
    """Return the gradients of attention. The op does not keep its weights, so they are computed again."""
    weights = nn.attention_weights(query, key, *mask, scale=scale, is_causal=is_causal)
    grad_scores = weights * (g @ value.mT - xp.sum(g * y, axis=-1, keepdims=True))
    return [
        lambda: grad_scores @ key * scale,
        lambda: grad_scores.mT @ query * scale,
        lambda: weights.mT @ g,
        *[grad_scores for _ in mask],
    ]


RULES: dict[str, GradientRule | None] = {"attention": _attention, "layer_norm": _layer_norm, "linear": _linear}
