"""The kernels that are not just a NumPy function. None may change an operand, since results can share memory."""

import math
from typing import Any

import numpy as np

from eagerly_core.ops.indexing import Pattern, join
from eagerly_core.ops.specs import Array, Scalar, Shape


def full(value: Array | Scalar, *, shape: Shape, dtype: str) -> Array:
    return np.full(shape, np.asarray(value, dtype))


def full_like(x: Array, value: Array | Scalar, *, dtype: str) -> Array:
    return full(value, shape=x.shape, dtype=dtype)


def arange(start: float, stop: float, step: float, *, shape: Shape, dtype: str) -> Array:
    if (max(math.ceil((stop - start) / step), 0),) != shape:  # Checked first, since the shape is what was budgeted.
        raise ValueError(f"the range does not have the shape {shape}")
    return np.arange(start, stop, step, dtype=dtype)


def linspace(start: complex, stop: complex, *, shape: Shape, dtype: str, endpoint: bool) -> Array:
    return np.linspace(start, stop, *shape, endpoint=endpoint, dtype=dtype)  # type: ignore[call-overload,no-any-return]


def eye(*, shape: Shape, dtype: str, k: int) -> Array:
    return np.eye(shape[0], shape[1], k, dtype)


def astype(x: Array, *, dtype: str) -> Array:
    return x.astype(dtype, copy=False)


def reshape(x: Array, *, shape: Shape) -> Array:
    return x.reshape(shape)


def concat(*arrays: Array, axis: int | None) -> Array:
    return np.concatenate(arrays, axis)


def stack(*arrays: Array, axis: int) -> Array:
    return np.stack(arrays, axis)


def take(x: Array, indices: Array, *, axis: int) -> Any:
    if indices.dtype.kind not in "iu":
        raise TypeError("indices must be integers")
    return np.take(x, indices.astype(np.intp, copy=False), axis)


def getitem(x: Array, *starts: int, pattern: Pattern) -> Array:
    return x[join(pattern, starts)]


def setitem(x: Array, value: Array | Scalar, *starts: int, pattern: Pattern) -> Array:
    changed = np.array(x)
    changed[(*join(pattern, starts), ...)] = value
    return changed
