"""From what stands between a tensor's brackets to an index that has been checked against its shape."""

import operator
from typing import Any, NamedTuple

import numpy as np

from eagerly.runtime.dispatch import TensorBase
from eagerly.runtime.handles import HostArray
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError
from eagerly_core.interrupts import reraise_interrupt
from eagerly_core.ops.indexing import ARRAY, GAP, MASK, WHOLE, Pattern, as_slice
from eagerly_core.ops.specs import UNKNOWN, Shape


class AdvancedEntry(NamedTuple):
    """An entry that makes an index advanced."""

    tag: str
    operand: Any = None


Index = tuple[Any, ...]
"""Integers and ranges, within bounds and not negative, None for each new axis, and pickers."""


def normalise(key: Any, shape: Shape) -> Index:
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
            index.append(entry and AdvancedEntry(GAP))
        elif type(entry) is AdvancedEntry:
            index += _check_advanced_entry(entry, axis, shape)
        else:
            index.append(_resolve_basic_entry(entry, axis, shape[axis]))
        axis += _count_axes(entry)
    return tuple(index)


def is_advanced(index: Index) -> bool:
    return AdvancedEntry in map(type, index)


def is_empty(index: Index) -> bool:
    return any(type(entry) is range and not entry for entry in index)


def compose(outer: Index, inner: Index) -> Index:
    """The index for `x[outer][inner]`, where both are basic and neither is empty."""
    composed: list[int | range | None] = []
    remaining = list(reversed(inner))
    for entry in outer:
        if isinstance(entry, int):
            composed.append(entry)
            continue
        while (inner_entry := remaining.pop()) is None:
            composed.append(None)
        if entry == range(WHOLE):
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
    """Into an attribute and operands."""
    pattern, operands = list[Any](), []
    for entry in index:
        if type(entry) is range:
            pattern.append((len(entry), entry.step if len(entry) > 1 else 1))
            operands.append(entry.start if entry else 0)
        elif entry is None:
            pattern.append(None)
        elif type(entry) is AdvancedEntry:
            pattern.append(entry.tag)
            operands += [] if entry.tag == GAP else [entry.operand]
        else:
            pattern.append(())
            operands.append(entry)
    return tuple(pattern), operands


def _parse_entry(entry: Any) -> Any:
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
    if type(entry) is AdvancedEntry and entry.tag == MASK:
        return len(entry.operand.shape)
    return 0 if entry is None or entry is ... else 1


def _check_advanced_entry(entry: AdvancedEntry, axis: int, shape: Shape) -> list[AdvancedEntry]:
    """What the client holds is checked now, and a mask of that kind gives a known shape."""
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
    if length is UNKNOWN:
        if isinstance(entry, slice) and entry != slice(None):
            raise InvalidArgumentError(f"Axis {axis} has a length that depends on data, so a trace cannot slice it.")
        return range(WHOLE) if isinstance(entry, slice) else entry
    try:
        return range(length)[entry]
    except IndexError as error:
        reraise_interrupt(error)
        raise OutOfRangeError(f"The index {entry} is out of range for axis {axis}, of length {length}.") from None
    except TypeError as error:
        reraise_interrupt(error)
        raise InvalidTypeError(f"Cannot index with {entry}. A slice is made of integers.") from None
    except ValueError as error:
        reraise_interrupt(error)
        raise InvalidArgumentError("A slice's step cannot be 0.") from None


class _BadIndexError(InvalidTypeError, IndexError):
    """NumPy's users expect an IndexError, and everybody else a TypeError."""
