"""Functions of each element. Operands broadcast, and any of them may be a Python scalar."""

import builtins
import inspect
from typing import Any, Protocol, cast

from eagerly.runtime.dispatch import binary, dispatch
from eagerly.runtime.operations import operation
from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import TensorLike, as_tensor, run_op
from eagerly.xp.dtypes import astype, iinfo
from eagerly_core.ops.specs import SCALAR_TYPES


class Unary(Protocol):
    def __call__(self, x: TensorLike, /) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x1: TensorLike, x2: TensorLike, /) -> Tensor: ...


def _unary(name: str, doc: str) -> Unary:
    op = operation(name)

    def function(x: TensorLike, /) -> Tensor:
        return Tensor(dispatch(op, as_tensor(x)))

    _describe(function, name, doc)
    return function


def _binary(name: str, doc: str) -> Binary:
    op = operation(name)

    def general(x1: Any, x2: Any, /) -> Tensor:
        return Tensor(dispatch(op, as_tensor(x1) if {type(x1), type(x2)} <= SCALAR_TYPES else x1, x2))

    function: Any = binary(op, general)
    function.__signature__ = inspect.signature(general)
    _describe(function, name, doc)
    return cast(Binary, function)


def _describe(function: Any, name: str, doc: str) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc


abs = _unary("abs", "The absolute value.")
acos = _unary("acos", "The inverse cosine.")
acosh = _unary("acosh", "The inverse hyperbolic cosine.")
asin = _unary("asin", "The inverse sine.")
asinh = _unary("asinh", "The inverse hyperbolic sine.")
atan = _unary("atan", "The inverse tangent.")
atanh = _unary("atanh", "The inverse hyperbolic tangent.")
bitwise_invert = _unary("bitwise_invert", "`~x`.")
ceil = _unary("ceil", "The nearest whole number that is not smaller.")
conj = _unary("conj", "The complex conjugate.")
cos = _unary("cos", "The cosine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
exp = _unary("exp", "e to the power of x.")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate near 0.")
floor = _unary("floor", "The nearest whole number that is not larger.")
imag = _unary("imag", "The imaginary part.")
isfinite = _unary("isfinite", "Whether it is neither infinite nor NaN.")
isinf = _unary("isinf", "Whether it is infinite.")
isnan = _unary("isnan", "Whether it is NaN.")
log = _unary("log", "The natural logarithm.")
log10 = _unary("log10", "The logarithm to base 10.")
log1p = _unary("log1p", "`log(1 + x)`, accurate near 0.")
log2 = _unary("log2", "The logarithm to base 2.")
logical_not = _unary("logical_not", "`not x`.")
negative = _unary("negative", "`-x`.")
positive = _unary("positive", "`+x`.")
real = _unary("real", "The real part.")
reciprocal = _unary("reciprocal", "`1 / x`.")
round = _unary("round", "The nearest whole number, with halves going to the even one.")
sign = _unary("sign", "`x / abs(x)`, or 0.")
signbit = _unary("signbit", "Whether the sign bit is set.")
sin = _unary("sin", "The sine.")
sinh = _unary("sinh", "The hyperbolic sine.")
sqrt = _unary("sqrt", "The square root.")
square = _unary("square", "`x * x`.")
tan = _unary("tan", "The tangent.")
tanh = _unary("tanh", "The hyperbolic tangent.")
trunc = _unary("trunc", "The nearest whole number towards 0.")

add = _binary("add", "`x1 + x2`.")
atan2 = _binary("atan2", "The angle of the point (x2, x1).")
bitwise_and = _binary("bitwise_and", "`x1 & x2`.")
bitwise_left_shift = _binary("bitwise_left_shift", "`x1 << x2`.")
bitwise_or = _binary("bitwise_or", "`x1 | x2`.")
bitwise_right_shift = _binary("bitwise_right_shift", "`x1 >> x2`.")
bitwise_xor = _binary("bitwise_xor", "`x1 ^ x2`.")
copysign = _binary("copysign", "The size of x1 with the sign of x2.")
divide = _binary("divide", "`x1 / x2`.")
equal = _binary("equal", "`x1 == x2`.")
floor_divide = _binary("floor_divide", "`x1 // x2`.")
greater = _binary("greater", "`x1 > x2`.")
greater_equal = _binary("greater_equal", "`x1 >= x2`.")
hypot = _binary("hypot", "`sqrt(x1**2 + x2**2)`, without overflow.")
less = _binary("less", "`x1 < x2`.")
less_equal = _binary("less_equal", "`x1 <= x2`.")
logaddexp = _binary("logaddexp", "`log(exp(x1) + exp(x2))`, without overflow.")
logical_and = _binary("logical_and", "`x1 and x2`.")
logical_or = _binary("logical_or", "`x1 or x2`.")
logical_xor = _binary("logical_xor", "Whether just one of the two is true.")
maximum = _binary("maximum", "The larger, or NaN if either is.")
minimum = _binary("minimum", "The smaller, or NaN if either is.")
multiply = _binary("multiply", "`x1 * x2`.")
nextafter = _binary("nextafter", "The next float after x1 towards x2.")
not_equal = _binary("not_equal", "`x1 != x2`.")
pow = _binary("pow", "`x1 ** x2`.")
remainder = _binary("remainder", "`x1 % x2`.")
subtract = _binary("subtract", "`x1 - x2`.")


def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """x1 where the condition is true, and x2 elsewhere."""
    return run_op("where", as_tensor(condition), x1, x2)


def clip(x: Tensor, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """Each element held within the bounds that are given, in the dtype of x."""
    x = as_tensor(x)
    if x.dtype.kind in "iu":  # A bound that the dtype cannot hold binds nothing.
        min = builtins.max(min, iinfo(x).min) if type(min) is int else min
        max = builtins.min(max, iinfo(x).max) if type(max) is int else max
    clipped = x if min is None else maximum(x, min)
    return astype(clipped if max is None else minimum(clipped, max), x.dtype, copy=min is None and max is None)
