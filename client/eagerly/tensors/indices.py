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


class Picker(NamedTuple):
    """An entry that makes an index advanced."""

    word: str
    operand: Any = None


Index = tuple[Any, ...]
"""Integers and ranges, within bounds and not negative, None for each new axis, and pickers."""


def normalise(key: Any, shape: Shape) -> Index:
    entries = [_read(entry) for entry in (key if isinstance(key, tuple) else [key])]
    ellipses = [at for at, entry in enumerate(entries) if entry is ...]
    if len(ellipses) > 1:
        raise OutOfRangeError("An index can have only one ellipsis.")
    spare = len(shape) - sum(map(_count_axes, entries))
    if spare < 0:
        raise OutOfRangeError(f"The index has {len(shape) - spare} dimensions, but the tensor's shape is {shape}.")
    if not ellipses:
        entries += [slice(None)] * spare
    elif spare or not is_advanced(tuple(entries)):
        entries[ellipses[0] : ellipses[0] + 1] = [slice(None)] * spare
    index, axis = list[Any](), 0
    for entry in entries:
        if entry is None or entry is ...:
            index.append(entry and Picker(GAP))
        elif type(entry) is Picker:
            index += _checked_picker(entry, axis, shape)
        else:
            index.append(_within(entry, axis, shape[axis]))
        axis += _count_axes(entry)
    return tuple(index)


def is_advanced(index: Index) -> bool:
    return Picker in map(type, index)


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
        while (pick := remaining.pop()) is None:
            composed.append(None)
        if entry == range(WHOLE):
            composed.append(pick)
        elif entry is not None:
            composed.append(entry[pick] if isinstance(pick, int) else entry[as_slice(pick[0], len(pick), pick.step)])
        elif isinstance(pick, range):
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
        elif type(entry) is Picker:
            pattern.append(entry.word)
            operands += [] if entry.word == GAP else [entry.operand]
        else:
            pattern.append(())
            operands.append(entry)
    return tuple(pattern), operands


def _read(entry: Any) -> Any:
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
    return Picker(MASK if entry.dtype.kind == "b" else ARRAY, entry)


def _count_axes(entry: Any) -> int:
    if type(entry) is Picker and entry.word == MASK:
        return len(entry.operand.shape)
    return 0 if entry is None or entry is ... else 1


def _checked_picker(picker: Picker, axis: int, shape: Shape) -> list[Picker]:
    """What the client holds is checked now, and a mask of that kind gives a known shape."""
    array = picker.operand
    if picker.word == MASK:
        lengths = shape[axis : axis + array.ndim]
        if any(
            ours != theirs and {ours, theirs}.isdisjoint([UNKNOWN]) and theirs != 0
            for ours, theirs in zip(lengths, array.shape, strict=True)
        ):
            raise OutOfRangeError(f"A mask of shape {array.shape} does not fit the lengths {lengths} from axis {axis}.")
    if isinstance(array, TensorBase):
        return [picker]
    if picker.word == MASK and array.ndim:
        return [Picker(ARRAY, HostArray(positions)) for positions in np.nonzero(array)]
    if picker.word == ARRAY and array.size:
        for extreme in (array.min(), array.max()):
            _within(int(extreme), axis, shape[axis])
    return [Picker(picker.word, HostArray(array))]


def _within(entry: int | slice, axis: int, length: int) -> int | range:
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
