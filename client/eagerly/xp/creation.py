"""Functions that make tensors: on `device`, else in the current scope, else locally."""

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
from eagerly.xp.arguments import Integers, as_tensor, integer, integers, is_on, number, placed, run_op
from eagerly.xp.dtypes import astype, float64
from eagerly.xp.manipulation import broadcast_to, reshape
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.kernels import range_length
from eagerly_core.ops.specs import DType, dtype_name


def asarray(obj: Any, /, *, dtype: DType | None = None, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor from a snapshot of an array, nested lists or a scalar. A tensor that needs no change is returned."""
    if isinstance(obj, Tensor) and not copy and (dtype is None or obj.dtype == dtype) and is_on(obj, device):
        return obj.read() if isinstance(obj, Variable) and copy is None else obj
    if copy is False:
        raise InvalidArgumentError("This tensor cannot be made without a copy. Leave out copy=False.")
    with placed(device):
        if not (isinstance(obj, Tensor) or holds_tensors(obj)):
            return Tensor(dispatch(COPY, HostArray(obj, None if dtype is None else dtype_name(dtype))))
        result = Tensor(dispatch(COPY, obj))
        return result if dtype is None else astype(result, dtype, copy=False)


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor of another library's array. A local one shares its memory, until the tensor is next written."""
    if not hasattr(x, "__dlpack__"):
        raise _NoDLPackError(f"A {type(x).__name__} has no __dlpack__ method. Use xp.asarray.")
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    array = dlpack.from_producer(x, copy)
    scope = CURRENT.get()
    if not copy and scope.trace is None:
        shared = Tensor(dlpack.adopt(array))
        if is_on(shared, device or str(scope.request) or None):
            return shared
    if copy is False:
        raise dlpack.CannotShareError("Only a local tensor, outside a trace, can share memory. Leave out copy=False.")
    return asarray(array, device=device)


def full(shape: Integers, fill_value: Any, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """A tensor with one value throughout. The dtype defaults to the value's."""
    if dtype is None:
        dtype = fill_value.dtype if isinstance(fill_value, Tensor) else np.asarray(fill_value).dtype
    return create("full", integers(shape, "A length"), dtype, device, fill_value)


def zeros(shape: Integers, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype=float64 if dtype is None else dtype, device=device)


def ones(shape: Integers, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype=float64 if dtype is None else dtype, device=device)


def empty(shape: Integers, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """A tensor whose values are not to be relied on. It never shows what the memory held before."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(x: Tensor, /, fill_value: Any, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """`full`, with the shape of x and by default its dtype. Unless it is placed, it is made beside x."""
    x = as_tensor(x)
    result_dtype = x.dtype if dtype is None else dtype
    if x.size is None or (device is None and CURRENT.get().request == ROOT.request):
        with placed(device):
            return run_op("full_like", x, fill_value, dtype=dtype_name(result_dtype))
    return full(x.shape, fill_value, dtype=result_dtype, device=device)  # Which does not bring x to that device.


def zeros_like(x: Tensor, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """`full_like` with 0."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Tensor, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """`full_like` with 1."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: Tensor, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """`empty`, with the shape of x."""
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
    """Evenly spaced values from `start` up to, and without, `stop`. With one argument, from 0 up to it."""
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
    """`num` evenly spaced values from `start` to `stop`."""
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
    """A matrix with ones on the diagonal `k` places above the main one."""
    shape = integers((n_rows, n_rows if n_cols is None else n_cols), "A length")
    return create("eye", shape, float64 if dtype is None else dtype, device, k=integer(k, "k"))


def meshgrid(*arrays: Tensor, indexing: str = "xy") -> tuple[Tensor, ...]:
    """The coordinates of the grid that the vectors span. With 'xy', and not 'ij', the first two axes are swapped."""
    if indexing not in ("xy", "ij"):
        raise InvalidArgumentError(f"indexing is {indexing!r}. Use 'xy' or 'ij'.")
    vectors, axes = list(map(as_tensor, arrays)), list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [vectors[axis].size for axis in axes]
    return tuple(
        broadcast_to(reshape(vector, [vector.size if position == axis else 1 for position in range(len(axes))]), shape)
        for vector, axis in zip(vectors, axes, strict=True)
    )


def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros above the diagonal that is `k` places above the main one."""
    return run_op("tril", x, k=integer(k, "k"))


def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros below the diagonal that is `k` places above the main one."""
    return run_op("triu", x, k=integer(k, "k"))


def create(
    name: str, shape: tuple[int, ...], dtype: Any, device: str | None, *operands: Any, **attributes: Any
) -> Tensor:
    with placed(device):
        return run_op(name, *operands, shape=shape, dtype=dtype_name(dtype), **attributes)


class _NoDLPackError(InvalidTypeError, AttributeError):
    """The standard asks for an AttributeError."""
