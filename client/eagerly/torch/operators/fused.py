"""Lowerings of the layers that transformers are made of. Each is kept whole, because its parts would be slower.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

from collections.abc import Callable

from eagerly import nn, xp
from eagerly.gradients.tape import stop_gradient
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.table import lowers
from eagerly.xp.arguments import run_op


@lowers("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.ndim == 2 and bias is not None and bias.shape == weight.shape[:1]:
        return run_op("linear", x, weight, bias)
    # torch also accepts a vector as the weight, and any bias that broadcasts.
    product = run_op("linear", x, weight) if weight.ndim == 2 else x @ weight
    return product if bias is None else product + bias


@lowers("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    return nn.attention(
        query, key, value, mask, is_causal=is_causal, scale=scale, dropout_p=dropout_p, enable_gqa=enable_gqa
    )


@lowers("native_layer_norm")
def _layer_norm(
    x: Tensor, normalized_shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    axes = tuple(range(-len(normalized_shape), 0))
    x = xp.astype(x, xp.result_type(x, xp.float32), copy=False)  # torch rounds half precision only at the end.
    detached = stop_gradient(x)  # The statistics have no gradient in torch.
    mean, variance = xp.mean(detached, axis=axes, keepdims=True), xp.var(detached, axis=axes, keepdims=True)
    if weight is None or bias is None:
        result = nn.layer_norm(x, weight, bias, axis=axes, eps=eps)
    else:  # `nn.layer_norm` does not use this op, because the workers of the first release lack it.
        result = run_op("layer_norm", x, weight, bias, eps=float(eps))
    return result, mean, 1 / xp.sqrt(variance + eps)


@lowers("gelu")
def _gelu(x: Tensor, *, approximate: str) -> Tensor:
    return nn.gelu(x, approximate=approximate == "tanh")


@lowers("_softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _normalise_scores(nn.softmax, x, dim, half_to_float)


@lowers("_log_softmax")
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _normalise_scores(nn.log_softmax, x, dim, half_to_float)


def _normalise_scores(function: Callable[[Tensor, int], Tensor], x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Apply a softmax along an axis. torch treats a 0-d tensor as if it had one axis of length 1."""
    scores = xp.astype(x, xp.float32) if half_to_float else x
    return function(scores, dim) if x.ndim else xp.squeeze(function(xp.expand_dims(scores, 0), 0), 0)
