"""Checking and normalising the key in `tensor[key]`.

The terms are NumPy's. A *basic* index contains only integers, slices, None and an ellipsis. An *advanced* index also
contains an array of integers or a boolean mask.

`normalise` checks a key against the tensor's shape and returns an `Index`. `compose` merges the indices of a view of a
view. `split` converts an index to the attribute and operands of an indexing op.
"""

import operator
from typing import Any, NamedTuple

import numpy as np

from eagerly.runtime.dispatch import TensorBase
from eagerly.runtime.handles import HostArray
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.indexing import ARRAY, EMPTY_ELLIPSIS, MASK, WHOLE_AXIS, Pattern, as_slice
from eagerly_core.ops.specs import UNKNOWN, Shape


class AdvancedEntry(NamedTuple):
    """An entry that makes an index advanced.

    Attributes:
        tag: `ARRAY` for an array of integers, `MASK` for a boolean mask, or `EMPTY_ELLIPSIS` for an ellipsis that
            covers no axes. That is kept because separating two arrays changes the order of the result's axes.
        operand: The array or tensor, or None for `EMPTY_ELLIPSIS`.
    """

    tag: str
    operand: Any = None


Index = tuple[Any, ...]
"""A normalised index. Each entry is an integer, a `range` for a slice, None for a new axis, or an `AdvancedEntry`."""


def normalise(key: Any, shape: Shape) -> Index:
    """Check a key against a shape, and return it as an `Index` that covers every axis.

    Raises:
        OutOfRangeError: An integer is out of bounds, a mask has the wrong shape, or the key has too many entries.
        InvalidArgumentError: An entry has an unsupported type, or is a slice that cannot be applied.
    """
    entries = [_parse_entry(entry) for entry in (key if isinstance(key, tuple) else [key])]
    ellipses = [position for position, entry in enumerate(entries) if entry is ...]
    if len(ellipses) > 1:
        raise OutOfRangeError("An index can have only one ellipsis.")
    unindexed_axes = len(shape) - sum(map(_count_axes, entries))
    if unindexed_axes < 0:
        raise OutOfRangeError(
            f"The index has {len(shape) - unindexed_axes} dimensions, but the tensor's shape is {shape}."
        )
    if not ellipses:
        entries += [slice(None)] * unindexed_axes
    elif unindexed_axes or not is_advanced(tuple(entries)):
        entries[ellipses[0] : ellipses[0] + 1] = [slice(None)] * unindexed_axes
    index, axis = list[Any](), 0
    for entry in entries:
        if entry is None or entry is ...:
            index.append(entry and AdvancedEntry(EMPTY_ELLIPSIS))
        elif type(entry) is AdvancedEntry:
            index += _check_advanced_entry(entry, axis, shape)
        else:
            index.append(_resolve_basic_entry(entry, axis, shape[axis]))
        axis += _count_axes(entry)
    return tuple(index)


def is_advanced(index: Index) -> bool:
    """Return whether the index contains an integer array or a mask."""
    return AdvancedEntry in map(type, index)


def is_empty(index: Index) -> bool:
    """Return whether the index contains a slice of length 0."""
    return any(type(entry) is range and not entry for entry in index)


def compose(outer: Index, inner: Index) -> Index:
    """Return the single index that selects `x[outer][inner]`. Both indices must be basic and not empty."""
    composed: list[int | range | None] = []
    remaining = list(reversed(inner))
    for entry in outer:
        if isinstance(entry, int):
            composed.append(entry)
            continue
        while (inner_entry := remaining.pop()) is None:
            composed.append(None)
        if entry == range(WHOLE_AXIS):
            composed.append(inner_entry)
        elif entry is not None:
            composed.append(
                entry[inner_entry]
                if isinstance(inner_entry, int)
                else entry[as_slice(inner_entry[0], len(inner_entry), inner_entry.step)]
            )
        elif isinstance(inner_entry, range):
            composed.append(None)
    return (*composed, *remaining)


def split(index: Index) -> tuple[Pattern, list[Any]]:
    """Split an index into an indexing op's `pattern` attribute and its operands.

    Positions are operands, so indices that differ only in position share one op definition.
    `eagerly_core.ops.indexing.join` is the inverse.
    """
    pattern, operands = list[Any](), []
    for entry in index:
        if type(entry) is range:
            pattern.append((len(entry), entry.step if len(entry) > 1 else 1))
            operands.append(entry.start if entry else 0)
        elif entry is None:
            pattern.append(None)
        elif type(entry) is AdvancedEntry:
            pattern.append(entry.tag)
            operands += [] if entry.tag == EMPTY_ELLIPSIS else [entry.operand]
        else:
            pattern.append(())
            operands.append(entry)
    return tuple(pattern), operands


def _parse_entry(entry: Any) -> Any:
    """Convert one entry of a user's key to an int, a slice, None, an ellipsis or an `AdvancedEntry`."""
    if entry is None or entry is ... or type(entry) in (int, slice):
        return entry
    if not isinstance(entry, TensorBase):
        if hasattr(entry, "__index__") and not isinstance(entry, bool | np.ndarray) and not np.ndim(entry):
            return operator.index(entry)
        entry = np.asarray(entry, np.int64 if isinstance(entry, list | tuple | range) and not np.size(entry) else None)
    if entry.dtype.kind not in "biu":
        raise _BadIndexError(
            f"Cannot index with values of the dtype {entry.dtype}. Use integers, slices, None, ..., and arrays of "
            "integers or booleans."
        )
    return AdvancedEntry(MASK if entry.dtype.kind == "b" else ARRAY, entry)


def _count_axes(entry: Any) -> int:
    """Return how many of the tensor's axes a parsed entry indexes. An ellipsis counts as 0."""
    if type(entry) is AdvancedEntry and entry.tag == MASK:
        return len(entry.operand.shape)
    return 0 if entry is None or entry is ... else 1


def _check_advanced_entry(entry: AdvancedEntry, axis: int, shape: Shape) -> list[AdvancedEntry]:
    """Check an array entry that starts at `axis`, and return the entries that replace it.

    The values of a NumPy array are available, so they are checked now, and a NumPy mask is converted to integer arrays,
    which makes the result's shape known. The values of a tensor are checked later, by the task.
    """
    array = entry.operand
    if entry.tag == MASK:
        lengths = shape[axis : axis + array.ndim]
        if any(
            length != mask_length and {length, mask_length}.isdisjoint([UNKNOWN]) and mask_length != 0
            for length, mask_length in zip(lengths, array.shape, strict=True)
        ):
            raise OutOfRangeError(f"A mask of shape {array.shape} does not fit the lengths {lengths} from axis {axis}.")
    if isinstance(array, TensorBase):
        return [entry]
    if entry.tag == MASK and array.ndim:
        return [AdvancedEntry(ARRAY, HostArray(positions)) for positions in np.nonzero(array)]
    if entry.tag == ARRAY and array.size:
        for extreme in (array.min(), array.max()):
            _resolve_basic_entry(int(extreme), axis, shape[axis])
    return [AdvancedEntry(entry.tag, HostArray(array))]


def _resolve_basic_entry(entry: int | slice, axis: int, length: int) -> int | range:
    """Check an integer or a slice against an axis, and return it as a non-negative integer or a range.

    If the axis has an unknown length, an integer is returned unchecked, and the only slice allowed is `:`.
    """
    if length is UNKNOWN:
        if isinstance(entry, slice) and entry != slice(None):
            raise InvalidArgumentError(f"Axis {axis} has a length that depends on data, so a trace cannot slice it.")
        return range(WHOLE_AXIS) if isinstance(entry, slice) else entry
    try:
        return range(length)[entry]
    except IndexError as error:
        reraise_if_from_signal_handler(error)
        raise OutOfRangeError(f"The index {entry} is out of range for axis {axis}, of length {length}.") from None
    except TypeError as error:
        reraise_if_from_signal_handler(error)
        raise InvalidTypeError(f"Cannot index with {entry}. A slice is made of integers.") from None
    except ValueError as error:
        reraise_if_from_signal_handler(error)
        raise InvalidArgumentError("A slice's step cannot be 0.") from None


class _BadIndexError(InvalidTypeError, IndexError):
    """An index has an unsupported dtype. This is a `TypeError`, and also an `IndexError` as in NumPy."""
