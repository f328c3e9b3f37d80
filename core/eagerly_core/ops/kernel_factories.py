"""The kernels of everyday ops that have attributes, written so that a call costs little more than NumPy's own work.

Passing attributes by keyword on every call would double the time of a small op. So each function here takes the
attributes once, when a task defines the op, and returns a function of the operands alone.
"""

from operator import methodcaller
from typing import Any

import numpy as np

from eagerly_core.ops import indexing
from eagerly_core.ops.op import Kernel, KernelFactory
from eagerly_core.ops.specs import DTYPES, Array, Shape, dtype_name

MAX_VIEW_RATIO = 16
"""A selection is copied, and not returned as a view, if its source has more than this many times its elements."""

Axes = int | tuple[int, ...] | None


@KernelFactory
def astype(*, dtype: str) -> Kernel:
    """Copy an array into another dtype."""
    return methodcaller("astype", DTYPES[dtype_name(dtype)])


@KernelFactory
def reshape(*, shape: Shape) -> Kernel:
    """Give an array's elements a new shape."""
    return methodcaller("reshape", shape)


@KernelFactory
def permute_dims(*, axes: tuple[int, ...] | None = None) -> Kernel:
    """Reorder an array's axes."""
    return methodcaller("transpose", axes)


@KernelFactory
def concat(*, axis: int | None) -> Kernel:
    """Join arrays along an existing axis, or flatten and join them if `axis` is None."""
    concatenate = np.concatenate
    return lambda *arrays: concatenate(arrays, axis)


@KernelFactory
def getitem(*, pattern: indexing.Pattern) -> Kernel:
    """Compute `x[index]`, for the index that the pattern and the further operands encode."""

    def select(x: Array, *operands: Any) -> Any:
        selected = x[indexing.join(pattern, operands)]
        # A view would keep all of x alive, and stop it from being written in place.
        is_small_view = selected.size * MAX_VIEW_RATIO < x.size and selected.base is not None
        return selected.copy() if is_small_view else selected

    return select


def reduction(ufunc: np.ufunc, default_dtype: type | None = None) -> KernelFactory:
    """Return the kernel that reduces with a ufunc. That is what `np.sum` and its relatives do after their checks."""

    def bind(*, axis: Axes = None, keepdims: bool = False, dtype: str | None = None) -> Kernel:
        reduce: Kernel = ufunc.reduce
        accumulator = dtype or default_dtype
        return lambda x: reduce(x, axis, accumulator, None, keepdims)

    return KernelFactory(bind)
