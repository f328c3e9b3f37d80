"""Checking and normalising the key in `tensor[key]`.

The terms are NumPy's. A *basic* index contains only integers, slices, None and an ellipsis. An *advanced* index also
contains an array of integers or a boolean mask.

`normalise` checks a key against the tensor's shape and returns an `Index`. `compose` merges the indices of a view of a
view.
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

_MIN_SLICE_INTEGER = -WHOLE_AXIS  # The negation of a lower step would not fit in a C integer.


class AdvancedEntry(NamedTuple):
    """An entry that makes an index advanced.

    Attributes:
        tag: `ARRAY` for an array of integers, `MASK` for a boolean mask, or `EMPTY_ELLIPSIS` for an ellipsis that
            covers no axes. That is kept because separating two arrays changes the order of the result's axes.
        operand: The array or tensor, or None for `EMPTY_ELLIPSIS`.
    """

    tag: str
    operand: Any = None


class Index:
    """A checked index that covers every axis, in the form that an indexing op takes.

    Positions are operands, so indices that differ only in position share one op definition.
    `eagerly_core.ops.indexing` describes the encoding.

    Attributes:
        pattern: The op's `pattern` attribute.
        operands: The op's operands that follow the tensor.
        is_advanced: Whether the index contains an integer array or a mask.
        is_empty: Whether the index contains a slice of length 0.
        is_element: Whether the key had an integer for every axis, and nothing else.
    """

    __slots__ = ("_items", "is_advanced", "is_element", "is_empty", "operands", "pattern")

    def __init__(self) -> None:
        self._items: list[Any] = []  # These become `pattern` when the index is complete.
        self.pattern: Pattern = ()
        self.operands: list[Any] = []
        self.is_advanced = self.is_empty = self.is_element = False

    def _add_integer(self, position: int) -> None:
        self._items.append(())
        self.operands.append(position)

    def _add_range(self, start: int, length: int, step: int) -> None:
        self._items.append((length, step if length > 1 else 1))
        self.operands.append(start if length else 0)
        self.is_empty |= not length

    def _add_slice(self, entry: slice, axis: int, axis_length: int) -> None:
        """Add a slice of an axis. If the axis has an unknown length, the only slice allowed is `:`."""
        if entry.start is None and entry.stop is None and entry.step is None:
            self._add_range(0, WHOLE_AXIS if axis_length is UNKNOWN else axis_length, 1)
            return
        if axis_length is UNKNOWN:
            raise InvalidArgumentError(
                f"Axis {axis} has a length that depends on data, or is None in an input_signature, so a trace cannot "
                "slice it."
            )
        step = 1 if entry.step is None else _slice_integer(entry.step, entry)
        if step == 0:
            raise InvalidArgumentError("A slice's step cannot be 0.")
        # The bounds are clipped as `slice.indices` would clip them, which itself costs as much as the rest of the op.
        length = axis_length
        low, high = (0, length) if step > 0 else (-1, length - 1)
        start, stop = (low, high) if step > 0 else (high, low)
        if entry.start is not None:
            start = _slice_integer(entry.start, entry)
            start = max(start + length, low) if start < 0 else min(start, high)
        if entry.stop is not None:
            stop = _slice_integer(entry.stop, entry)
            stop = max(stop + length, low) if stop < 0 else min(stop, high)
        span = stop - start if step > 0 else start - stop
        self._add_range(start, (span - 1) // abs(step) + 1 if span > 0 else 0, step)

    def _add_advanced(self, entry: AdvancedEntry) -> None:
        self._items.append(entry.tag)
        if entry.tag != EMPTY_ELLIPSIS:
            self.operands.append(entry.operand)


def normalise(key: Any, shape: Shape) -> Index:
    """Check a key against a shape, and return it as an `Index`.

    Raises:
        OutOfRangeError: An integer is out of bounds, a mask has the wrong shape, or the key has too many entries.
        InvalidArgumentError: An entry has an unsupported type, or is a slice that cannot be applied.
    """
    index, entries = Index(), list(key) if isinstance(key, tuple) else [key]
    axes = integers = ellipses = 0
    for position in range(len(entries)):
        entry = entries[position] = _parse_entry(entries[position])
        axes += _count_axes(entry)
        integers += type(entry) is int
        ellipses += entry is ...
        if type(entry) is AdvancedEntry:
            index.is_advanced = True
    if ellipses > 1:
        raise OutOfRangeError("An index can have only one ellipsis.")
    if axes > len(shape):
        raise OutOfRangeError(f"The index has {axes} dimensions, but the tensor's shape is {shape}.")
    index.is_element = integers == len(entries) == len(shape)

    axis = 0
    for entry in entries:
        if type(entry) is slice:
            index._add_slice(entry, axis, shape[axis])
        elif type(entry) is int:
            index._add_integer(_checked_position(entry, axis, shape[axis]))
        elif entry is None:
            index._items.append(None)
        elif entry is not ...:
            for replacement in _check_advanced_entry(entry, axis, shape):
                index._add_advanced(replacement)
        elif axes == len(shape) and index.is_advanced:
            index._add_advanced(AdvancedEntry(EMPTY_ELLIPSIS))
        else:
            axis = _add_whole_axes(index, shape, axis, axis + len(shape) - axes)
        axis += _count_axes(entry)
    _add_whole_axes(index, shape, axis, len(shape))
    index.pattern = tuple(index._items)
    return index


def _add_whole_axes(index: Index, shape: Shape, first: int, end: int) -> int:
    """Add `:` for the axes from `first` up to `end`, and return `end`."""
    for axis in range(first, end):
        index._add_range(0, WHOLE_AXIS if shape[axis] is UNKNOWN else shape[axis], 1)
    return end


def compose(outer: Index, inner: Index) -> Index:
    """Return the single index that selects `x[outer][inner]`. Both indices must be basic and not empty."""
    composed: list[int | range | None] = []
    remaining = _basic_entries(inner)[::-1]
    for entry in _basic_entries(outer):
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
    index = Index()
    for entry in (*composed, *remaining):
        if entry is None:
            index._items.append(None)
        elif isinstance(entry, int):
            index._add_integer(entry)
        else:
            index._add_range(entry.start, len(entry), entry.step)
    index.pattern = tuple(index._items)
    return index


def _basic_entries(index: Index) -> list[int | range | None]:
    """Return the entries of a basic index as integers, ranges for slices, and None for new axes."""
    starts, entries = iter(index.operands), list[int | range | None]()
    item: Any
    for item in index.pattern:
        start: Any = None if item is None else next(starts)
        entries.append(range(start, start + item[0] * item[1], item[1]) if item else start)
    return entries


def _parse_entry(entry: Any) -> Any:
    """Convert one entry of a user's key to an int, a slice, None, an ellipsis or an `AdvancedEntry`."""
    if type(entry) is int or type(entry) is slice or entry is None or entry is ...:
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
    if type(entry) is int or type(entry) is slice:
        return 1
    if entry is None or entry is ...:
        return 0
    return len(entry.operand.shape) if entry.tag == MASK else 1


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
            _checked_position(int(extreme), axis, shape[axis])
    return [AdvancedEntry(entry.tag, HostArray(array))]


def _slice_integer(value: Any, entry: slice) -> int:
    """Return a slice's start, stop or step as an integer."""
    try:
        integer: int = value if type(value) is int else operator.index(value)
    except OverflowError as error:  # Compiled, `integer` is a C integer. No axis is longer than the largest of those.
        reraise_if_from_signal_handler(error)
        return WHOLE_AXIS if value > 0 else -WHOLE_AXIS
    except TypeError as error:
        reraise_if_from_signal_handler(error)
        raise InvalidTypeError(f"Cannot index with {entry}. A slice is made of integers.") from None
    return max(integer, _MIN_SLICE_INTEGER)


def _checked_position(position: int, axis: int, length: int) -> int:
    """Check an integer against an axis, and return it counted from the front. An unknown length checks nothing."""
    if length is UNKNOWN or 0 <= position < length:
        return position
    if not -length <= position < 0:
        raise OutOfRangeError(f"The index {position} is out of range for axis {axis}, of length {length}.")
    return position + length


class _BadIndexError(InvalidTypeError, IndexError):
    """An index has an unsupported dtype. This is a `TypeError`, and also an `IndexError` as in NumPy."""
