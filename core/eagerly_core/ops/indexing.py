"""The encoding of an index, such as `x[i : i + 32, None]`, in an op.

An index is split in two. Its *pattern* says what type each entry has, and is an attribute of the op. The integers, the
starts of slices and the index arrays are operands. An op is defined once for each set of attributes, so a loop over
`x[i : i + 32]` defines one op, not one for each `i`.
"""

import sys
from collections.abc import Sequence
from typing import Any

ARRAY, MASK, EMPTY_ELLIPSIS = "array", "mask", "..."
"""The pattern entries for an integer array, a boolean array, and an ellipsis that covers no axes.

Such an ellipsis is kept because it separates two index arrays, which changes the order of the result's axes.
"""

WHOLE_AXIS = sys.maxsize
"""The length of a slice that takes all of an axis of unknown length."""

Pattern = tuple[tuple[int, int] | tuple[()] | str | None, ...]
"""One item for each index entry: `(length, step)` for a slice, `()` for an integer, None, or a constant above."""


def join(pattern: Pattern, operands: Sequence[Any]) -> tuple[Any, ...]:
    """Rebuild a NumPy index from a pattern and its operands."""
    entries: list[Any] = []
    used = 0
    item: Any
    for item in pattern:
        if type(item) is tuple and len(item):
            entries.append(as_slice(operands[used], item[0], item[1]))
        elif item is None or (type(item) is str and item == EMPTY_ELLIPSIS):
            entries.append(item and ...)
            continue
        else:
            entries.append(operands[used])
        used += 1
    return tuple(entries)


def as_slice(start: int, length: int, step: int) -> slice:
    """Return the slice that selects `length` elements, beginning at `start` and `step` apart."""
    if step == 1:
        return slice(start, start + length)
    stop = start + length * step
    return slice(start, stop if stop >= 0 else None, step)
