"""An index as it travels: a pattern, which is an attribute, and its positions and arrays, which are operands.

So a loop over `x[i : i + 32]` defines one op, not one for each `i`.
"""

import sys
from collections.abc import Iterable
from typing import Any

ARRAY, MASK, GAP = "array", "mask", "..."
"""A gap is an ellipsis that stands for no axes, and yet parts two arrays."""

WHOLE = sys.maxsize
"""The length of a slice that takes all of an axis of unknown length."""

Pattern = tuple[tuple[int, int] | tuple[()] | str | None, ...]
"""For each entry of an index: a slice's length and step, nothing for an integer, a word above, or None."""


def join(pattern: Pattern, operands: Iterable[Any]) -> tuple[Any, ...]:
    """The index as NumPy takes it."""
    remaining, entries = iter(operands), list[Any]()
    for entry in pattern:
        if entry is None or entry == GAP:
            entries.append(entry and ...)
        else:
            entries.append(as_slice(next(remaining), *entry) if entry and isinstance(entry, tuple) else next(remaining))
    return tuple(entries)


def as_slice(start: int, length: int, step: int) -> slice:
    stop = start + length * step
    return slice(start, stop if stop >= 0 else None, step)
