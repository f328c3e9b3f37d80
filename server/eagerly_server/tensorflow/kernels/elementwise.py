"""Kernels of the elementwise mathematical ops, of their gradients, and of the ops that check values.

`compute` runs an op of eagerly's own op table. A dtype's `kind` is "i" or "u" for integers, and "c" for complex
numbers. `reserve` and `reserve_bytes` allocate nothing. They check that an allocation would fit in the worker's
memory limit.
"""

import functools
import math
from typing import Any

import numpy as np

from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.ops.op import Kernel
from eagerly_core.ops.specs import Array, DType, category
from eagerly_server.tensorflow import variants
from eagerly_server.tensorflow.kernels.formulas import broadcasting, same_shapes, widening
from eagerly_server.tensorflow.kernels.table import compute, implements
from eagerly_server.tensorflow.memory import reserve, reserve_bytes
from eagerly_server.tensorflow.tensors import STRING

MAX_SUMMARY_ELEMENTS = 100
"""The message of a failed `Assert` shows at most this many elements of each tensor."""

_BOOL = np.dtype(bool)

# Each pair has TensorFlow's name of an op, and the name of the op in eagerly's table that has the same meaning.
_EQUIVALENTS = """
    Abs:abs ComplexAbs:abs Acos:acos Acosh:acosh Asin:asin Asinh:asinh Atan:atan Atanh:atanh Ceil:ceil Conj:conj Cos:cos
    Cosh:cosh Erf:erf Exp:exp Expm1:expm1 Floor:floor Imag:imag Invert:bitwise_invert Inv:reciprocal IsFinite:isfinite
    IsInf:isinf IsNan:isnan Log:log Log1p:log1p LogicalNot:logical_not Neg:negative Real:real Reciprocal:reciprocal
    Rint:round Round:round Sigmoid:sigmoid Sign:sign Sin:sin Sinh:sinh Sqrt:sqrt Square:square Tan:tan Tanh:tanh
    Atan2:atan2 BitwiseAnd:bitwise_and BitwiseOr:bitwise_or BitwiseXor:bitwise_xor LogicalAnd:logical_and
    LogicalOr:logical_or Maximum:maximum Minimum:minimum Mul:multiply NextAfter:nextafter Pow:pow Sub:subtract
    Greater:greater GreaterEqual:greater_equal Less:less LessEqual:less_equal
"""
_ORDERINGS = ("greater", "greater_equal", "less", "less_equal")


def _comparison(name: str, x: Array, y: Array) -> Any:
    """Apply one of NumPy's comparisons to numbers or to strings."""
    if x.dtype != STRING:
        return compute(name, x, y)
    reserve(np.broadcast(x, y).shape, _BOOL)
    return getattr(np, name)(x, y)


for _pair in _EQUIVALENTS.split():
    _tensorflow_name, _eagerly_name = _pair.split(":")
    implements(_tensorflow_name)(
        functools.partial(_comparison if _eagerly_name in _ORDERINGS else compute, _eagerly_name)
    )


def _equality(name: str) -> Kernel:
    """Return the kernel of `Equal` or `NotEqual`, which can treat tensors that do not broadcast as unequal."""

    def kernel(x: Array, y: Array, *, incompatible_shape_error: bool = True) -> Any:
        lengths = zip(reversed(x.shape), reversed(y.shape), strict=False)
        if not incompatible_shape_error and any(a != b and 1 not in (a, b) for a, b in lengths):
            return np.asarray(name == "not_equal")
        return _comparison(name, x, y)

    return kernel


implements("Equal")(_equality("equal"))
implements("NotEqual")(_equality("not_equal"))


@implements("Add", "AddV2")
def _add(x: Array, y: Array) -> Any:
    if x.dtype != STRING:
        return compute("add", x, y)
    size = np.broadcast(x, y).size
    repeated_bytes = sum(sum(map(len, side.flat)) * (size // max(side.size, 1)) for side in (x, y))
    reserve_bytes(size * STRING.itemsize + repeated_bytes)
    return np.asarray(np.add(x, y), STRING)


@implements("AddN")
def _add_all(*terms: Any) -> Any:
    return _add_arrays(*terms) if isinstance(terms[0], np.ndarray) else functools.reduce(variants.add, terms)


@same_shapes
def _add_arrays(*terms: Array) -> Any:
    return functools.reduce(np.add, terms)


def _checked_divisor(x: Array, y: Array) -> Array:
    """Return `y`, unless it would divide an integer of `x` by zero."""
    if y.dtype.kind in "iu" and x.size and not y.all():
        raise InvalidArgumentError("Integer division by zero")
    return y


@implements("RealDiv", "Div")
def _divide(x: Array, y: Array) -> Any:
    return _truncated_quotient(x, y) if x.dtype.kind in "iu" else compute("divide", x, y)


@implements("TruncateDiv")
@broadcasting
def _truncated_quotient(x: Array, y: Array) -> Any:
    return (x - np.fmod(x, _checked_divisor(x, y))) // y if x.dtype.kind in "iu" else np.trunc(x / y)


@implements("FloorDiv")
def _floored_quotient(x: Array, y: Array) -> Any:
    if x.dtype.kind in "iu":
        return compute("floor_divide", x, _checked_divisor(x, y))
    return compute("floor", compute("divide", x, y))  # NumPy's `1 // 0.1` is 9, and TensorFlow's is 10.


@implements("FloorMod")
def _floored_remainder(x: Array, y: Array) -> Any:
    return compute("remainder", x, _checked_divisor(x, y))


@implements("Mod", "TruncateMod")
@broadcasting
def _truncated_remainder(x: Array, y: Array) -> Any:
    return np.fmod(x, _checked_divisor(x, y))


def _shift(name: str, x: Array, y: Array) -> Any:
    """Shift bits. TensorFlow limits the distance to the width of the dtype."""
    return compute(name, x, np.clip(y, 0, 8 * y.itemsize - 1))


implements("LeftShift")(functools.partial(_shift, "bitwise_left_shift"))
implements("RightShift")(functools.partial(_shift, "bitwise_right_shift"))


def _per_element(function: Kernel) -> Kernel:
    """Return the kernel that applies a function of the `math` module, which NumPy lacks, to each element."""
    return lambda x: np.fromiter(map(function, x.flat), float, x.size).reshape(x.shape).astype(x.dtype)


def _log_gamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # The argument is a pole, or is huge.
        return math.inf


implements("Erfc")(_per_element(math.erfc))
implements("Lgamma")(_per_element(_log_gamma))
implements("Rsqrt")(widening(lambda x: np.reciprocal(np.sqrt(x))))
implements("Angle")(np.angle)

implements("DivNoNan")(broadcasting(lambda x, y: np.where(y == 0, 0, x / y)))
implements("MulNoNan")(broadcasting(lambda x, y: np.where(y == 0, 0, x * y)))
implements("Xdivy")(broadcasting(lambda x, y: np.where(x == 0, 0, x / y)))
implements("Xlogy")(broadcasting(lambda x, y: np.where(x == 0, 0, x * np.log(y))))
implements("Xlog1py")(broadcasting(lambda x, y: np.where(x == 0, 0, x * np.log1p(y))))

# A gradient op takes the result `y` of the forward op, and the gradient `dy` with respect to that result.
implements("TanhGrad")(same_shapes(lambda y, dy: dy * (1 - y * y)))
implements("SigmoidGrad")(same_shapes(lambda y, dy: dy * y * (1 - y)))
implements("SqrtGrad")(same_shapes(lambda y, dy: 0.5 * dy / y.conj()))
implements("RsqrtGrad")(same_shapes(lambda y, dy: -0.5 * (dy * y.conj()) * (y * y).conj()))
implements("ReciprocalGrad", "InvGrad")(same_shapes(lambda y, dy: -dy * (y * y).conj()))


@implements("SquaredDifference")
@broadcasting
def _squared_difference(x: Array, y: Array) -> Any:
    difference = x - y
    return difference * difference.conj()


@implements("Complex")
def _complex(real: Array, imaginary: Array) -> Array:
    shape = np.broadcast(real, imaginary).shape
    dtype = np.result_type(real, np.complex64)
    reserve(shape, dtype)
    result = np.empty(shape, dtype)
    result.real, result.imag = real, imaginary
    return result


@implements("Cast")
def _cast(x: Array, *, DstT: DType) -> Array:
    if x.dtype == DstT:
        return x
    if STRING in (x.dtype, DstT):
        raise UnimplementedError("Cast does not convert strings. Use tf.strings.to_number or tf.strings.as_string")
    reserve(x.shape, DstT)
    return (x.real if x.dtype.kind == "c" and DstT.kind != "c" else x).astype(DstT)


@implements("SelectV2")
def _select(condition: Array, if_true: Array, if_false: Array) -> Array:
    reserve(np.broadcast(condition, if_true, if_false).shape, if_true.dtype)
    return np.where(condition, if_true, if_false)


@implements("Select")
def _select_rows(condition: Array, if_true: Array, if_false: Array) -> Array:
    """Select without broadcasting. A scalar condition chooses a whole tensor, and a vector chooses its rows."""
    shape = if_true.shape
    if shape != if_false.shape or condition.shape not in ((), shape[:1], shape):
        raise InvalidArgumentError(f"a condition {condition.shape} cannot choose between {shape} and {if_false.shape}")
    return np.where(condition.reshape(condition.shape + (1,) * (len(shape) - condition.ndim)), if_true, if_false)


@implements("ClipByValue")
def _clip(x: Array, low: Array, high: Array) -> Any:
    if not {low.shape, high.shape} <= {(), x.shape}:
        raise InvalidArgumentError(f"each bound must be a scalar or have the shape {x.shape}")
    return compute("maximum", compute("minimum", x, high), low)


@implements("CheckNumerics", "CheckNumericsV2")
def _check_numerics(x: Array, *, message: str) -> Array:
    if category(x.dtype) == "f" and not np.isfinite(x).all():
        found = [name for name, test in (("Inf", np.isinf), ("NaN", np.isnan)) if test(x).any()]
        raise InvalidArgumentError(f"{message} : Tensor had {' and '.join(found)} values")
    return x


@implements("Assert")
def _assert(condition: Array, *data: Array, summarize: int = 3) -> None:
    if condition.ndim:
        raise InvalidArgumentError(f"the condition must be a scalar, but has the shape {condition.shape}")
    if not condition:
        raise InvalidArgumentError("assertion failed: " + " ".join(f"[{_summary(x, summarize)}]" for x in data))


def _summary(x: Array, count: int) -> str:
    """Return the first elements of a tensor as text. A negative count asks for as many as are allowed."""
    shown = x.flat[: count if 0 <= count < MAX_SUMMARY_ELEMENTS else MAX_SUMMARY_ELEMENTS].tolist()
    words = (item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in shown)
    return " ".join(words) + ("..." if len(shown) < x.size else "")
