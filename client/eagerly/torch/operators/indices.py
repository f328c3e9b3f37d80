"""Converts torch's lengths, indices and fill values to the forms that eagerly's ops take.

A length that depends on data is `UNKNOWN` in a tensor's shape, and is a tensor with no axes among the arguments.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.xp.manipulation import slice_along_axis
from eagerly_core.errors import UnimplementedError
from eagerly_core.ops.indexing import WHOLE_AXIS
from eagerly_core.ops.specs import UNKNOWN, DType, Shape


def static_shape(lengths: Sequence[Any]) -> tuple[int, ...]:
    """Return lengths as a tuple of integers, or raise `UnimplementedError` if one of them depends on data."""
    if any(length is UNKNOWN or isinstance(length, Tensor) for length in lengths):
        raise UnimplementedError("it needs a length that depends on data, which is unknown while the model is traced.")
    return tuple(lengths)


def along(dim: int, entry: Any) -> tuple[Any, ...]:
    """Return the index that applies `entry` to a non-negative axis, and takes all of the other axes."""
    return (*[slice(None)] * dim, entry)


def slice_key(x: Tensor, axis: int, start: Any, end: Any, step: int) -> slice | Tensor | None:
    """Return the index entry that selects `start:end:step` on an axis, or None if that is the whole axis.

    The entry is a mask if a bound or the axis's length depends on data, because a trace cannot slice there.
    """
    start = 0 if start is None else start
    end = WHOLE_AXIS if end is None else end
    length = x.shape[axis]
    if not isinstance(start, Tensor) and not isinstance(end, Tensor):
        if length is not UNKNOWN:
            return None if len(range(length)[start:end:step]) == length else slice(start, end, step)
        if (start, end, step) == (0, WHOLE_AXIS, 1):
            return None
    axis_positions = positions(x, axis)
    runtime_length = xp.sum(xp.ones_like(axis_positions))
    # A negative bound counts from the end. A bound may be a tensor, so the comparison is a factor and not an `if`.
    first, stop = (xp.maximum(bound + (bound < 0) * runtime_length, 0) for bound in (start, end))
    mask: Tensor = (axis_positions >= first) & (axis_positions < stop) & ((axis_positions - first) % step == 0)
    return mask


def positions(x: Tensor, axis: int) -> Tensor:
    """Return the vector 0, 1, 2, ... with the length of a non-negative axis, even if that depends on data."""
    if x.shape[axis] is not UNKNOWN:
        return xp.arange(x.shape[axis])
    # Only the shape of this reduction matters. It is a vector as long as the axis.
    one_per_position = xp.any(x, axis=tuple([other for other in range(x.ndim) if other != axis]))
    return xp.cumulative_sum(xp.ones_like(one_per_position, dtype=xp.int64)) - 1


def index_key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Return the NumPy index for torch's list of indices, in which None takes a whole axis and uint8 is a mask."""
    entries = [slice(None) if index is None else index for index in indices]
    return tuple([entry != 0 if isinstance(entry, Tensor) and entry.dtype == xp.uint8 else entry for entry in entries])


def without_wrapping(index: Tensor) -> Tensor:
    """Replace negative indices by one that is out of range, for an operator that does not count from the end."""
    return xp.where(index < 0, xp.iinfo(index.dtype).max, index)


def leading_part(x: Tensor, shape: Shape) -> Tensor:
    """Cut each axis of a tensor down to the length in `shape`. An axis whose length is unknown is left whole."""
    for axis, length in enumerate(shape):
        if UNKNOWN not in (length, x.shape[axis]) and length != x.shape[axis]:
            x = slice_along_axis(x, axis, slice(length))
    return x


def scalar_of(value: Any, dtype: DType) -> Any:
    """Convert a Python number as torch does when it stores one in this dtype. A tensor is cast to the dtype."""
    if isinstance(value, Tensor):
        return xp.astype(value, dtype, copy=False)
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(dtype).item()
