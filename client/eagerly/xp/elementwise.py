"""Element-wise functions. Operands broadcast, and any operand may be a Python scalar.

Most of these functions differ only in the op that they issue, so `_unary` and `_binary` create them.
"""

from __future__ import annotations

import builtins
from typing import Any, Protocol

from eagerly.runtime.operations import operation
from eagerly.tensors.tensor import Tensor, apply
from eagerly.xp.arguments import TensorLike, as_tensor
from eagerly.xp.dtypes import astype, iinfo
from eagerly_core.ops.specs import SCALAR_TYPES

_WHERE = operation("where")
_UNARY_DOCSTRING = """{summary}

Args:
    x: A tensor, a NumPy array or a Python scalar.

Returns:
    A tensor with the shape of `x`.
"""
_BINARY_DOCSTRING = """{summary}

Args:
    x1: The first operand: a tensor, a NumPy array or a Python scalar.
    x2: The second operand. Its shape must broadcast with the shape of `x1`.

Returns:
    A tensor with the broadcast shape of `x1` and `x2`.
"""


class Unary(Protocol):
    """The type of an element-wise function of one operand."""

    def __call__(self, x: TensorLike, /) -> Tensor:
        """Apply the function to each element of `x`."""


class Binary(Protocol):
    """The type of an element-wise function of two operands."""

    def __call__(self, x1: TensorLike, x2: TensorLike, /) -> Tensor:
        """Apply the function to each pair of elements of `x1` and `x2`, after broadcasting."""


def _unary(name: str, summary: str) -> Unary:
    """Create the public function for the named op of one operand. `summary` is the first line of its docstring."""
    op = operation(name)

    def function(x: TensorLike, /) -> Tensor:
        return apply(op, (as_tensor(x),))

    _describe(function, name, _UNARY_DOCSTRING.format(summary=summary))
    return function


def _binary(name: str, summary: str) -> Binary:
    """Create the public function for the named op of two operands. `summary` is the first line of its docstring."""
    op = operation(name)

    def function(x1: TensorLike, x2: TensorLike, /) -> Tensor:
        are_scalars = type(x1) in SCALAR_TYPES and type(x2) in SCALAR_TYPES
        return apply(op, (as_tensor(x1) if are_scalars else x1, x2))

    _describe(function, name, _BINARY_DOCSTRING.format(summary=summary))
    return function


def _describe(function: Any, name: str, doc: str) -> None:
    """Give a generated function the name and the docstring that `help()` shows."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc


abs = _unary("abs", "Compute the absolute value of each element.")
acos = _unary("acos", "Compute the inverse cosine, in radians, of each element.")
acosh = _unary("acosh", "Compute the inverse hyperbolic cosine of each element.")
asin = _unary("asin", "Compute the inverse sine, in radians, of each element.")
asinh = _unary("asinh", "Compute the inverse hyperbolic sine of each element.")
atan = _unary("atan", "Compute the inverse tangent, in radians, of each element.")
atanh = _unary("atanh", "Compute the inverse hyperbolic tangent of each element.")
bitwise_invert = _unary("bitwise_invert", "Invert the bits of each integer or boolean element, as `~x` does.")
ceil = _unary("ceil", "Round each element up to a whole number.")
conj = _unary("conj", "Compute the complex conjugate of each element.")
cos = _unary("cos", "Compute the cosine of each element, which is an angle in radians.")
cosh = _unary("cosh", "Compute the hyperbolic cosine of each element.")
exp = _unary("exp", "Raise e to the power of each element.")
expm1 = _unary("expm1", "Compute `exp(x) - 1` for each element, accurately even near 0.")
floor = _unary("floor", "Round each element down to a whole number.")
imag = _unary("imag", "Take the imaginary part of each element.")
isfinite = _unary("isfinite", "Test whether each element is neither infinite nor NaN.")
isinf = _unary("isinf", "Test whether each element is positive or negative infinity.")
isnan = _unary("isnan", "Test whether each element is NaN.")
log = _unary("log", "Compute the natural logarithm of each element.")
log10 = _unary("log10", "Compute the base-10 logarithm of each element.")
log1p = _unary("log1p", "Compute `log(1 + x)` for each element, accurately even near 0.")
log2 = _unary("log2", "Compute the base-2 logarithm of each element.")
logical_not = _unary("logical_not", "Compute the logical NOT of each element.")
negative = _unary("negative", "Negate each element, as `-x` does.")
positive = _unary("positive", "Return each element unchanged, as `+x` does.")
real = _unary("real", "Take the real part of each element.")
reciprocal = _unary("reciprocal", "Compute `1 / x` for each element.")
round = _unary("round", "Round each element to the nearest whole number. A tie goes to the even number.")
sign = _unary("sign", "Compute the sign of each element: `x / abs(x)`, or 0 where `x` is 0.")
signbit = _unary("signbit", "Test whether the sign bit of each element is set.")
sin = _unary("sin", "Compute the sine of each element, which is an angle in radians.")
sinh = _unary("sinh", "Compute the hyperbolic sine of each element.")
sqrt = _unary("sqrt", "Compute the square root of each element.")
square = _unary("square", "Compute the square of each element.")
tan = _unary("tan", "Compute the tangent of each element, which is an angle in radians.")
tanh = _unary("tanh", "Compute the hyperbolic tangent of each element.")
trunc = _unary("trunc", "Round each element towards 0 to a whole number.")

add = _binary("add", "Compute `x1 + x2` element-wise.")
atan2 = _binary("atan2", "Compute the angle in radians of each point with y = `x1` and x = `x2`.")
bitwise_and = _binary("bitwise_and", "Compute `x1 & x2` element-wise.")
bitwise_left_shift = _binary("bitwise_left_shift", "Compute `x1 << x2` element-wise.")
bitwise_or = _binary("bitwise_or", "Compute `x1 | x2` element-wise.")
bitwise_right_shift = _binary("bitwise_right_shift", "Compute `x1 >> x2` element-wise.")
bitwise_xor = _binary("bitwise_xor", "Compute `x1 ^ x2` element-wise.")
copysign = _binary("copysign", "Combine the magnitude of `x1` with the sign of `x2`, element-wise.")
divide = _binary("divide", "Compute `x1 / x2` element-wise.")
equal = _binary("equal", "Test `x1 == x2` element-wise.")
floor_divide = _binary("floor_divide", "Compute `x1 // x2` element-wise.")
greater = _binary("greater", "Test `x1 > x2` element-wise.")
greater_equal = _binary("greater_equal", "Test `x1 >= x2` element-wise.")
hypot = _binary("hypot", "Compute `sqrt(x1**2 + x2**2)` element-wise, without intermediate overflow.")
less = _binary("less", "Test `x1 < x2` element-wise.")
less_equal = _binary("less_equal", "Test `x1 <= x2` element-wise.")
logaddexp = _binary("logaddexp", "Compute `log(exp(x1) + exp(x2))` element-wise, without intermediate overflow.")
logical_and = _binary("logical_and", "Compute the logical AND of each pair of elements.")
logical_or = _binary("logical_or", "Compute the logical OR of each pair of elements.")
logical_xor = _binary("logical_xor", "Compute the logical XOR of each pair of elements.")
maximum = _binary("maximum", "Take the larger of each pair of elements, or NaN if either is NaN.")
minimum = _binary("minimum", "Take the smaller of each pair of elements, or NaN if either is NaN.")
multiply = _binary("multiply", "Compute `x1 * x2` element-wise.")
nextafter = _binary("nextafter", "Find the next floating-point value after `x1` towards `x2`, element-wise.")
not_equal = _binary("not_equal", "Test `x1 != x2` element-wise.")
pow = _binary("pow", "Compute `x1 ** x2` element-wise.")
remainder = _binary("remainder", "Compute `x1 % x2` element-wise. The result has the sign of `x2`.")
subtract = _binary("subtract", "Compute `x1 - x2` element-wise.")


def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Choose each element from one of two operands, according to a condition.

    Args:
        condition: A boolean tensor.
        x1: The values to use where `condition` is true.
        x2: The values to use where `condition` is false.

    Returns:
        A tensor with the broadcast shape of the three arguments.
    """
    return apply(_WHERE, (as_tensor(condition), x1, x2))


def clip(x: Tensor, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """Limit each element to a range.

    Args:
        x: The input tensor.
        min: The lower bound, or None for no lower bound. It broadcasts with `x`.
        max: The upper bound, or None for no upper bound. It broadcasts with `x`.

    Returns:
        A tensor with the dtype of `x`.
    """
    x = as_tensor(x)
    if x.dtype.kind in "iu":  # A Python int outside the dtype's range would overflow, so limit it to that range.
        min = builtins.max(min, iinfo(x).min) if type(min) is int else min
        max = builtins.min(max, iinfo(x).max) if type(max) is int else max
    clipped = x if min is None else maximum(x, min)
    return astype(clipped if max is None else minimum(clipped, max), x.dtype, copy=min is None and max is None)
