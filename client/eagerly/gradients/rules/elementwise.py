"""Gradient rules for elementwise functions and for the functions of `eagerly.nn`.

In each rule, `y` is the op's result and `g` is the gradient of `y`. The inputs are `x`, or `a` and `b`.

A rule is itself differentiated for second derivatives. At a point where its formula divides by zero, it therefore
replaces the operand before the division. Masking only the result would leave `0 * inf`, which is NaN, in the second
derivative. It also replaces as few points as possible, since a replaced operand has no derivative.
"""

import math
from typing import Any

from eagerly import nn, xp
from eagerly.gradients.registry import GradientRule, per_input
from eagerly.xp.arguments import run_op
from eagerly_core.ops.specs import SCALAR_TYPES

_GELU_SCALE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715
_GELU_SATURATION = 40  # Beyond this magnitude the slope of gelu is exactly 0 or 1, even in float64.


def _identity(g: Any, *_: Any, **__: Any) -> Any:
    return g


def _negative(g: Any, *_: Any) -> Any:
    return -g


def _split_ties(g: Any, wins: Any, ties: Any) -> Any:
    """Return `g` where an operand of `maximum` or `minimum` was selected, half of `g` at a tie, and 0 elsewhere."""
    return xp.where(wins, g, xp.where(ties, g / 2, 0))


def divide_or_zero(numerator: Any, denominator: Any) -> Any:
    """Return the quotient, or 0 where the denominator is 0. Its derivatives are 0 there too."""
    is_zero = denominator == 0
    return xp.where(is_zero, 0, numerator / xp.where(is_zero, 1, denominator))


def _pow_wrt_base(g: Any, y: Any, a: Any, b: Any) -> Any:
    """Return `g * b * a ** (b - 1)`, which is 0 for an exponent of 0 even where `1 / a` is not finite."""
    if type(b) in SCALAR_TYPES:
        return g * b * a ** (b - 1) if b else xp.zeros_like(g)
    b = xp.astype(b, y.dtype, copy=False)  # An unsigned 0 would wrap around in b - 1.
    return g * b * xp.where((b == 0) & ~xp.isfinite(1 / a), 1, a) ** (b - 1)


def _pow_wrt_exponent(g: Any, y: Any, a: Any, b: Any) -> Any:
    """Return `g * y * log(a)`, which is 0 where a base of 0 or infinity makes the power constant."""
    a = a * xp.ones_like(y)
    is_constant = ((a == 0) & xp.isfinite(y)) | (xp.isinf(a) & (y == 0))
    return g * y * xp.log(xp.where(is_constant, 1, a))


def _over_squared_radius(a: Any, b: Any) -> Any:
    """Return `a / (a * a + b * b)` without overflow or underflow, and 0 at the origin and at infinity."""
    is_far = xp.isinf(xp.hypot(a, b))
    a, b = xp.where(is_far, 0, a), xp.where(is_far, 0, b)
    radius = xp.hypot(a, b)
    return divide_or_zero(divide_or_zero(a, radius), radius)


def _softmax_weight(a: Any, b: Any) -> Any:
    """Return `exp(a) / (exp(a) + exp(b))`. Equal infinities, such as two masked entries, get a half each."""
    difference = a - b
    return nn.sigmoid(xp.where(xp.isnan(difference) & (a == b), 0, difference))


def _sign(g: Any, y: Any, x: Any) -> Any:
    """Return the gradient of `x / abs(x)` for a complex x. The sign of a real number has no gradient."""
    return divide_or_zero(g - xp.conj(g * y * y), 2 * abs(x)) if x.dtype.kind == "c" else None


def _normal_density(x: Any) -> Any:
    """Return the probability density of the standard normal distribution."""
    return xp.exp(x * x * -0.5) / math.sqrt(2 * math.pi)


def _gelu(g: Any, _: Any, x: Any, *, approximate: bool) -> Any:
    x = xp.clip(x, -_GELU_SATURATION, _GELU_SATURATION)  # A power of a larger x could overflow, and give 0 * inf.
    if not approximate:
        return g * (run_op("normal_cdf", x) + x * _normal_density(x))
    t = xp.tanh(_GELU_SCALE * (x + _GELU_CUBE * x * x * x))
    return g * 0.5 * (1 + t + x * (1 - t * t) * _GELU_SCALE * (1 + 3 * _GELU_CUBE * x * x))


def _silu(g: Any, y: Any, x: Any) -> Any:
    weight = nn.sigmoid(x)
    return g * (weight + y * (1 - weight))


def standardise_gradient(g: Any, y: Any, x: Any, *, axis: tuple[int, ...], eps: float) -> Any:
    """Return the gradient of `(x - mean) / sqrt(variance + eps)`, the normalisation in `layer_norm`."""
    centred = g - xp.mean(g, axis=axis, keepdims=True) - y * xp.mean(g * y, axis=axis, keepdims=True)
    return centred / xp.sqrt(xp.var(x, axis=axis, keepdims=True) + eps)


_UNARY: dict[str, GradientRule] = {
    **dict.fromkeys(["astype", "copy", "identity", "positive", "read", "real"], _identity),
    "abs": lambda g, y, x: g * xp.conj(xp.sign(x)),
    "acos": lambda g, y, x: -g / xp.sqrt(1 - x * x),
    "acosh": lambda g, y, x: g / xp.sinh(y),
    "asin": lambda g, y, x: g / xp.sqrt(1 - x * x),
    "asinh": lambda g, y, x: g / xp.cosh(y),
    "atan": lambda g, y, x: g / (1 + x * x),
    "atanh": lambda g, y, x: g / (1 - x * x),
    "conj": lambda g, y, x: xp.conj(g),
    "cos": lambda g, y, x: -g * xp.sin(x),
    "cosh": lambda g, y, x: g * xp.sinh(x),
    "exp": lambda g, y, x: g * y,
    "expm1": lambda g, y, x: g * (y + 1),
    "imag": lambda g, y, x: g * -1j,
    "log": lambda g, y, x: g / x,
    "log10": lambda g, y, x: g / (x * math.log(10)),
    "log1p": lambda g, y, x: g / (1 + x),
    "log2": lambda g, y, x: g / (x * math.log(2)),
    "negative": _negative,
    "reciprocal": lambda g, y, x: -g * y * y,
    "sign": _sign,
    "sin": lambda g, y, x: g * xp.cos(x),
    "sinh": lambda g, y, x: g * xp.cosh(x),
    "sqrt": lambda g, y, x: g / (2 * y),
    "square": lambda g, y, x: g * 2 * x,
    "tan": lambda g, y, x: g * (1 + y * y),
    "tanh": lambda g, y, x: g * (1 - y * y),
    "erf": lambda g, y, x: g * xp.exp(-x * x) * (2 / math.sqrt(math.pi)),
    "gelu": _gelu,
    "log_softmax": lambda g, y, x, axis: g - xp.exp(y) * xp.sum(g, axis=axis, keepdims=True),
    "normal_cdf": lambda g, y, x: g * _normal_density(x),
    "relu": lambda g, y, x: xp.where(y > 0, g, 0),
    "sigmoid": lambda g, y, x: g * y * (1 - y),
    "silu": _silu,
    "softmax": lambda g, y, x, axis: y * (g - xp.sum(g * y, axis=axis, keepdims=True)),
    "standardise": standardise_gradient,
}

RULES: dict[str, GradientRule | None] = {
    **_UNARY,
    # These ops have the rule None, so no gradient passes through them.
    **dict.fromkeys(["ceil", "floor", "floor_divide", "round", "stop_gradient", "trunc"]),
    "add": per_input(_identity, _identity),
    "atan2": per_input(
        lambda g, y, a, b: g * _over_squared_radius(b, a), lambda g, y, a, b: -g * _over_squared_radius(a, b)
    ),
    "copysign": per_input(lambda g, y, a, b: g * xp.sign(a) * xp.sign(y)),
    "divide": per_input(lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "hardtanh": per_input(lambda g, y, x, low, high: xp.where((x <= low) | (x >= high), 0, g)),
    "hypot": per_input(lambda g, y, a, b: g * divide_or_zero(a, y), lambda g, y, a, b: g * divide_or_zero(b, y)),
    "logaddexp": per_input(lambda g, y, a, b: g * _softmax_weight(a, b), lambda g, y, a, b: g * _softmax_weight(b, a)),
    "maximum": per_input(
        lambda g, y, a, b: _split_ties(g, a > b, a == b), lambda g, y, a, b: _split_ties(g, b > a, a == b)
    ),
    "minimum": per_input(
        lambda g, y, a, b: _split_ties(g, a < b, a == b), lambda g, y, a, b: _split_ties(g, b < a, a == b)
    ),
    "multiply": per_input(lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "nextafter": per_input(_identity),
    "pow": per_input(_pow_wrt_base, _pow_wrt_exponent),
    "remainder": per_input(_identity, lambda g, y, a, b: -g * (a // b)),
    "subtract": per_input(_identity, _negative),
    "where": per_input(None, lambda g, y, c, a, b: xp.where(c, g, 0), lambda g, y, c, a, b: xp.where(c, 0, g)),
}
