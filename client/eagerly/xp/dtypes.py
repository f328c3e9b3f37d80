"""The dtypes, which are NumPy's dtype objects, and the functions that cast and inspect them."""

from __future__ import annotations

import builtins
import dataclasses
from typing import Any

import numpy as np

from eagerly.runtime import scopes
from eagerly.tensors.tensor import Tensor, apply
from eagerly.xp.arguments import as_tensor, is_on, operation_by, run_op
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.dtypes import promote
from eagerly_core.ops.specs import DTYPES, SCALAR_TYPES, DType, Spec, category, dtype_name, is_bfloat16

bool = DTYPES["bool"]
int8, int16, int32, int64 = (DTYPES[f"int{bits}"] for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DTYPES[f"uint{bits}"] for bits in (8, 16, 32, 64))
float16, float32, float64 = (DTYPES[f"float{bits}"] for bits in (16, 32, 64))
complex64, complex128 = DTYPES["complex64"], DTYPES["complex128"]

# The standard's dtype categories, each with the NumPy kind characters that it includes.
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}

_cast = operation_by("astype", "dtype")


@dataclasses.dataclass(frozen=True)
class FloatInfo:
    """The limits of a floating-point dtype, as `xp.finfo` returns them.

    Attributes:
        bits: The number of bits in one real value.
        eps: The difference between 1.0 and the next larger value.
        max: The largest finite value.
        min: The most negative finite value.
        smallest_normal: The smallest positive value that has full precision.
        dtype: The real dtype that these limits describe.
    """

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """The same value as `smallest_normal`, under NumPy's name."""
        return self.smallest_normal


def astype(x: Tensor, dtype: DType, /, *, copy: builtins.bool = True, device: str | None = None) -> Tensor:
    """Cast a tensor to another dtype.

    Args:
        x: The input tensor.
        dtype: The dtype of the result.
        copy: If False, return `x` itself when it already has the right dtype and device.
        device: The name of the device for the result. By default, the op is placed like any other.

    Returns:
        A tensor with the shape of `x` and the given dtype.

    Raises:
        TypeError: The cast would drop the imaginary part of a complex tensor.
    """
    x, name = as_tensor(x), dtype_name(dtype)
    source, target = x.dtype, DTYPES[name]
    if source.kind == "c" and target.kind not in "cb":
        raise InvalidTypeError(f"Casting {source} to {name} would drop the imaginary part. Take xp.real first.")
    if not copy and source == target and is_on(x, device):
        return x
    if device is not None:
        with scopes.device(device):
            cast = astype(x, dtype)
        return cast  # noqa: RET504  Compiled, a `return` inside the block would leak the tensor if an interrupt came.
    return run_op("identity", x) if source == target else apply(_cast(name), (x,))


def can_cast(from_: DType | Tensor, to: DType, /) -> builtins.bool:
    """Check whether the type promotion rules allow a cast.

    Args:
        from_: The source dtype, or a tensor of that dtype.
        to: The target dtype.

    Returns:
        True if promoting the two dtypes gives `to`.
    """
    return result_type(from_, to) == _dtype_of(to)


def finfo(type: DType | Tensor, /) -> FloatInfo:
    """Get the limits of a floating-point dtype.

    Args:
        type: A real or complex floating-point dtype, or a tensor of one. A complex dtype gives the limits of its real
            part.

    Returns:
        An object with the attributes `bits`, `eps`, `max`, `min`, `smallest_normal` and `dtype`.

    Raises:
        TypeError: The dtype is not a floating-point dtype.
    """
    if category(dtype := _dtype_of(type)) not in "fc":
        raise InvalidTypeError(f"finfo takes a floating dtype, not {dtype}. Use iinfo for integers.")
    if is_bfloat16(dtype):
        largest = (2 - 2.0**-7) * 2.0**127
        return FloatInfo(16, 2.0**-7, largest, -largest, 2.0**-126, dtype)
    info = np.finfo(dtype)
    return FloatInfo(info.bits, float(info.eps), float(info.max), float(info.min), float(info.tiny), info.dtype)


def iinfo(type: DType | Tensor, /) -> np.iinfo[Any]:
    """Get the limits of an integer dtype.

    Args:
        type: An integer dtype, or a tensor of one.

    Returns:
        An object with the attributes `bits`, `max`, `min` and `dtype`.

    Raises:
        TypeError: The dtype is not an integer dtype.
    """
    if category(dtype := _dtype_of(type)) not in "iu":
        raise InvalidTypeError(f"iinfo takes an integer dtype, not {dtype}. Use finfo for floats.")
    return np.iinfo(dtype)


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> builtins.bool:
    """Check whether a dtype belongs to a category of dtypes.

    Args:
        dtype: The dtype to check.
        kind: A dtype, a category, or a tuple of those. The categories are `"bool"`, `"signed integer"`, `"unsigned
            integer"`, `"integral"`, `"real floating"`, `"complex floating"` and `"numeric"`.

    Returns:
        True if `dtype` matches `kind`, or any entry of the tuple.

    Raises:
        InvalidArgumentError: `kind` names an unknown category.
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, option) for option in kind)
    if not isinstance(kind, str):
        return _unchecked_dtype(dtype) == _unchecked_dtype(kind)
    if kind not in _KINDS:
        raise InvalidArgumentError(f"kind is {kind!r}. Use a dtype, or one of {', '.join(map(repr, _KINDS))}.")
    return category(_unchecked_dtype(dtype)) in _KINDS[kind]


def result_type(*arrays_and_dtypes: Tensor | DType | complex) -> DType:
    """Find the dtype that results from promoting the arguments.

    Args:
        *arrays_and_dtypes: Tensors, dtypes and Python scalars.

    Returns:
        The promoted dtype.
    """
    return promote(
        [type(value) if type(value) in SCALAR_TYPES else Spec(_dtype_of(value), ()) for value in arrays_and_dtypes]
    )


def _dtype_of(value: Any) -> DType:
    """Return the supported dtype that a tensor, an array or a dtype-like value has, or raise if it is unsupported."""
    return DTYPES[dtype_name(value.dtype if isinstance(value, Tensor | np.ndarray | np.generic) else value)]


def _unchecked_dtype(dtype: Any) -> DType:
    """Convert a dtype-like value to a NumPy dtype, even to one that tensors do not support."""
    return DTYPES[dtype] if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
