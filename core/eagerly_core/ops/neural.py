"""The kernels of `eagerly.nn`."""

import math
from typing import Any

import numpy as np

from eagerly_core.ops.specs import Array

# Formula 7.1.26 of Abramowitz and Stegun, which gives erfc to within 1.5e-7: enough for float32.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def relu(x: Array) -> Any:
    """Return `max(x, 0)` for each element."""
    return np.maximum(x, 0)


def sigmoid(x: Array) -> Any:
    """Return `1 / (1 + exp(-x))`, in a form that cannot overflow."""
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def normal_cdf(x: Array) -> Any:
    """Return the cumulative distribution function of the standard normal distribution.

    NumPy has no error function, so float64 uses `math.erfc` on each element, and other dtypes use an approximation.
    """
    z = x * -math.sqrt(0.5)
    if x.dtype == np.float64:
        return np.fromiter(map(math.erfc, z.flat), float, z.size).reshape(z.shape) / 2
    t, total = 1 / (1 + _ERFC_SCALE * np.abs(z)), np.zeros_like(z)
    for term in _ERFC_TERMS:
        total = (total + term) * t
    tail = total * np.exp(-z * z) / 2
    return np.where(x < 0, tail, 1 - tail)


def gelu(x: Array, *, approximate: bool) -> Any:
    """Return the Gaussian error linear unit of `x`, or its tanh approximation."""
    if approximate:
        return x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x * normal_cdf(x)


def softmax(x: Array, *, axis: int) -> Any:
    """Return the softmax along an axis. The maximum is subtracted first, so that `exp` cannot overflow."""
    exponentials = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return exponentials / exponentials.sum(axis, keepdims=True)


def log_softmax(x: Array, *, axis: int) -> Any:
    """Return the logarithm of the softmax along an axis."""
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def standardise(x: Array, *, axis: tuple[int, ...], eps: float) -> Any:
    """Shift and scale `x` to mean 0 and variance 1 over some axes. `eps` is added to the variance."""
    centred = x - x.mean(axis, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis, keepdims=True) + eps)


def check_labels(labels: Array, *, classes: int) -> Array:
    """Return class numbers as int64, or raise an IndexError that names the first one outside `range(classes)`."""
    is_outside = (labels < 0) | (labels >= classes)
    if is_outside.any():
        position = np.argwhere(is_outside)[0].tolist()
        raise IndexError(
            f"cross_entropy got the label {labels[tuple(position)]} at position {position}, but the logits have "
            f"{classes} classes. Labels must be from 0 to {classes - 1}"
        )
    return labels.astype(np.int64)
