"""Dtypes, which are NumPy's, and casts."""

import builtins
import dataclasses
from typing import Any

import numpy as np

from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import as_tensor, is_on, placed, run_op
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.dtypes import promote
from eagerly_core.ops.specs import DTYPES, SCALAR_TYPES, DType, Spec, category, dtype_name, is_bfloat16

bool = DTYPES["bool"]
int8, int16, int32, int64 = (DTYPES[f"int{bits}"] for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DTYPES[f"uint{bits}"] for bits in (8, 16, 32, 64))
float16, float32, float64 = (DTYPES[f"float{bits}"] for bits in (16, 32, 64))
complex64, complex128 = DTYPES["complex64"], DTYPES["complex128"]

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


@dataclasses.dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's name for `smallest_normal`, which much code uses."""
        return self.smallest_normal


def astype(x: Tensor, dtype: DType, /, *, copy: builtins.bool = True, device: str | None = None) -> Tensor:
    """The tensor in another dtype. With `copy=False`, x itself if nothing is to change."""
    x, name = as_tensor(x), dtype_name(dtype)
    if x.dtype.kind == "c" and DTYPES[name].kind not in "cb":
        raise InvalidTypeError(f"Casting {x.dtype} to {name} would drop the imaginary part. Take xp.real first.")
    if not copy and x.dtype == DTYPES[name] and is_on(x, device):
        return x
    with placed(device):
        return run_op("identity", x) if x.dtype == DTYPES[name] else run_op("astype", x, dtype=name)


def can_cast(from_: DType | Tensor, to: DType, /) -> builtins.bool:
    """Whether promotion can lead from the one dtype to the other."""
    return result_type(from_, to) == _dtype_of(to)


def finfo(type: DType | Tensor, /) -> FloatInfo:
    """The limits of a floating dtype."""
    if category(dtype := _dtype_of(type)) not in "fc":
        raise InvalidTypeError(f"finfo takes a floating dtype, not {dtype}. Use iinfo for integers.")
    if is_bfloat16(dtype):
        largest = (2 - 2.0**-7) * 2.0**127
        return FloatInfo(16, 2.0**-7, largest, -largest, 2.0**-126, dtype)
    info = np.finfo(dtype)
    return FloatInfo(info.bits, float(info.eps), float(info.max), float(info.min), float(info.tiny), info.dtype)


def iinfo(type: DType | Tensor, /) -> "np.iinfo[Any]":
    """The limits of an integer dtype."""
    if category(dtype := _dtype_of(type)) not in "iu":
        raise InvalidTypeError(f"iinfo takes an integer dtype, not {dtype}. Use finfo for floats.")
    return np.iinfo(dtype)


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> builtins.bool:
    """Whether the dtype is of a kind, such as 'integral' or 'real floating', or of any in a tuple."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, option) for option in kind)
    if not isinstance(kind, str):
        return _unchecked_dtype(dtype) == _unchecked_dtype(kind)
    if kind not in _KINDS:
        raise InvalidArgumentError(f"kind is {kind!r}. Use a dtype, or one of {', '.join(map(repr, _KINDS))}.")
    return category(_unchecked_dtype(dtype)) in _KINDS[kind]


def result_type(*arrays_and_dtypes: Tensor | DType | complex) -> DType:
    """The dtype that these promote to."""
    return promote(
        [type(value) if type(value) in SCALAR_TYPES else Spec(_dtype_of(value), ()) for value in arrays_and_dtypes]
    )


def _dtype_of(value: Any) -> DType:
    return DTYPES[dtype_name(value.dtype if isinstance(value, Tensor | np.ndarray | np.generic) else value)]


def _unchecked_dtype(dtype: Any) -> DType:
    return DTYPES[dtype] if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
