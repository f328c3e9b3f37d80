"""Functions that make tensors: on `device`, else in the current scope, else locally."""

import math
from typing import Any

import numpy as np

from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.handles import Snapshot
from eagerly.runtime.operations import COPY, operation
from eagerly.runtime.scopes import CURRENT, ROOT
from eagerly.tensors.tensor import Tensor
from eagerly.tensors.variable import Variable
from eagerly.xp.arguments import Integers, integer, integers, placed, tensor
from eagerly.xp.dtypes import astype, float64
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import DType, dtype_name


def asarray(obj: Any, /, *, dtype: DType | None = None, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor from a snapshot of an array, nested lists or a scalar. A tensor that needs no change is returned."""
    if isinstance(obj, Tensor):
        fits = (dtype is None or obj.dtype == dtype) and (device is None or obj.device == device)
        if fits and not copy:
            return obj.read() if isinstance(obj, Variable) else obj
    if copy is False:
        raise InvalidArgumentError("This tensor cannot be made without a copy. Leave out copy=False.")
    with placed(device):
        if not isinstance(obj, Tensor):
            return Tensor(dispatch(COPY, Snapshot(obj, None if dtype is None else dtype_name(dtype))))
        moved = Tensor(dispatch(COPY, obj))
        return moved if dtype is None else astype(moved, dtype, copy=False)


def full(shape: Integers, fill_value: Any, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """A tensor with one value throughout. The dtype defaults to the value's."""
    if dtype is None:
        dtype = fill_value.dtype if isinstance(fill_value, Tensor) else np.asarray(fill_value).dtype
    return _create("full", integers(shape, "A length"), dtype, device, fill_value)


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
    x = tensor(x)
    like = operation("full_like", dtype=dtype_name(x.dtype if dtype is None else dtype))
    if device is None and CURRENT.get().request == ROOT.request:
        return Tensor(dispatch(like, x, fill_value))
    return full(x.shape, fill_value, dtype=like.attributes["dtype"], device=device)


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
    start, stop, step = map(_number, (0, start, step) if stop is None else (start, stop, step))
    if step == 0 or not math.isfinite((stop - start) / step):
        raise InvalidArgumentError(f"There is no range from {start} to {stop} in steps of {step}.")
    length = max(math.ceil((stop - start) / step), 0)
    return _create(
        "arange", (length,), type(start + stop + step) if dtype is None else dtype, device, start, stop, step
    )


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
    start, stop = _number(start), _number(stop)
    chosen = type(start + stop + 0.0) if dtype is None else dtype
    return _create("linspace", (integer(num, "num"),), chosen, device, start, stop, endpoint=bool(endpoint))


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
    return _create("eye", shape, float64 if dtype is None else dtype, device, k=integer(k, "k"))


def _create(name: str, shape: tuple[int, ...], dtype: Any, device: str | None, *operands: Any, **more: Any) -> Tensor:
    with placed(device):
        return Tensor(dispatch(operation(name, shape=shape, dtype=dtype_name(dtype), **more), *operands))


def _number(value: Any) -> Any:
    return value if type(value) in (int, float, complex) else np.asarray(value).item()
