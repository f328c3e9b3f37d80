"""Activation functions, normalisation and a loss for neural networks, which the array API standard lacks.

```python
import eagerly as eg

logits = eg.random.normal((32, 10), seed=0)
labels = eg.random.integers(32, 0, 10, seed=1)
print(float(eg.nn.cross_entropy(logits, labels)))
```
"""

from __future__ import annotations

from typing import Literal

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import Integers, TensorLike, as_tensor, integer, integers, run_op
from eagerly_core.errors import InvalidArgumentError

__all__ = ["cross_entropy", "gelu", "layer_norm", "log_softmax", "relu", "sigmoid", "softmax"]


def relu(x: Tensor, /) -> Tensor:
    """Apply the rectified linear unit, `max(x, 0)`, to each element.

    Args:
        x: The input tensor.

    Returns:
        A tensor with the shape of `x`.
    """
    return run_op("relu", as_tensor(x))


def sigmoid(x: Tensor, /) -> Tensor:
    """Apply the logistic function, `1 / (1 + exp(-x))`, to each element, without overflow.

    Args:
        x: The input tensor.

    Returns:
        A tensor of values between 0 and 1, with the shape of `x`.
    """
    return run_op("sigmoid", as_tensor(x))


def gelu(x: Tensor, /, *, approximate: bool = False) -> Tensor:
    """Apply the Gaussian error linear unit to each element.

    The result is `x` times the cumulative distribution function of the standard normal distribution at `x`.

    Args:
        x: The input tensor.
        approximate: Use the tanh approximation, as GPT-2 does.

    Returns:
        A tensor with the shape of `x`.
    """
    return run_op("gelu", as_tensor(x), approximate=bool(approximate))


def softmax(x: Tensor, /, axis: int = -1) -> Tensor:
    """Convert scores to probabilities: compute `exp(x) / sum(exp(x))` along an axis, without overflow.

    Args:
        x: The scores.
        axis: The axis along which the result sums to 1.

    Returns:
        A tensor with the shape of `x`.
    """
    return run_op("softmax", as_tensor(x), axis=integer(axis, "axis"))


def log_softmax(x: Tensor, /, axis: int = -1) -> Tensor:
    """Compute the logarithm of `softmax`, accurately even where a probability is tiny.

    Args:
        x: The scores.
        axis: The axis along which the probabilities sum to 1.

    Returns:
        A tensor with the shape of `x`.
    """
    return run_op("log_softmax", as_tensor(x), axis=integer(axis, "axis"))


def layer_norm(
    x: Tensor,
    /,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    axis: Integers = -1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise a tensor to mean 0 and variance 1 along some axes, and then scale and shift it.

    The result is `(x - mean) / sqrt(variance + eps) * weight + bias`.

    Args:
        x: The input tensor.
        weight: The scale, which broadcasts with `x`. By default, the result is not scaled.
        bias: The shift, which broadcasts with `x`. By default, the result is not shifted.
        axis: The axis or axes over which the mean and the variance are computed.
        eps: A small number that is added to the variance to avoid division by zero.

    Returns:
        The normalised tensor.
    """
    normalised = run_op("standardise", as_tensor(x), axis=integers(axis, "An axis"), eps=float(eps))
    scaled = normalised if weight is None else normalised * weight
    return scaled if bias is None else scaled + bias


def cross_entropy(
    logits: Tensor, labels: TensorLike, /, *, reduction: Literal["mean", "sum", "none"] = "mean"
) -> Tensor:
    """Compute the cross-entropy loss between unnormalised scores and labels.

    Args:
        logits: The scores, with the classes along the last axis. A score of `-inf` masks its class.
        labels: Integer class numbers, in the shape of `logits` without its last axis, or probabilities in the shape of
            `logits`.
        reduction: Whether to return the mean of the examples' losses, their sum, or each of them.

    Returns:
        A scalar tensor, or with `reduction="none"` one loss for each example.

    Raises:
        InvalidArgumentError: The labels have the wrong shape, or `reduction` is unknown.
        OutOfRangeError: A class number is negative or too large. The task that holds the labels finds this, so the
            error is raised when the loss is read. It names the label and its position.
    """
    if reduction not in ("mean", "sum", "none"):
        raise InvalidArgumentError(f"reduction is {reduction!r}. Use 'mean', 'sum' or 'none'.")
    log_probabilities, labels = log_softmax(logits), as_tensor(labels)
    # The labels are either class numbers, which lack the axis of classes, or probabilities.
    are_classes = xp.isdtype(labels.dtype, "integral") and labels.ndim != log_probabilities.ndim
    expected_shape = log_probabilities.shape[:-1] if are_classes else log_probabilities.shape
    length_pairs = zip(labels.shape, expected_shape, strict=True)
    # Inside a traced function a length may be None, which matches any length.
    if labels.ndim != len(expected_shape) or any(len({*pair} - {None}) > 1 for pair in length_pairs):
        raise InvalidArgumentError(
            f"For logits of shape {log_probabilities.shape}, give integer labels of shape "
            f"{log_probabilities.shape[:-1]} or probabilities of the same shape, not {labels.dtype} of shape "
            f"{labels.shape}."
        )
    if are_classes:
        classes = run_op("check_labels", labels, classes=log_probabilities.shape[-1])
        losses = -xp.squeeze(xp.take_along_axis(log_probabilities, xp.expand_dims(classes, -1)), -1)
    else:
        # A masked class with label 0 would give 0 * -inf, which is NaN, so its log-probability is replaced with 0.
        # Doing that for every label of 0 would lose the gradient with respect to those labels.
        losses = -xp.sum(xp.where((labels == 0) & xp.isinf(log_probabilities), 0, log_probabilities) * labels, axis=-1)
    return losses if reduction == "none" else xp.mean(losses) if reduction == "mean" else xp.sum(losses)
