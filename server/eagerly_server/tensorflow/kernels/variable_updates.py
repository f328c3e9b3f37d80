"""Kernels that add to a variable, and that read or update a part of one.

A sparse op takes time in proportion to the rows that it names. The exception is an update of a variable whose value a
reader still holds, for which `ResourceVariable.writable` first copies the whole array. Every kernel checks all of its
inputs before it writes, so an op that fails leaves the variable as it was.

`reserve` allocates nothing. It checks that an array would fit in the worker's memory limit.
"""

import functools

import numpy as np

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import Array
from eagerly_server.tensorflow.indices import check_indices, gather, gather_nd, scatter, scatter_nd, strided_index
from eagerly_server.tensorflow.kernels.indexing import SCATTER_COMBINERS, refuse_ignoring
from eagerly_server.tensorflow.kernels.table import implements
from eagerly_server.tensorflow.memory import reserve
from eagerly_server.tensorflow.variables import ResourceVariable


def distinct_batches(rows: Array) -> list[Array | slice]:
    """Split the positions in a vector of indices into batches, in each of which no index is repeated.

    Batch `n` has the `n`th occurrence of every index. Updating the batches in order therefore has the same effect as
    updating the rows one by one.
    """
    order = np.argsort(rows, kind="stable")
    ordered = rows[order]
    if (ordered[1:] != ordered[:-1]).all():
        return [slice(None)]
    occurrences = np.arange(len(rows)) - np.searchsorted(ordered, ordered)
    return list(np.split(order[np.argsort(occurrences)], np.cumsum(np.bincount(occurrences))[:-1]))


@implements("AssignAddVariableOp")
def _assign_add(variable: ResourceVariable, value: Array) -> None:
    variable.check_matches(value)
    array = variable.writable()
    array += value


@implements("AssignSubVariableOp")
def _assign_subtract(variable: ResourceVariable, value: Array) -> None:
    variable.check_matches(value)
    array = variable.writable()
    array -= value


@implements("ResourceGather")
def _gather(variable: ResourceVariable, indices: Array, *, batch_dims: int = 0) -> Array:
    if batch_dims < 0:
        raise InvalidArgumentError(f"batch_dims must not be negative, but it is {batch_dims}")
    return gather(variable.read(), indices, axis=batch_dims, batch_dims=batch_dims)


@implements("ResourceGatherNd")
def _gather_nd(variable: ResourceVariable, indices: Array) -> Array:
    return gather_nd(variable.read(), indices)


def _scatter(combine: np.ufunc | None, variable: ResourceVariable, rows: Array, updates: Array) -> None:
    _check_scatter(variable, rows, updates)
    scatter(variable.writable(), rows, updates, combine)


@implements("ResourceScatterDiv")
def _scatter_divide(variable: ResourceVariable, rows: Array, updates: Array) -> None:
    if updates.dtype.kind not in "iu":
        _scatter(np.divide, variable, rows, updates)
        return
    _check_scatter(variable, rows, updates)
    if not updates.all():
        raise InvalidArgumentError("integers cannot be divided by zero")
    table = variable.writable()
    rows = rows.reshape(-1)
    divisors = (
        updates.reshape(len(rows), *table.shape[1:]) if updates.ndim else np.broadcast_to(updates, table[rows].shape)
    )
    for batch in distinct_batches(rows):  # TensorFlow rounds towards zero, for which NumPy has no single function.
        dividends = table[rows[batch]]
        table[rows[batch]] = (dividends - np.fmod(dividends, divisors[batch])) // divisors[batch]


def _check_scatter(variable: ResourceVariable, rows: Array, updates: Array) -> None:
    """Check that the updates have a slice for each row or are one scalar, and that the rows fit in memory."""
    variable.check_dtype(updates)
    shape = variable.read().shape
    if not shape or updates.shape not in ((), rows.shape + shape[1:]):
        raise InvalidArgumentError(
            f"updates of the shape {list(updates.shape)} do not fit indices of the shape {list(rows.shape)} and a "
            f"variable of the shape {list(shape)}"
        )
    check_indices(rows, shape[0])
    reserve(rows.shape + shape[1:], updates.dtype)


def _scatter_nd(
    combine: np.ufunc | None,
    variable: ResourceVariable,
    indices: Array,
    updates: Array,
    *,
    bad_indices_policy: str = "",
) -> None:
    refuse_ignoring(bad_indices_policy)
    variable.check_dtype(updates)
    scatter_nd(variable.writable(), indices, updates, combine)


implements("ResourceScatterMul")(functools.partial(_scatter, np.multiply))
for _name, _combine in SCATTER_COMBINERS.items():
    implements(f"ResourceScatter{_name}")(functools.partial(_scatter, _combine))
    implements(f"ResourceScatterNd{_name}")(functools.partial(_scatter_nd, _combine))


@implements("ResourceStridedSliceAssign")
def _assign_slice(
    variable: ResourceVariable,
    begin: Array,
    end: Array,
    strides: Array,
    value: Array,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> None:
    variable.check_dtype(value)
    index = strided_index(begin, end, strides, begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    shape = variable.read()[index].shape
    reserve(shape, value.dtype)  # A small value may be broadcast over a slice that is too large for the I/O thread.
    if 0 not in shape:
        variable.writable()[index] = value
