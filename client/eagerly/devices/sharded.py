"""`ShardedVariable`, a variable whose rows are split over several devices.

Everything here is built from ordinary ops on the shards, so traces and tapes need no rules of their own. A lookup makes
one mask over the ids for each shard, sends each shard only its own ids, and writes the rows that come back into the
masked positions of the result. An update splits its ids and values with the same masks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Self

import numpy as np

from eagerly import xp
from eagerly.devices.parallel import ParallelDevice, map_components
from eagerly.runtime.dispatch import dispatch, holds_tensors
from eagerly.runtime.handles import CustomHandle, HostArray
from eagerly.runtime.operations import COPY
from eagerly.runtime.scopes import device, set_temporarily
from eagerly.runtime.state import CURRENT
from eagerly.tensors import indices
from eagerly.tensors.row_shards import RowShards, gradient_parts, on_device_of, row_ranges
from eagerly.tensors.sparse import SparseRows, sparse_parts
from eagerly.tensors.tensor import Tensor, stored_handle
from eagerly.tensors.variable import Variable
from eagerly.xp.arguments import run_op
from eagerly_core import errors
from eagerly_core.ops.specs import SCALAR_TYPES, UNKNOWN, Array
from eagerly_core.waiting import Deadline


class ShardedVariable(RowShards[Variable]):
    """A variable whose rows are split over several devices, such as an embedding table that is too large for one task.

    `table[ids]` looks rows up, `table[ids] = rows` replaces them, and `scatter_add` adds to them. Each of these sends a
    shard only its own ids and rows. An update is atomic on each shard, but not across shards. Gradient tapes,
    optimisers, `save` and `restore` treat the shards as one variable.

    It is not a tensor, so no op gathers the whole table by accident. Call `read` for that.

    Args:
        initial: The initial value, as a tensor, an array or nested lists. Or a function that takes the `range` of one
            shard's rows and returns their initial value. It is called in that shard's device scope, so the whole table
            never exists in one place.
        devices: One device for each shard. The shards' lengths differ by at most one row, and the longer come first.
        rows: The total number of rows. It is required if `initial` is a function.

    Raises:
        InvalidArgumentError: There are no devices or fewer rows than devices, a device is a custom device, or the
            initial values do not have the expected shapes.
        FailedPreconditionError: The constructor was called inside a traced function.

    Example:
        ```python
        devices = ["/device:CPU:0", "/device:CPU:0"]
        table = eg.ShardedVariable(lambda rows: xp.zeros((len(rows), 2)), devices, rows=1000)
        table.scatter_add([3, 900, 3], 1.0)
        assert table[[900, 3]].numpy().tolist() == [[1, 1], [2, 2]]
        ```
    """

    __array_ufunc__ = None  # NumPy's operators then raise a TypeError.

    def __init__(self, initial: Any, devices: Iterable[str], *, rows: int | None = None) -> None:
        scopes = [] if isinstance(devices, str) else [device(name) for name in devices]
        if not scopes:
            raise errors.InvalidArgumentError(
                f"A ShardedVariable takes a list of one or more devices, not {devices!r}."
            )
        if not callable(initial):
            initial = _as_array(initial)
            if not initial.shape or rows not in (None, initial.shape[0]):
                raise errors.InvalidArgumentError(
                    f"The initial value has the shape {initial.shape}, so it cannot be split into "
                    f"{'' if rows is None else f'{rows} '}rows."
                )
            rows = initial.shape[0]
        if not isinstance(rows, int | np.integer):
            raise errors.InvalidTypeError(
                f"A ShardedVariable that a function initialises needs rows=, the total number of rows, not {rows!r}."
            )
        if rows < len(scopes):
            raise errors.InvalidArgumentError(f"{rows} rows are too few for {len(scopes)} shards. Give fewer devices.")
        shards = []
        for scope, shard_rows in zip(scopes, _even_ranges(int(rows), len(scopes)), strict=True):
            value = None if callable(initial) else _slice_rows(initial, shard_rows)
            with scope:
                # A slice is a view, so without a copy it would keep the whole initial value alive.
                shards.append(Variable(initial(shard_rows) if value is None else xp.asarray(value, copy=True)))
            if shards[-1].shape[:1] != (len(shard_rows),):
                raise errors.InvalidArgumentError(
                    f"The initial value for the rows in {shard_rows} has the shape {shards[-1].shape}. Return "
                    f"{len(shard_rows)} rows."
                )
        self._shards = _checked_shards(shards)

    def __getitem__(self, ids: Any) -> Tensor:
        """Look rows up by an integer or an array of integers. The result's shape is that of `ids` and then of a row."""
        parallel = getattr(stored_handle(ids), "owner", None) if isinstance(ids, Tensor) else None
        if isinstance(parallel, ParallelDevice):
            components = parallel.unwrap(xp.asarray(ids))
            return parallel.wrap(map_components(parallel, lambda index: self[components[index]]))
        with _outside_custom_device():
            ids = self._checked_ids(ids)
            if not ids.shape:
                return self[ids[None]][0]
            rows = self._zero_rows(ids)
            for shard, mask, shard_ids in self._partition(ids):
                rows[mask] = _copy_to(shard[shard_ids], rows)
            return rows

    def __setitem__(self, ids: Any, values: Any) -> None:
        with _outside_custom_device():
            self._update_rows(Variable.__setitem__, ids, values)

    def scatter_add(self, indices: Any, values: Any) -> Self:
        """Add to some rows. The values for a repeated index are summed.

        Args:
            indices: The row numbers, as integers of any shape. A negative number counts from the end.
            values: The amounts to add. They must broadcast to the shape of `self[indices]`.

        Returns:
            This variable.
        """
        with _outside_custom_device():
            self._update_rows(Variable.scatter_add, indices, values)
        return self

    def assign(self, value: Any) -> Self:
        """Replace the value of every shard. The call returns without waiting for the assignments.

        Args:
            value: The new value. It must broadcast to the variable's shape.

        Returns:
            This variable.
        """
        for shard, part in zip(self._shards, _split_rows(self, value), strict=True):
            shard.assign(0 if part is None else part)
        return self

    def assign_add(self, value: Any) -> Self:
        """Add to the variable, as `variable += value` does.

        Args:
            value: The amount to add, such as a scaled gradient. It must broadcast to the variable's shape.

        Returns:
            This variable.
        """
        return self._accumulate(Variable.assign_add, value)

    def assign_sub(self, value: Any) -> Self:
        """Subtract from the variable, as `variable -= value` does.

        Args:
            value: The amount to subtract, such as a scaled gradient. It must broadcast to the variable's shape.

        Returns:
            This variable.
        """
        return self._accumulate(Variable.assign_sub, value)

    def read(self) -> Tensor:
        """Join the current values of all shards.

        Returns:
            One tensor, on the current scope's device or else on the first shard's. It must fit in that task's memory.
        """
        return xp.concat(self._shards)

    def numpy(self, timeout: float | None = None) -> Array:
        """Fetch every shard, and return the whole value.

        Args:
            timeout: Seconds to wait in total. With None, wait for as long as the shards' tasks are alive.

        Returns:
            A new NumPy array.

        Raises:
            DeadlineExceededError: A shard did not arrive in time.
        """
        deadline = Deadline(timeout)
        return np.concat([shard.numpy(timeout and max(deadline.remaining, 0.001)) for shard in self._shards])

    def __iadd__(self, other: Any) -> Self:
        return self.assign_add(other)

    def __isub__(self, other: Any) -> Self:
        return self.assign_sub(other)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise errors.InvalidTypeError(
            "A ShardedVariable is not one tensor. Look rows up with [ids], or gather it with .read() or .numpy()."
        )

    def __repr__(self) -> str:
        return f"<ShardedVariable of {len(self._shards)} shards, shape={self.shape}, dtype={self.dtype}>"

    def _accumulate(self, update: Callable[[Variable, Any], object], value: Any) -> Self:
        for shard, part in zip(self._shards, _split_rows(self, value), strict=True):
            if part is not None:
                update(shard, part)
        return self

    def _update_rows(self, update: Callable[[Variable, Any, Any], object], ids: Any, values: Any) -> None:
        """Call `update(shard, shard_ids, shard_values)` for each shard."""
        ids, values = self._checked_ids(ids), values if type(values) in SCALAR_TYPES else _as_array(values)
        ids = ids if ids.shape else ids[None]
        shape = (*ids.shape, *self.shape[1:])
        is_same_for_all_rows = len(getattr(values, "shape", ())) < len(self.shape)
        if not is_same_for_all_rows and values.shape != shape and UNKNOWN not in shape:
            values = xp.broadcast_to(values, shape)
        if not is_same_for_all_rows and isinstance(ids, Tensor):
            values = xp.asarray(values)
        for shard, mask, shard_ids in self._partition(ids):
            update(shard, shard_ids, _copy_to(values if is_same_for_all_rows else values[mask], shard))

    def _checked_ids(self, ids: Any) -> Any:
        """Return row numbers from 0 to `len(self) - 1`, as int64. They stay a NumPy array unless they are a tensor."""
        if isinstance(ids, tuple | slice) or ids is None or ids is ...:
            raise errors.InvalidTypeError(
                f"A ShardedVariable is indexed by row numbers alone, not by {ids!r}. Index the rows that it returns."
            )
        ids = _as_array(ids)
        if ids.dtype.kind not in "iu" and ids.size != 0:
            raise errors.InvalidTypeError(f"The row numbers of a ShardedVariable are integers, not {ids.dtype}.")
        if not isinstance(ids, Tensor):
            indices.normalise(ids if ids.size else 0, self.shape)  # This raises for a number that is out of range.
            return np.asarray(ids.astype(np.int64) % len(self))
        # Taking rows from a table with no columns moves no data, but fails for a number that is out of range. All the
        # shards' ids depend on that check, so a bad update changes no shard.
        with on_device_of(ids):
            check = xp.take(xp.empty((len(self), 0)), ids, axis=0)
            return xp.astype(run_op("after", ids, check), xp.int64) % len(self)

    def _partition(self, ids: Any) -> Iterator[tuple[Variable, Any, Any]]:
        """Yield each shard, the mask of the checked ids that it holds, and those ids counted from its own first row."""
        for shard, rows in zip(self._shards, row_ranges(self), strict=True):
            mask = (ids >= rows.start) & (ids < rows.stop)
            yield shard, mask, _copy_to(ids[mask] - rows.start, shard)

    def _zero_rows(self, ids: Any) -> Tensor:
        """Return a row of zeros for each id, on the device that the current scope or else the ids choose."""
        if not isinstance(ids, Tensor):
            return xp.zeros((*ids.shape, *self.shape[1:]), dtype=self.dtype)
        # Broadcasting against the ids works even if a trace does not know their shape.
        column = xp.zeros_like(ids, dtype=self.dtype)[(..., *[None] * (len(self.shape) - 1))]
        with on_device_of(column):
            return column + xp.zeros(self.shape[1:], dtype=self.dtype)


def from_shards(shards: Sequence[Variable]) -> ShardedVariable:
    """Group existing variables as the shards of one variable, without copying them."""
    sharded = ShardedVariable.__new__(ShardedVariable)
    sharded._shards = _checked_shards(shards)
    return sharded


def shard_gradients(sharded: ShardedVariable, gradient: Tensor | None) -> list[Tensor | None]:
    """Return each shard's part of a gradient, or None for a shard that has none.

    The parts of a sparse gradient are sparse, with each shard's own row numbers.
    """
    if gradient is None:
        return [None] * len(sharded.shards)
    if (shape := np.shape(gradient)) != sharded.shape:
        raise errors.InvalidArgumentError(f"A gradient of shape {shape} does not fit {sharded!r}.")
    return _split_rows(sharded, gradient)


def _split_rows(sharded: ShardedVariable, value: Any) -> list[Any]:
    """Return each shard's part of a value that broadcasts to the whole variable. None stands for zeros."""
    if (parts := gradient_parts(value, sharded)) is not None:
        return parts
    if isinstance(value, ShardedVariable) and row_ranges(value) == row_ranges(sharded):
        return list(value.shards)
    if isinstance(value, Tensor) and value.shape == sharded.shape and (sparse := sparse_parts(value)):
        ids, rows = sparse
        partition = sharded._partition(sharded._checked_ids(ids))
        return [SparseRows(shard_ids, _copy_to(rows[mask], shard), shard.shape) for shard, mask, shard_ids in partition]
    value = value if type(value) in SCALAR_TYPES else _as_array(value)
    shape: tuple[int, ...] = getattr(value, "shape", ())
    if len(shape) < len(sharded.shape) or shape[0] == 1:
        return [_copy_to(value, shard) for shard in sharded.shards]
    if len(shape) > len(sharded.shape) or shape[0] != len(sharded):
        raise errors.InvalidArgumentError(f"A value of shape {shape} does not broadcast to {sharded!r}.")
    pairs = zip(sharded.shards, row_ranges(sharded), strict=True)
    return [_copy_to(_slice_rows(value, rows), shard) for shard, rows in pairs]


def _as_array(value: Any) -> Any:
    """Return a tensor if the value has any, and otherwise a NumPy array, which the client can split without ops."""
    if isinstance(value, Tensor) or holds_tensors(value):
        return xp.asarray(value)
    return value if type(value) is np.ndarray else HostArray(value).array


def _copy_to(value: Any, destination: Tensor) -> Any:
    """Copy a tensor to another's device explicitly, as `placement="explicit"` requires. Other values need no copy."""
    if not isinstance(value, Tensor):
        return value
    with on_device_of(destination):
        return Tensor(dispatch(COPY, value))


def _outside_custom_device() -> AbstractContextManager[None]:
    """Leave the scope of a custom device, in which indexing a shard would copy all of it to that device."""
    return set_temporarily(CURRENT, CURRENT.get().without_custom_device)


def _slice_rows(value: Any, rows: range) -> Any:
    """Select rows of an array or a tensor where it is, so that only those rows are sent to their shard."""
    if not isinstance(value, Tensor):
        return value[rows.start : rows.stop]
    with on_device_of(value):
        return value[rows.start : rows.stop]


def _even_ranges(rows: int, count: int) -> list[range]:
    """Split `range(rows)` into `count` ranges, as `np.array_split` does."""
    length, extra = divmod(rows, count)
    ends = [index * length + min(index, extra) for index in range(count + 1)]
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def _checked_shards(shards: Sequence[Variable]) -> tuple[Variable, ...]:
    if any(type(stored_handle(shard)) is CustomHandle for shard in shards):
        raise errors.InvalidArgumentError("A shard cannot be on a custom device. Give the devices of tasks.")
    has_rows = all(shard.shape and shard.shape[0] for shard in shards)
    if not has_rows or len({(shard.dtype, shard.shape[1:]) for shard in shards}) != 1:
        described = ", ".join(f"{shard.dtype} {shard.shape}" for shard in shards)
        raise errors.InvalidArgumentError(
            f"Shards have one or more rows, all of one dtype and shape, and these are: {described or 'none'}."
        )
    return tuple(shards)
