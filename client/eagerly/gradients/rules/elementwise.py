"""Rules for functions of each element, and for the pieces of neural nets."""

import math
from typing import Any

from eagerly import nn, xp
from eagerly.gradients.registry import Rule, each
from eagerly.xp.arguments import run

_GELU_SCALE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715


def _same(g: Any, *_: Any, **__: Any) -> Any:
    return g


def _negated(g: Any, *_: Any) -> Any:
    return -g


def _share(g: Any, wins: Any, ties: Any) -> Any:
    return xp.where(wins, g, xp.where(ties, g / 2, 0))


def _unless_zero(x: Any) -> Any:
    """For a factor that is 0 there anyway."""
    return xp.where(x == 0, 1, x) if hasattr(x, "shape") else x or 1


def _power_by_base(g: Any, _: Any, a: Any, b: Any) -> Any:
    return g * b * a ** (_unless_zero(b) - 1)


def _power_by_exponent(g: Any, y: Any, a: Any, _: Any) -> Any:
    return g * y * xp.log(_unless_zero(a) * xp.ones_like(y))


def _sign(g: Any, y: Any, x: Any) -> Any:
    return (g - xp.conj(g * y * y)) / (2 * _unless_zero(abs(x))) if x.dtype.kind == "c" else None


def _density(x: Any) -> Any:
    return xp.exp(x * x * -0.5) / math.sqrt(2 * math.pi)


def _gelu(g: Any, _: Any, x: Any, *, approximate: bool) -> Any:
    if not approximate:
        return g * (run("normal_cdf", x) + x * _density(x))
    t = xp.tanh(_GELU_SCALE * (x + _GELU_CUBE * x * x * x))
    return g * 0.5 * (1 + t + x * (1 - t * t) * _GELU_SCALE * (1 + 3 * _GELU_CUBE * x * x))


def _standardise(g: Any, y: Any, x: Any, *, axis: tuple[int, ...], eps: float) -> Any:
    centred = g - xp.mean(g, axis=axis, keepdims=True) - y * xp.mean(g * y, axis=axis, keepdims=True)
    return centred / xp.sqrt(xp.var(x, axis=axis, keepdims=True) + eps)


_UNARY: dict[str, Rule] = {
    **dict.fromkeys(["astype", "copy", "identity", "positive", "read", "real"], _same),
    "abs": lambda g, y, x: g * xp.conj(xp.sign(x)),
    "acos": lambda g, y, x: -g / xp.sin(y),
    "acosh": lambda g, y, x: g / xp.sinh(y),
    "asin": lambda g, y, x: g / xp.cos(y),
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
    "negative": _negated,
    "reciprocal": lambda g, y, x: -g * y * y,
    "sign": _sign,
    "sin": lambda g, y, x: g * xp.cos(x),
    "sinh": lambda g, y, x: g * xp.cosh(x),
    "sqrt": lambda g, y, x: g / (2 * y),
    "square": lambda g, y, x: g * 2 * x,
    "tan": lambda g, y, x: g * (1 + y * y),
    "tanh": lambda g, y, x: g * (1 - y * y),
    "gelu": _gelu,
    "log_softmax": lambda g, y, x, axis: g - xp.exp(y) * xp.sum(g, axis=axis, keepdims=True),
    "normal_cdf": lambda g, y, x: g * _density(x),
    "relu": lambda g, y, x: xp.where(y > 0, g, 0),
    "sigmoid": lambda g, y, x: g * y * (1 - y),
    "softmax": lambda g, y, x, axis: y * (g - xp.sum(g * y, axis=axis, keepdims=True)),
    "standardise": _standardise,
}

RULES: dict[str, Rule | None] = {
    **_UNARY,
    **dict.fromkeys(["ceil", "floor", "floor_divide", "round", "stop_gradient", "trunc"]),
    "add": each(_same, _same),
    "atan2": each(lambda g, y, a, b: g * b / (a * a + b * b), lambda g, y, a, b: -g * a / (a * a + b * b)),
    "copysign": each(lambda g, y, a, b: g * xp.sign(a) * xp.sign(y)),
    "divide": each(lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "hypot": each(lambda g, y, a, b: g * a / _unless_zero(y), lambda g, y, a, b: g * b / _unless_zero(y)),
    "logaddexp": each(lambda g, y, a, b: g * nn.sigmoid(a - b), lambda g, y, a, b: g * nn.sigmoid(b - a)),
    "maximum": each(lambda g, y, a, b: _share(g, a > b, a == b), lambda g, y, a, b: _share(g, b > a, a == b)),
    "minimum": each(lambda g, y, a, b: _share(g, a < b, a == b), lambda g, y, a, b: _share(g, b < a, a == b)),
    "multiply": each(lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "nextafter": each(_same),
    "pow": each(_power_by_base, _power_by_exponent),
    "remainder": each(_same, lambda g, y, a, b: -g * (a // b)),
    "subtract": each(_same, _negated),
    "where": each(None, lambda g, y, c, a, b: xp.where(c, g, 0), lambda g, y, c, a, b: xp.where(c, 0, g)),
}
