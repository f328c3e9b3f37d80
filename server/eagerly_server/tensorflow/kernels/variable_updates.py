"""Kernels that add to a variable, and that read or update a part of one.

A sparse op takes time in proportion to the rows that it names. The exception is an update of a variable whose value a
reader still holds, for which `ResourceVariable.writable` first copies the whole array. Every kernel checks all of its
inputs before it writes, so an op that fails leaves the variable as it was.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import Array
from eagerly_server.tensorflow.kernels.table import implements
from eagerly_server.tensorflow.memory import reserve, reserve_bytes
from eagerly_server.tensorflow.variables import ResourceVariable

RowUpdate = Callable[[Array, Array, Array], None]
"""A function that changes the given rows of a contiguous matrix in place. It is given one row of values for each."""


def check_rows(rows: Array, row_count: int) -> None:
    """Raise InvalidArgumentError unless every index names one of this many rows."""
    for row in (rows.min(), rows.max()) if rows.size else ():
        if not 0 <= row < row_count:
            raise InvalidArgumentError(f"the index {row} is not in [0, {row_count})")


def distinct_batches(rows: Array) -> list[Array | slice]:
    """Split the positions in a vector of indices into batches, in each of which no index is repeated.

    Batch `n` has the `n`th occurrence of every index. So to update the batches in turn is to update the rows one by
    one.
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
    table = variable.read()
    batch_shape = table.shape[:batch_dims]
    if not 0 <= batch_dims < table.ndim or indices.shape[:batch_dims] != batch_shape:
        raise InvalidArgumentError(
            f"cannot gather from the shape {list(table.shape)} with indices of the shape {list(indices.shape)} and "
            f"batch_dims={batch_dims}"
        )
    shape = indices.shape + table.shape[batch_dims + 1 :]
    reserve(shape, table.dtype)
    check_rows(indices, table.shape[batch_dims])
    batches = np.indices((*batch_shape, 1), sparse=True)[:-1] if batch_dims else ()
    rows = indices.reshape(*batch_shape, math.prod(indices.shape[batch_dims:]))
    return table[(*batches, rows)].reshape(shape)  # `np.take` would copy the whole of a table that is not contiguous.


def _replace_rows(matrix: Array, rows: Array, values: Array) -> None:
    matrix[rows] = values


def _combine_rows(function: np.ufunc, matrix: Array, rows: Array, values: Array) -> None:
    # `ufunc.at` applies a repeated index each time. It is many times faster when all of its arguments have one axis.
    width = matrix.shape[1]
    elements = rows.astype(np.intp)[:, None] * width + np.arange(width)
    function.at(matrix.reshape(-1), elements.reshape(-1), values.reshape(-1))


def _divide_rows(matrix: Array, rows: Array, values: Array) -> None:
    if matrix.dtype.kind not in "iu":
        _combine_rows(np.divide, matrix, rows, values)
        return
    if not values.all():
        raise InvalidArgumentError("integers cannot be divided by zero")
    for batch in distinct_batches(rows):  # TensorFlow rounds towards zero, for which NumPy has no single function.
        dividends, divisors = matrix[rows[batch]], values[batch]
        matrix[rows[batch]] = (dividends - np.fmod(dividends, divisors)) // divisors


_ROW_UPDATES: dict[str, RowUpdate] = {
    "Update": _replace_rows,
    "Add": functools.partial(_combine_rows, np.add),
    "Sub": functools.partial(_combine_rows, np.subtract),
    "Mul": functools.partial(_combine_rows, np.multiply),
    "Div": _divide_rows,
    "Min": functools.partial(_combine_rows, np.minimum),
    "Max": functools.partial(_combine_rows, np.maximum),
}


def _update_rows(update: RowUpdate, variable: ResourceVariable, axis_count: int, rows: Array, values: Array) -> None:
    """Update a variable as a matrix whose rows are its first `axis_count` axes. The values may be one scalar."""
    variable.check_dtype(values)
    shape = variable.read().shape
    height, width = math.prod(shape[:axis_count]), math.prod(shape[axis_count:])
    if rows.size and width:
        reserve_bytes(rows.size * width * np.dtype(np.intp).itemsize)
        values = values.reshape(rows.size, width) if values.ndim else np.broadcast_to(values, (rows.size, width))
        update(variable.writable().reshape(height, width), rows.reshape(-1), values)


def _scatter(update: RowUpdate, variable: ResourceVariable, indices: Array, values: Array) -> None:
    shape = variable.read().shape
    if not shape or values.shape not in ((), indices.shape + shape[1:]):
        raise InvalidArgumentError(
            f"updates of the shape {list(values.shape)} do not fit indices of the shape {list(indices.shape)} and a "
            f"variable of the shape {list(shape)}"
        )
    check_rows(indices, shape[0])
    _update_rows(update, variable, 1, indices, values)


for _name, _update in _ROW_UPDATES.items():
    implements(f"ResourceScatter{_name}")(functools.partial(_scatter, _update))
