"""The kernels of ops that are not simply a NumPy function.

A kernel is the function that computes an op. It takes the op's operands by position, and by keyword its attributes,
which are constants such as an axis. It must not modify an operand. The exceptions are the in-place kernels (`set_item`,
`add_at`, `reduce_at`, `fill`, `add_to` and `subtract_from`), which are called only on an array that nothing else
refers to.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from eagerly_core.ops.indexing import ARRAY, MASK, Pattern, join
from eagerly_core.ops.specs import DTYPE_NAMES, Array, Scalar, Shape, TupleValue


def full(value: Array | Scalar, *, shape: Shape, dtype: str) -> Array:
    """Return an array of the given shape that is filled with `value`."""
    return np.full(shape, np.asarray(value, dtype))


def full_like(x: Array, value: Array | Scalar, *, dtype: str) -> Array:
    """Return an array with the shape of `x` that is filled with `value`."""
    return full(value, shape=x.shape, dtype=dtype)


def arange(start: float, stop: float, step: float, *, shape: Shape, dtype: str) -> Array:
    """Return evenly spaced values from `start` up to `stop`. The range must have the shape that the client inferred."""
    # The worker checked its memory limit against `shape`, so a longer range could exceed that limit.
    if (range_length(start, stop, step),) != shape:
        raise ValueError(f"the range does not have the shape {shape}")
    if all(type(number) is int for number in (start, step)) and np.dtype(dtype).kind in "iu":
        # np.arange computes the length in floating point. Arithmetic modulo 2**64 is exact for every integer dtype.
        return (np.arange(shape[0], dtype=np.uint64) * (step % 2**64) + start % 2**64).astype(dtype)
    return np.arange(start, stop, step, dtype=None if dtype == "bfloat16" else dtype).astype(dtype, copy=False)


def range_length(start: float, stop: float, step: float) -> int:
    """Return the number of elements in a range. The result is exact for integers of any size."""
    are_integers = all(type(number) is int for number in (start, stop, step))
    return max(int(-((start - stop) // step)) if are_integers else math.ceil((stop - start) / step), 0)


def linspace(start: complex, stop: complex, *, shape: Shape, dtype: str, endpoint: bool) -> Any:
    """Return `shape[0]` evenly spaced values from `start` to `stop`."""
    # Adding 0.0 converts an integer to a float, and leaves a complex number complex.
    return np.linspace(start + 0.0, stop + 0.0, shape[0], endpoint=endpoint, dtype=dtype)


def eye(*, shape: Shape, dtype: str, k: int) -> Array:
    """Return a matrix with ones on the `k`th diagonal and zeros elsewhere."""
    return np.eye(shape[0], shape[1], k, dtype)


def copy(x: Array) -> Array:
    """Return a copy of `x` in row-major order."""
    return np.array(x, order="C")


def compact(x: Array) -> Array:
    """Return `x` in row-major order, copying it only if necessary. This is the in-place form of `copy`."""
    return np.asarray(x, order="C")


def stack(*arrays: Array, axis: int) -> Array:
    """Join arrays along a new axis."""
    return np.stack(arrays, axis)


def repeat(x: Array, repeats: Array | int, *, axis: int, length: int) -> Array:
    """Repeat each element along an axis. The counts must add up to `length`, which the client inferred."""
    counts = np.broadcast_to(repeats, x.shape[axis]).astype(np.intp)
    if counts.sum(dtype=float) != length:
        raise ValueError(f"the repeats do not add up to {length}")
    return np.repeat(x, counts, axis)


def take(x: Array, indices: Array, *, axis: int) -> Any:
    """Select elements along an axis, with indices of any integer dtype."""
    indices = np.asarray(indices).astype(np.intp, copy=False)
    if x.flags.c_contiguous:
        return np.take(x, indices, axis)
    # np.take would first copy all of x into row-major order.
    return x[(slice(None),) * normalize_axis_index(axis, x.ndim) + (indices,)]


def matmul(x: Array, y: Array) -> Any:
    """Return the matrix product. A stack of matrices times one matrix is computed as a single product.

    NumPy would call BLAS for each matrix in the stack, and BLAS would repack `y` every time.
    """
    if x.ndim <= 2 or y.ndim != 2:
        return np.matmul(x, y)
    rows = math.prod(x.shape[:-1])
    # The result owns its memory, unlike a reshaped product, so a later op can overwrite it.
    result = np.empty((*x.shape[:-1], y.shape[1]), np.promote_types(x.dtype, y.dtype))
    np.matmul(x.reshape(rows, x.shape[-1]), y, out=result.reshape(rows, y.shape[1]))
    return result


def mean(x: Any, *, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Any:
    """Return the arithmetic mean. For float32 and float64, this skips most of the overhead of `np.mean`."""
    if x.dtype.char not in "fd" or not x.size:
        return np.mean(x, axis, keepdims=keepdims)
    total: Any = x.sum(axis, keepdims=keepdims)
    total /= x.size // total.size
    return total


def sort(x: Array, *, axis: int, descending: bool) -> Array:
    """Return a copy of `x` that is sorted along an axis."""
    ordered = np.sort(x, axis)
    return np.flip(ordered, axis) if descending else ordered


def argsort(x: Array, *, axis: int, descending: bool) -> Any:
    """Return the indices that sort `x` along an axis. Equal elements keep their order in both directions."""
    if not descending:
        return np.argsort(x, axis, stable=True)
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)


def unique_values(x: Array) -> Array:
    """Return the distinct elements of `x`, in ascending order."""
    return np.unique(x, equal_nan=False)  # np.unique_values does not sort, and much code relies on the order.


def eig(x: Array) -> TupleValue:
    """Return eigenvalues and eigenvectors. Both are always complex, whereas NumPy's dtype depends on the values."""
    return TupleValue(result.astype(np.result_type(result, np.complex64)) for result in np.linalg.eig(x))


def eigvals(x: Array) -> Array:
    """Return eigenvalues. They are always complex, whereas NumPy's dtype depends on the values."""
    values = np.linalg.eigvals(x)
    return values.astype(np.result_type(values, np.complex64))


def pinv(x: Array, rtol: Array | float) -> Array:
    """Return the pseudo-inverse. The tolerance is an operand here, and a keyword argument in NumPy."""
    return np.linalg.pinv(x, rtol=rtol)


def returning_tuple_value(kernel: Callable[..., Any]) -> Callable[..., TupleValue]:
    """Wrap a function that returns several arrays, so that it returns them as one `TupleValue`."""
    return lambda *operands, **attributes: TupleValue(kernel(*operands, **attributes))


def get_tuple_item(results: TupleValue, *, at: int, **_: Any) -> Any:
    """Return the result at position `at` of an op that has several results."""
    return results[at]


def fetch_shape(value: Any, name_of: Callable[[Any], str] = DTYPE_NAMES.__getitem__, **_: Any) -> Array:
    """Return the dtype and shape of an array, or of each array in a `TupleValue`, as JSON in a uint8 array.

    The client runs this op to learn lengths that depend on data. `name_of` converts a backend's dtype to its name.
    """
    specs = [(name_of(array.dtype), tuple(array.shape)) for array in (value if type(value) is TupleValue else [value])]
    return np.frombuffer(json.dumps(specs).encode(), np.uint8)


def set_item(x: Array, value: Array | Scalar, *operands: Any, pattern: Pattern) -> Array:
    """Perform `x[index] = value` in place, and return `x`."""
    index = join(pattern, operands)
    # The final ellipsis makes an all-integer index select a 0-d view, into which an array value can be broadcast.
    x[index if ARRAY in pattern or MASK in pattern else (*index, ...)] = value
    return x


def add_at(x: Array, value: Array, *operands: Any, pattern: Pattern) -> Array:
    """Add `value` to `x[index]` in place, and return `x`. An element that is selected twice is added to twice."""
    np.add.at(x, join(pattern, operands), value)
    return x


def reduce_at(x: Array, value: Array, *operands: Any, pattern: Pattern, reduction: str) -> Array:
    """Do what `add_at` does, but with the reduction "max", "min" or "prod" in place of the sum."""
    {"max": np.maximum, "min": np.minimum, "prod": np.multiply}[reduction].at(x, join(pattern, operands), value)
    return x


def bitcast(x: Array, *, shape: Shape, dtype: str) -> Array:
    """Return a copy of the bytes of `x`, in row-major order, as an array of another dtype and shape."""
    return x.flatten().view(dtype).reshape(shape)


def first(x: Array, *_: Any) -> Array:
    """Return the first operand unchanged. Any other operands only make the op wait until they exist."""
    return x


def fill(x: Array, value: Array | Scalar) -> Array:
    """Overwrite all of `x` with `value` in place, and return `x`."""
    x[...] = value
    return x


def add_to(x: Array, value: Array | Scalar) -> Any:
    """Add `value` to `x` in place, and return `x`."""
    return np.add(x, value, out=x, casting="unsafe")


def subtract_from(x: Array, value: Array | Scalar) -> Any:
    """Subtract `value` from `x` in place, and return `x`."""
    return np.subtract(x, value, out=x, casting="unsafe")


def on_a_copy(in_place: Callable[..., Array]) -> Callable[..., Array]:
    """Turn an in-place kernel into a pure one, which applies it to a copy of the first operand."""
    return lambda x, *operands, **attributes: in_place(np.array(x), *operands, **attributes)
