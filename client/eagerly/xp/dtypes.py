"""Dtypes, which are NumPy's, and casts."""

import builtins
from typing import Any

import numpy as np

from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.operations import operation
from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import placed, tensor
from eagerly_core.errors import InvalidTypeError
from eagerly_core.ops.specs import DTYPES, DType, dtype_name

bool = DTYPES["bool"]
int8, int16, int32, int64 = (DTYPES[f"int{bits}"] for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DTYPES[f"uint{bits}"] for bits in (8, 16, 32, 64))
float16, float32, float64 = (DTYPES[f"float{bits}"] for bits in (16, 32, 64))
complex64, complex128 = DTYPES["complex64"], DTYPES["complex128"]


def astype(x: Tensor, dtype: DType, /, *, copy: builtins.bool = True, device: str | None = None) -> Tensor:
    """The tensor in another dtype. With `copy=False`, x itself if nothing is to change."""
    x, name = tensor(x), dtype_name(dtype)
    if x.dtype.kind == "c" and DTYPES[name].kind not in "cb":
        raise InvalidTypeError(f"Casting {x.dtype} to {name} would drop the imaginary part. Take xp.real first.")
    if not copy and x.dtype == name and (device is None or x.device == device):
        return x
    with placed(device):
        return Tensor(dispatch(operation("astype", dtype=name), x))


def can_cast(from_: DType | Tensor, to: DType, /) -> builtins.bool:
    """Whether promotion can lead from the one dtype to the other."""
    return np.can_cast(_dtype_of(from_), to)


def finfo(type: DType | Tensor, /) -> "np.finfo[Any]":
    """The limits of a floating dtype."""
    return np.finfo(_dtype_of(type))


def iinfo(type: DType | Tensor, /) -> "np.iinfo[Any]":
    """The limits of an integer dtype."""
    return np.iinfo(_dtype_of(type))


def isdtype(dtype: DType, kind: Any) -> builtins.bool:
    """Whether the dtype is of a kind, such as 'integral' or 'real floating', or of any in a tuple."""
    return np.isdtype(dtype, kind)


def result_type(*arrays_and_dtypes: Tensor | DType | complex) -> DType:
    """The dtype that these promote to."""
    return np.result_type(*map(_dtype_of, arrays_and_dtypes))


def _dtype_of(thing: Any) -> Any:
    return thing.dtype if isinstance(thing, Tensor) else thing
