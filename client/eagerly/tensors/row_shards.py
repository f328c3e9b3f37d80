"""The layout of a sharded variable, and the gradient that a tape returns for one.

A *shard* is an ordinary variable that holds a contiguous range of a larger variable's rows. The public class,
`ShardedVariable`, is in `eagerly.devices.sharded`. This module has only the parts that the layers below it need.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from eagerly.runtime.dispatch import dispatch, resolve
from eagerly.runtime.handles import TensorMeta, meta_of
from eagerly.runtime.operations import COPY, operation
from eagerly.runtime.scopes import colocate_with, set_temporarily
from eagerly.runtime.state import CURRENT
from eagerly.tensors.tensor import Tensor, storage_of, tensor_meta
from eagerly_core.ops.specs import DTYPE_NAMES, SCALAR_TYPES, DType, Shape, Spec

V = TypeVar("V", bound=Tensor)  # This stands for `Variable`, whose module imports this one indirectly.

_CONCAT = operation("concat", colocated=True, axis=0)


class RowShards(Generic[V]):
    """Variables that together hold the rows of one array, in order. This is the base class of `ShardedVariable`."""

    _shards: tuple[V, ...]

    @property
    def shards(self) -> tuple[V, ...]:
        """The variables that hold the rows. Each has a contiguous range of rows, and they are in order."""
        return self._shards

    @property
    def shape(self) -> Shape:
        """The shape of the whole variable."""
        return (sum(len(shard) for shard in self._shards), *self._shards[0].shape[1:])

    @property
    def dtype(self) -> DType:
        """The data type of the elements, as a NumPy dtype."""
        return self._shards[0].dtype


class ShardedGradient(Tensor):
    """The gradient of a sharded variable, which is kept as one gradient for each shard, on that shard's device.

    Negating it, or multiplying or dividing it by a number, acts on each part. Any other op, even in place, first joins
    the parts into a dense tensor.
    """

    __slots__ = ("_parts", "_scope", "_variable")

    def __init__(self, variable: RowShards[Any], parts: Sequence[Tensor | None]) -> None:
        self._variable, self._parts = variable, list(parts)
        self._scope = CURRENT.get()

    def __mul__(self, other: Any) -> Tensor:
        return self._map(lambda part: part * other) if self._is_scale(other) else super().__mul__(other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Tensor:
        return self._map(lambda part: part / other) if self._is_scale(other) else super().__truediv__(other)

    def __neg__(self) -> Tensor:
        return self * -1

    @property
    def _handle(self) -> Any:
        """The handle of the dense value, on the first shard's device. Each access joins the parts again."""
        dtype, parts = DTYPE_NAMES[self.dtype], []
        with set_temporarily(CURRENT, self._scope if self._is_captured() else CURRENT.get()):
            for shard, part in zip(self._variable.shards, self._parts, strict=True):
                with on_device_of(shard):
                    dense = dispatch(operation("full", shape=shard.shape, dtype=dtype), 0) if part is None else part
                with on_device_of(self._variable.shards[0]):
                    parts.append(dispatch(COPY, dense))
            return dispatch(_CONCAT, *parts)

    @property
    def _meta(self) -> TensorMeta:
        dtype = next(part.dtype for part in self._parts if part is not None)
        device = None if self._scope.trace else tensor_meta(self._variable.shards[0]).device
        return meta_of(Spec(dtype, self._variable.shape), device)

    def _is_captured(self) -> bool:
        """Return whether a trace uses this tensor from outside. Capturing the parts would miss a later write."""
        return self._scope.trace is None and CURRENT.get().trace is not None

    def _is_scale(self, value: Any) -> bool:
        """Return whether multiplying or dividing by the value can be done part by part."""
        return (type(value) in SCALAR_TYPES or getattr(value, "shape", None) == ()) and not self._is_captured()

    def _map(self, transform: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a function that maps zeros to zeros to each part, on that part's device."""
        parts = []
        for shard, part in zip(self._variable.shards, self._parts, strict=True):
            with on_device_of(shard):
                parts.append(None if part is None else transform(part))
        return ShardedGradient(self._variable, parts)

    def _share_memory(self) -> None:
        return None

    def _write(self, value: Tensor) -> None:
        self._parts = [value[rows.start : rows.stop] for rows in row_ranges(self._variable)]


def row_ranges(variable: RowShards[Any]) -> list[range]:
    """Return the rows of the whole variable that each shard holds."""
    ends = itertools.accumulate(map(len, variable.shards), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def gradient_parts(value: Any, variable: RowShards[Any]) -> list[Tensor | None] | None:
    """Return the parts of a `ShardedGradient` that is split as `variable` is, or None for any other value."""
    if not isinstance(value, ShardedGradient) or value._is_captured():
        return None
    return list(value._parts) if row_ranges(value._variable) == row_ranges(variable) else None


def on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Return a context manager that places ops on the device of a tensor or a variable, even inside a trace."""
    return colocate_with(resolve(storage_of(tensor), CURRENT.get()))
