"""Functions that create tensors.

A tensor is created on `device` if that argument is given, else on the current scope's device, else locally.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from eagerly.runtime.dispatch import dispatch, holds_tensors
from eagerly.runtime.handles import HostArray
from eagerly.runtime.operations import COPY
from eagerly.runtime.state import CURRENT, ROOT
from eagerly.tensors import dlpack
from eagerly.tensors.tensor import Tensor
from eagerly.tensors.variable import Variable
from eagerly.xp.arguments import Integers, as_tensor, integer, integers, is_on, number, optional_device_scope, run_op
from eagerly.xp.dtypes import astype, float64
from eagerly.xp.manipulation import broadcast_to, reshape
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.kernels import range_length
from eagerly_core.ops.specs import DType, dtype_name


def asarray(obj: Any, /, *, dtype: DType | None = None, device: str | None = None, copy: bool | None = None) -> Tensor:
    """Convert an array, nested lists or a scalar to a tensor.

    The data is copied, so later changes to `obj` do not affect the tensor.

    ```python
    from eagerly import xp

    x = xp.asarray([[1, 2], [3, 4]], dtype=xp.float32)
    assert x.shape == (2, 2)
    ```

    Args:
        obj: A tensor, a NumPy array, a scalar, or nested lists of those.
        dtype: The dtype of the result. By default, it is inferred from `obj`.
        device: The name of the device that creates the tensor. By default, the current device scope decides.
        copy: True always returns a new tensor, and False raises if a copy is needed. With None, a tensor that already
            has the right dtype and device is returned unchanged, and a variable is read.

    Returns:
        A tensor with the values of `obj`.

    Raises:
        InvalidArgumentError: `obj` is not an array of booleans or numbers, or `copy` is False and a copy is needed.
    """
    if isinstance(obj, Tensor) and not copy and (dtype is None or obj.dtype == dtype) and is_on(obj, device):
        return obj.read() if isinstance(obj, Variable) and copy is None else obj
    if copy is False:
        raise InvalidArgumentError("This tensor cannot be made without a copy. Leave out copy=False.")
    with optional_device_scope(device):
        if not (isinstance(obj, Tensor) or holds_tensors(obj)):
            return Tensor(dispatch(COPY, HostArray(obj, None if dtype is None else dtype_name(dtype))))
        result = Tensor(dispatch(COPY, obj))
        return result if dtype is None else astype(result, dtype, copy=False)


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """Create a tensor from another library's array through the DLPack protocol.

    A local tensor shares the array's memory until the tensor is next written. On a remote device, or inside a traced
    function, the data is copied.

    Args:
        x: An object with a `__dlpack__` method, such as a NumPy array or a torch tensor.
        device: The name of the device that creates the tensor. By default, the current device scope decides.
        copy: True always copies, False never copies, and None shares memory where possible.

    Returns:
        A tensor with the values of `x`.

    Raises:
        AttributeError: `x` has no `__dlpack__` method.
        BufferError: The array cannot be imported, or `copy` is False and its memory cannot be shared.
    """
    if not hasattr(x, "__dlpack__"):
        raise _NoDLPackError(f"A {type(x).__name__} has no __dlpack__ method. Use xp.asarray.")
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    array = dlpack.from_producer(x, copy)
    scope = CURRENT.get()
    if not copy and scope.trace is None:
        shared = Tensor(dlpack.adopt(array))
        requested_device = device or str(scope.request) or None  # Outside a device scope, the request is empty.
        if is_on(shared, requested_device):
            return shared
    if copy is False:
        raise dlpack.CannotShareError("Only a local tensor, outside a trace, can share memory. Leave out copy=False.")
    return asarray(array, device=device)


def full(shape: Integers, fill_value: Any, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Create a tensor in which every element has the same value.

    Args:
        shape: The length of each axis, or one integer for a vector.
        fill_value: The value of every element.
        dtype: The dtype of the result. By default, it is inferred from `fill_value`.
        device: The name of the device that creates the tensor. By default, the current device scope decides.

    Returns:
        A new tensor of the given shape.
    """
    if dtype is None:
        dtype = fill_value.dtype if isinstance(fill_value, Tensor) else np.asarray(fill_value).dtype
    return create("full", integers(shape, "A length"), dtype, device, fill_value)


def zeros(shape: Integers, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Create a tensor filled with zeros.

    Args:
        shape: The length of each axis, or one integer for a vector.
        dtype: The dtype of the result. The default is `float64`.
        device: The name of the device that creates the tensor. By default, the current device scope decides.

    Returns:
        A new tensor of the given shape.
    """
    return full(shape, 0, dtype=float64 if dtype is None else dtype, device=device)


def ones(shape: Integers, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Create a tensor filled with ones.

    Args:
        shape: The length of each axis, or one integer for a vector.
        dtype: The dtype of the result. The default is `float64`.
        device: The name of the device that creates the tensor. By default, the current device scope decides.

    Returns:
        A new tensor of the given shape.
    """
    return full(shape, 1, dtype=float64 if dtype is None else dtype, device=device)


def empty(shape: Integers, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Create a tensor with unspecified values. It never exposes the earlier contents of its memory.

    Args:
        shape: The length of each axis, or one integer for a vector.
        dtype: The dtype of the result. The default is `float64`.
        device: The name of the device that creates the tensor. By default, the current device scope decides.

    Returns:
        A new tensor of the given shape.
    """
    return zeros(shape, dtype=dtype, device=device)


def full_like(x: Tensor, /, fill_value: Any, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Create a tensor with the shape of another, in which every element has the same value.

    Args:
        x: The tensor whose shape the result has.
        fill_value: The value of every element.
        dtype: The dtype of the result. The default is the dtype of `x`.
        device: The name of the device that creates the tensor. By default, the current device scope decides, and
            outside any scope the tensor is created on the device of `x`.

    Returns:
        A new tensor with the shape of `x`.
    """
    x = as_tensor(x)
    result_dtype = x.dtype if dtype is None else dtype
    has_no_device = device is None and CURRENT.get().request == ROOT.request  # No device scope is in effect either.
    # With `x` as an operand, the op runs where `x` is, and can use a shape that is unknown during tracing.
    if x.size is None or has_no_device:
        with optional_device_scope(device):
            return run_op("full_like", x, fill_value, dtype=dtype_name(result_dtype))
    return full(x.shape, fill_value, dtype=result_dtype, device=device)  # This avoids copying x to the device.


def zeros_like(x: Tensor, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Create a tensor of zeros with the shape of another tensor.

    Args:
        x: The tensor whose shape the result has.
        dtype: The dtype of the result. The default is the dtype of `x`.
        device: The name of the device that creates the tensor. By default, the current device scope decides, and
            outside any scope the tensor is created on the device of `x`.

    Returns:
        A new tensor with the shape of `x`.
    """
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Tensor, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Create a tensor of ones with the shape of another tensor.

    Args:
        x: The tensor whose shape the result has.
        dtype: The dtype of the result. The default is the dtype of `x`.
        device: The name of the device that creates the tensor. By default, the current device scope decides, and
            outside any scope the tensor is created on the device of `x`.

    Returns:
        A new tensor with the shape of `x`.
    """
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: Tensor, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Create a tensor of unspecified values with the shape of another tensor.

    Args:
        x: The tensor whose shape the result has.
        dtype: The dtype of the result. The default is the dtype of `x`.
        device: The name of the device that creates the tensor. By default, the current device scope decides, and
            outside any scope the tensor is created on the device of `x`.

    Returns:
        A new tensor with the shape of `x`.
    """
    return zeros_like(x, dtype=dtype, device=device)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Create a vector of values that are a fixed step apart.

    Args:
        start: The first value. If `stop` is omitted, this is the end of the range, and the range starts at 0.
        stop: The end of the range, which is excluded.
        step: The difference between consecutive values. It may be negative.
        dtype: The dtype of the result. The default is `int64` if all arguments are integers, and `float64` otherwise.
        device: The name of the device that creates the tensor. By default, the current device scope decides.

    Returns:
        A vector of `ceil((stop - start) / step)` values, or an empty vector if that number is negative.

    Raises:
        InvalidArgumentError: `step` is 0, or the range is not finite.
    """
    start, stop, step = map(number, (0, start, step) if stop is None else (start, stop, step))
    if step == 0 or not math.isfinite((stop - start) / step):
        raise InvalidArgumentError(f"There is no range from {start} to {stop} in steps of {step}.")
    length = range_length(start, stop, step)
    return create("arange", (length,), type(start + stop + step) if dtype is None else dtype, device, start, stop, step)


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Tensor:
    """Create a vector of a given number of evenly spaced values.

    Args:
        start: The first value.
        stop: The end of the interval.
        num: The number of values.
        dtype: The dtype of the result. The default is `float64`, or `complex128` if either end is complex.
        device: The name of the device that creates the tensor. By default, the current device scope decides.
        endpoint: Whether `stop` is included as the last value.

    Returns:
        A vector of length `num`.
    """
    start, stop = number(start), number(stop)
    result_dtype = type(start + stop + 0.0) if dtype is None else dtype
    return create("linspace", (integer(num, "num"),), result_dtype, device, start, stop, endpoint=bool(endpoint))


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Create a matrix with ones on one diagonal and zeros elsewhere.

    Args:
        n_rows: The number of rows.
        n_cols: The number of columns. The default is `n_rows`.
        k: The diagonal that holds the ones. 0 is the main diagonal, a positive number is above it, and a negative
            number is below it.
        dtype: The dtype of the result. The default is `float64`.
        device: The name of the device that creates the tensor. By default, the current device scope decides.

    Returns:
        A matrix of shape `(n_rows, n_cols)`.
    """
    shape = integers((n_rows, n_rows if n_cols is None else n_cols), "A length")
    return create("eye", shape, float64 if dtype is None else dtype, device, k=integer(k, "k"))


def meshgrid(*arrays: Tensor, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Create coordinate grids from coordinate vectors.

    Args:
        *arrays: One vector of coordinates for each axis of the grid.
        indexing: With `"ij"`, axis `i` of the grid corresponds to vector `i`. With `"xy"`, the first two axes are
            swapped.

    Returns:
        One tensor for each vector, which holds that coordinate at every point of the grid.
    """
    if indexing not in ("xy", "ij"):
        raise InvalidArgumentError(f"indexing is {indexing!r}. Use 'xy' or 'ij'.")
    vectors, axes = list(map(as_tensor, arrays)), list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [vectors[axis].size for axis in axes]
    return tuple(
        broadcast_to(reshape(vector, [vector.size if position == axis else 1 for position in range(len(axes))]), shape)
        for vector, axis in zip(vectors, axes, strict=True)
    )


def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """Keep the lower triangle of each matrix, and set the other elements to zero.

    Args:
        x: A matrix or a stack of matrices, of shape `(..., M, N)`.
        k: The highest diagonal to keep. 0 is the main diagonal, a positive number is above it, and a negative number is
            below it.

    Returns:
        A tensor with the shape of `x`.
    """
    return run_op("tril", x, k=integer(k, "k"))


def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """Keep the upper triangle of each matrix, and set the other elements to zero.

    Args:
        x: A matrix or a stack of matrices, of shape `(..., M, N)`.
        k: The lowest diagonal to keep. 0 is the main diagonal, a positive number is above it, and a negative number is
            below it.

    Returns:
        A tensor with the shape of `x`.
    """
    return run_op("triu", x, k=integer(k, "k"))


def create(
    name: str, shape: tuple[int, ...], dtype: Any, device: str | None, *operands: Any, **attributes: Any
) -> Tensor:
    """Issue the named op on `device`, for an op that takes its result's shape and dtype as attributes."""
    with optional_device_scope(device):
        return run_op(name, *operands, shape=shape, dtype=dtype_name(dtype), **attributes)


class _NoDLPackError(InvalidTypeError, AttributeError):
    """An object does not support DLPack. The array API standard requires an `AttributeError` for this."""
