"""Lowerings of arithmetic, comparisons, logic and the elementary functions.

Most of these operators are one op, once their operands have the dtype that torch computes in. See `promotion.py`.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

import math
from collections.abc import Callable

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.promotion import Operand, accumulation_dtype, cast, cast_all, common_dtype, widen
from eagerly.torch.operators.table import Lowering, lowers
from eagerly.xp.arguments import run_op
from eagerly_core.ops.specs import DType, category

_FLOAT16 = xp.finfo(xp.float16)

# A general power takes NumPy many times longer than these products do. torch treats the same exponents specially.
_POWERS: dict[complex, Callable[[Tensor], Tensor]] = {
    1: lambda x: x,
    2: xp.square,
    3: lambda x: xp.square(widen(x)) * x,
    0.5: xp.sqrt,
    -0.5: lambda x: xp.reciprocal(xp.sqrt(widen(x))),
    -1: xp.reciprocal,
}


def _in_result_dtype(function: Callable[..., Tensor]) -> Lowering:
    """Return a lowering that converts all operands to the result's dtype, and applies the function to them."""

    def lowering(*operands: Operand, dtype: DType) -> Tensor:
        return function(*cast_all(dtype, *operands))

    return lowering


def _comparison(function: Callable[..., Tensor]) -> Lowering:
    """Return a lowering that converts two operands to their common dtype, and compares them with the function."""
    return lambda a, b: function(*cast_all(common_dtype(a, b), a, b))


def _overloads(name: str, overloads: str = "Tensor Scalar") -> list[str]:
    return [f"{name}.{overload}" for overload in overloads.split()]


_SAME_NAME = """
    acos acosh asin asinh atan atan2 atanh cos cosh exp expm1 hypot log log10 log1p log2 maximum minimum nextafter
    reciprocal sin sinh sqrt tan tanh
"""
_COMPARISONS = {
    "eq": xp.equal,
    "ne": xp.not_equal,
    "lt": xp.less,
    "le": xp.less_equal,
    "gt": xp.greater,
    "ge": xp.greater_equal,
}

for _name in _SAME_NAME.split():
    lowers(_name)(_in_result_dtype(getattr(xp, _name)))
for _name in ("abs", "isinf", "isnan", "logical_and", "logical_not", "logical_or", "logical_xor", "signbit"):
    lowers(_name)(getattr(xp, _name))
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor", "remainder"):
    lowers(*_overloads(_name, "Tensor Scalar Scalar_Tensor"))(_in_result_dtype(getattr(xp, _name)))
for _name, _alias in (("bitwise_left_shift", "__lshift__"), ("bitwise_right_shift", "__rshift__")):
    _names = [*_overloads(_name, "Tensor Tensor_Scalar Scalar_Tensor"), *_overloads(_alias)]
    lowers(*_names)(_in_result_dtype(getattr(xp, _name)))
for _name, _function in _COMPARISONS.items():
    lowers(*_overloads(_name))(_comparison(_function))

lowers("bitwise_not")(xp.bitwise_invert)
lowers("neg")(xp.negative)
lowers(*_overloads("copysign"))(_in_result_dtype(xp.copysign))
lowers("rsqrt")(_in_result_dtype(_POWERS[-0.5]))
lowers("exp2")(_in_result_dtype(lambda x: 2.0**x))
lowers("erf")(_in_result_dtype(lambda x: run_op("erf", x)))
lowers("erfc")(_in_result_dtype(lambda x: 2 * run_op("normal_cdf", widen(x) * -math.sqrt(2))))
lowers("fmax")(_in_result_dtype(lambda a, b: xp.where((a >= b) | xp.isnan(b), a, b)))
lowers("fmin")(_in_result_dtype(lambda a, b: xp.where((a <= b) | xp.isnan(b), a, b)))


@lowers("_to_copy")
def _to_dtype(x: Operand, *, dtype: DType) -> Operand:
    return cast_all(dtype, x)[0]


@lowers("where.self")
def _where(condition: Tensor, a: Operand, b: Operand, *, dtype: DType) -> Tensor:
    return xp.where(cast(condition, xp.bool), *cast_all(dtype, a, b))


def _arithmetic_operands(dtype: DType, *operands: Operand) -> list[Operand]:
    """Convert operands to the result's dtype, or to float32 if that is float16 and a number is outside its range."""
    numbers = [abs(operand) for operand in operands if not isinstance(operand, Tensor) and operand]
    if dtype == xp.float16 and not all(_FLOAT16.smallest_normal <= number <= _FLOAT16.max for number in numbers):
        return cast_all(xp.float32, *operands)
    return cast_all(dtype, *operands)


def scaled(x: Tensor, factor: Operand) -> Tensor:
    """Return `x * factor`, with no op if the factor is the number 1."""
    return x if not isinstance(factor, Tensor) and factor == 1 else xp.multiply(x, factor)


def _terms(a: Operand, b: Operand, alpha: Operand, dtype: DType) -> list[Operand]:
    """Return `a` and `alpha * b`, in the dtype in which they are added or subtracted."""
    if not isinstance(alpha, Tensor) and alpha == 1:
        return _arithmetic_operands(dtype, a, b)
    wide = accumulation_dtype(dtype)
    return cast_all(wide, a, cast(b, wide) * cast(alpha, wide))


@lowers(*_overloads("add"))
def _add(a: Operand, b: Operand, alpha: Operand, *, dtype: DType) -> Tensor:
    return xp.add(*_terms(a, b, alpha, dtype))


@lowers(*_overloads("sub"))
def _subtract(a: Operand, b: Operand, alpha: Operand, *, dtype: DType) -> Tensor:
    return xp.subtract(*_terms(a, b, alpha, dtype))


@lowers(*_overloads("mul"))
def _multiply(a: Operand, b: Operand, *, dtype: DType) -> Tensor:
    a, b = _arithmetic_operands(dtype, a, b)
    return scaled(a, b)


@lowers(*_overloads("div", "Tensor Scalar Tensor_mode Scalar_mode"))
def _divide(a: Operand, b: Operand, *, rounding_mode: str | None = None, dtype: DType) -> Tensor:
    a, b = _arithmetic_operands(dtype, a, b)
    if rounding_mode is None:
        return xp.divide(a, b)
    if rounding_mode == "floor":
        return xp.floor_divide(a, b)
    if category(dtype) == "f":
        return xp.trunc(a / b)
    # Without its remainder `a` divides exactly, so the floor division rounds towards zero.
    return xp.floor_divide(a - _fmod(a, b, dtype=dtype), b)


@lowers(*_overloads("fmod"))
def _fmod(a: Operand, b: Operand, *, dtype: DType) -> Tensor:
    """Return the remainder that has the sign of `a`. The op `remainder` gives the one that has the sign of `b`."""
    a, b = cast_all(dtype, a, b)
    if category(dtype) == "f":
        return xp.remainder(a, xp.copysign(b, a))
    remainder = a % b
    return xp.where((remainder != 0) & ((a < 0) != (b < 0)), remainder - b, remainder)


@lowers(*_overloads("pow", "Tensor_Tensor Tensor_Scalar Scalar"))
def _power(base: Operand, exponent: Operand, *, dtype: DType) -> Tensor:
    base, exponent = cast_all(dtype, base, exponent)
    if not isinstance(exponent, Tensor):
        return _POWERS[exponent](base) if exponent in _POWERS else xp.pow(base, exponent)
    if dtype.kind != "i":
        return xp.pow(base, exponent)
    # NumPy refuses a negative power of an integer. torch truncates it, which gives 0 unless the base is 1 or -1.
    is_negative = exponent < 0
    # For those two bases, only the parity of the exponent matters.
    power = xp.pow(base, xp.where(is_negative, exponent & 1, exponent))
    return xp.where(is_negative & (abs(base) != 1), 0, power)


def _rounding(function: Callable[[Tensor], Tensor]) -> Lowering:
    """Return a lowering that rounds floating-point numbers with the function, and leaves integers as they are."""
    return lambda x: function(x) if category(x.dtype) == "f" else x


for _name in ("ceil", "floor", "round", "trunc"):
    lowers(_name)(_rounding(getattr(xp, _name)))


@lowers("round.decimals")
def _round_to_decimals(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return xp.round(widen(x) * scale) / scale if decimals >= 0 else xp.round(widen(x) / scale) * scale


@lowers("sign")
def _sign(x: Tensor) -> Tensor:
    """Return the sign, which in torch is 0 for NaN."""
    if category(x.dtype) == "f":
        return xp.where(xp.isnan(x), 0, xp.sign(x))
    return x if x.dtype == xp.bool else xp.sign(x)


@lowers("clamp", "clamp.Tensor")
def _clamp(x: Tensor, low: Operand, high: Operand, *, dtype: DType) -> Tensor:
    """Limit `x` to a range. At a bound `x` gets the whole gradient, whereas `xp.clip` would give it half."""
    x = cast(x, dtype)
    for bound, is_beyond in ((low, xp.less), (high, xp.greater)):
        if bound is not None:
            limit = cast(bound, dtype)
            is_replaced = is_beyond(x, limit)
            if isinstance(limit, Tensor) or math.isnan(limit):  # A bound of NaN gives NaN.
                is_replaced = is_replaced | xp.isnan(limit)
            x = xp.where(is_replaced, limit, x)
    return x
