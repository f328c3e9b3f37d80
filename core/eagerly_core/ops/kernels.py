"""The kernels that are not just a NumPy function. None may change an operand, but for the in-place forms."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core.ops.indexing import ARRAY, MASK, Pattern, join
from eagerly_core.ops.specs import DTYPE_NAMES, Array, Scalar, Shape, TupleValue

MAX_VIEW_RATIO = 16


def full(value: Array | Scalar, *, shape: Shape, dtype: str) -> Array:
    return np.full(shape, np.asarray(value, dtype))


def full_like(x: Array, value: Array | Scalar, *, dtype: str) -> Array:
    return full(value, shape=x.shape, dtype=dtype)


def arange(start: float, stop: float, step: float, *, shape: Shape, dtype: str) -> Array:
    if (range_length(start, stop, step),) != shape:  # Checked first, since the shape is what was budgeted.
        raise ValueError(f"the range does not have the shape {shape}")
    if all(type(number) is int for number in (start, step)) and np.dtype(dtype).kind in "iu":
        # NumPy would work out the length in floating point. This wraps around and back, so it is exact.
        return (np.arange(shape[0], dtype=np.uint64) * (step % 2**64) + start % 2**64).astype(dtype)
    return np.arange(start, stop, step, dtype=None if dtype == "bfloat16" else dtype).astype(dtype, copy=False)


def range_length(start: float, stop: float, step: float) -> int:
    are_integers = all(type(number) is int for number in (start, stop, step))
    return max(int(-((start - stop) // step)) if are_integers else math.ceil((stop - start) / step), 0)


def linspace(start: complex, stop: complex, *, shape: Shape, dtype: str, endpoint: bool) -> Any:
    return np.linspace(start + 0.0, stop + 0.0, shape[0], endpoint=endpoint, dtype=dtype)


def eye(*, shape: Shape, dtype: str, k: int) -> Array:
    return np.eye(shape[0], shape[1], k, dtype)


def astype(x: Array, *, dtype: str) -> Array:
    return x.astype(dtype)


def copy(x: Array) -> Array:
    return np.array(x, order="C")


def compact(x: Array) -> Array:
    return np.asarray(x, order="C")


def reshape(x: Array, *, shape: Shape) -> Array:
    return x.reshape(shape)


def concat(*arrays: Array, axis: int | None) -> Array:
    return np.concatenate(arrays, axis)


def stack(*arrays: Array, axis: int) -> Array:
    return np.stack(arrays, axis)


def repeat(x: Array, repeats: Array | int, *, axis: int, length: int) -> Array:
    counts = np.broadcast_to(repeats, x.shape[axis]).astype(np.intp)
    if counts.sum(dtype=float) != length:
        raise ValueError(f"the repeats do not add up to {length}")
    return np.repeat(x, counts, axis)


def take(x: Array, indices: Array, *, axis: int) -> Any:
    return np.take(x, np.asarray(indices).astype(np.intp, copy=False), axis)


def sort(x: Array, *, axis: int, descending: bool) -> Array:
    ordered = np.sort(x, axis)
    return np.flip(ordered, axis) if descending else ordered


def argsort(x: Array, *, axis: int, descending: bool) -> Any:
    if not descending:
        return np.argsort(x, axis, stable=True)
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)


def unique_values(x: Array) -> Array:
    return np.unique(x, equal_nan=False)  # Sorted, unlike np.unique_values. Much code counts on it.


def eig(x: Array) -> TupleValue:
    return TupleValue(result.astype(np.result_type(result, np.complex64)) for result in np.linalg.eig(x))


def eigvals(x: Array) -> Array:
    values = np.linalg.eigvals(x)
    return values.astype(np.result_type(values, np.complex64))


def pinv(x: Array, rtol: Array | float) -> Array:
    return np.linalg.pinv(x, rtol=rtol)


def returning_tuple_value(kernel: Callable[..., Any]) -> Callable[..., TupleValue]:
    return lambda *operands, **attributes: TupleValue(kernel(*operands, **attributes))


def get_tuple_item(results: TupleValue, *, at: int, **_: Any) -> Any:
    return results[at]


def fetch_shape(value: Any, name_of: Callable[[Any], str] = DTYPE_NAMES.__getitem__, **_: Any) -> Array:
    """The dtype and shape of a value, or of each in a bundle, as the bytes of JSON."""
    specs = [(name_of(array.dtype), tuple(array.shape)) for array in (value if type(value) is TupleValue else [value])]
    return np.frombuffer(json.dumps(specs).encode(), np.uint8)


def getitem(x: Array, *operands: Any, pattern: Pattern) -> Any:
    selected = x[join(pattern, operands)]
    # A view would keep all of x alive, and stop it from being written in place.
    return selected.copy() if selected.size * MAX_VIEW_RATIO < x.size and selected.base is not None else selected


def set_item(x: Array, value: Array | Scalar, *operands: Any, pattern: Pattern) -> Array:
    index = join(pattern, operands)
    x[index if ARRAY in pattern or MASK in pattern else (*index, ...)] = value
    return x


def add_at(x: Array, value: Array, *operands: Any, pattern: Pattern) -> Array:
    np.add.at(x, join(pattern, operands), value)
    return x


def first(x: Array, *_: Any) -> Array:
    return x


def fill(x: Array, value: Array | Scalar) -> Array:
    x[...] = value
    return x


def add_to(x: Array, value: Array | Scalar) -> Any:
    return np.add(x, value, out=x, casting="unsafe")


def subtract_from(x: Array, value: Array | Scalar) -> Any:
    return np.subtract(x, value, out=x, casting="unsafe")


def on_a_copy(in_place: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, *operands, **attributes: in_place(np.array(x), *operands, **attributes)
