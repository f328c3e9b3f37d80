"""The kernels of `eagerly.nn`.

On a large array, the time of these kernels goes into memory traffic, so each reuses its temporary arrays. A kernel with
an `out` argument writes its result there, and `out` may be `x` itself. Clients cannot set that argument.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core.ops import kernels
from eagerly_core.ops.specs import Array

BLOCK_ELEMENTS = 1 << 15
"""A formula of many steps is applied to this many elements at a time, so that its temporary arrays stay in cache."""

# The normal distribution function is `1 / (1 + exp(x * p(x**2)))` for a smooth function p. These are the coefficients
# of polynomials for p, with the highest power first. The first is a minimax fit on [0, 6], which gives the distribution
# function to within 7e-8 everywhere. The second is GPT-2's approximation, since `1 + tanh(y) == 2 / (1 + exp(-2 * y))`.
_NORMAL = (-3.61873124e-09, 2.67293942e-07, -7.94622967e-06, 1.10555906e-04, 6.59094492e-05, -0.0726678226, -1.59576899)
_TANH_APPROXIMATION = (-math.sqrt(8 / math.pi) * 0.044715, -math.sqrt(8 / math.pi))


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
    if x.dtype == np.float64:
        return np.fromiter(map(math.erfc, (x * -math.sqrt(0.5)).flat), float, x.size).reshape(x.shape) / 2
    return _in_blocks(lambda block, out: np.reciprocal(_reciprocal_cdf(block, _NORMAL), out=out), x, None)


def erf(x: Array) -> Any:
    """Return the error function. As in `normal_cdf`, float64 uses `math.erf`, and other dtypes an approximation."""
    if x.dtype == np.float64:
        return np.fromiter(map(math.erf, x.flat), float, x.size).reshape(x.shape)
    # This is `2 * normal_cdf(x * sqrt(2)) - 1`, in a form that stays accurate near 0.
    return _in_blocks(lambda block, out: np.tanh(_odd_polynomial(block * math.sqrt(2), _NORMAL) / -2, out=out), x, None)


def silu(x: Array, *, out: Array | None = None) -> Any:
    """Return the sigmoid linear unit, `x * sigmoid(x)`."""
    return _in_blocks(lambda block, out: np.divide(block, 1 + np.exp(-block), out=out), x, out)


def hardtanh(x: Array, low: Array | float, high: Array | float) -> Any:
    """Limit each element to a range. The op differs from `xp.clip` in its gradient, which is 0 at the bounds."""
    return np.clip(x, low, high)


def gelu(x: Array, *, approximate: bool, out: Array | None = None) -> Any:
    """Return the Gaussian error linear unit of `x`, or its tanh approximation."""
    if x.dtype == np.float64 and not approximate:
        return np.multiply(x, normal_cdf(x), out=out)
    coefficients = _TANH_APPROXIMATION if approximate else _NORMAL
    return _in_blocks(lambda block, out: np.divide(block, _reciprocal_cdf(block, coefficients), out=out), x, out)


def softmax(x: Array, *, axis: int, out: Array | None = None) -> Any:
    """Return the softmax along an axis. The maximum is subtracted first, so that `exp` cannot overflow."""
    result = _minus_maximum(x, axis, out)
    np.exp(result, out=result)
    result /= np.add.reduce(result, axis, keepdims=True)
    return result


def log_softmax(x: Array, *, axis: int, out: Array | None = None) -> Any:
    """Return the logarithm of the softmax along an axis."""
    result = _minus_maximum(x, axis, out)
    result -= np.log(np.add.reduce(np.exp(result), axis, keepdims=True))
    return result


def standardise(x: Array, *, axis: tuple[int, ...], eps: float, out: Array | None = None) -> Any:
    """Shift and scale `x` to mean 0 and variance 1 over some axes. `eps` is added to the variance."""
    result = np.subtract(x, kernels.mean(x, axis=axis, keepdims=True), out=out)
    result /= np.sqrt(kernels.mean(result * result, axis=axis, keepdims=True) + eps)
    return result


def overwriting(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Return the in-place form of a kernel that has an `out` argument."""
    return lambda x, **attributes: kernel(x, out=x, **attributes)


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


def _minus_maximum(x: Array, axis: int, out: Array | None) -> Array:
    return np.asarray(np.subtract(x, np.maximum.reduce(x, axis, keepdims=True, initial=-np.inf), out=out))


def _reciprocal_cdf(x: Array, coefficients: tuple[float, ...]) -> Any:
    """Return `1 + exp(x * p(x**2))` for the polynomial p. It overflows to infinity where `x` is very negative."""
    total = _odd_polynomial(x, coefficients)
    np.exp(total, out=total)
    total += 1
    return total


def _odd_polynomial(x: Array, coefficients: tuple[float, ...]) -> Any:
    """Return `x * p(x**2)` for the polynomial p, as a new array."""
    square = x * x
    total = square * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= square
    total += coefficients[-1]
    total *= x
    return total


def _in_blocks(formula: Callable[[Array, Array], object], x: Array, out: Array | None) -> Array:
    """Call an elementwise `formula(block, out)` on one-dimensional blocks of `x`, and return the whole result."""
    if out is None or not out.flags.c_contiguous:  # Flattening any other array would copy it.
        out = np.empty(x.shape, x.dtype)
    source, target = x.reshape(-1), out.reshape(-1)
    with np.errstate(over="ignore"):
        for start in range(0, x.size, BLOCK_ELEMENTS):
            formula(source[start : start + BLOCK_ELEMENTS], target[start : start + BLOCK_ELEMENTS])
    return out
