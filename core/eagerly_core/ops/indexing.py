"""Basic indices: integers, slices, None and the ellipsis.

An index travels as a pattern, which is an attribute, and its starting positions, which are scalar operands. So
a loop over `x[i : i + 32]` defines one op, not one for each `i`.
"""

import operator
from collections.abc import Iterable
from typing import Any

from eagerly_core.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError
from eagerly_core.ops.specs import Shape

Index = tuple[int | range | None, ...]
"""An entry for each axis, within bounds and not negative, with None for each new axis."""

Pattern = tuple[tuple[int, int] | tuple[()] | None, ...]
"""For each entry of an Index: a range's length and step, nothing for an integer, or None."""


def normalise(key: Any, shape: Shape) -> Index:
    entries = list(key) if isinstance(key, tuple) else [key]
    ellipses = [at for at, entry in enumerate(entries) if entry is ...]
    if len(ellipses) > 1:
        raise OutOfRangeError("An index can have only one ellipsis.")
    spare = len(shape) - sum(entry is not None for entry in entries) + len(ellipses)
    if spare < 0:
        raise OutOfRangeError(f"The index has {len(shape) - spare} dimensions, but the tensor's shape is {shape}.")
    at = ellipses[0] if ellipses else len(entries)
    entries[at : at + 1] = [slice(None)] * spare
    axes = iter(enumerate(shape))
    return tuple([None if entry is None else _within(entry, *next(axes)) for entry in entries])


def compose(outer: Index, inner: Index) -> Index:
    """The index for `x[outer][inner]`, which must not be empty."""
    composed: list[int | range | None] = []
    remaining = list(reversed(inner))
    for entry in outer:
        if isinstance(entry, int):
            composed.append(entry)
            continue
        while (pick := remaining.pop()) is None:
            composed.append(None)
        if entry is not None:
            composed.append(entry[pick] if isinstance(pick, int) else entry[_slice(pick[0], len(pick), pick.step)])
        elif isinstance(pick, range):
            composed.append(None)
    return (*composed, *remaining)


def split(index: Index) -> tuple[Pattern, list[int]]:
    pattern: list[tuple[int, int] | tuple[()] | None] = []
    starts = []
    for entry in index:
        if isinstance(entry, range):
            pattern.append((len(entry), entry.step if len(entry) > 1 else 1))
            starts.append(entry.start if entry else 0)
        elif entry is None:
            pattern.append(None)
        else:
            pattern.append(())
            starts.append(entry)
    return tuple(pattern), starts


def join(pattern: Pattern, starts: Iterable[int]) -> tuple[int | slice | None, ...]:
    """The index as NumPy takes it."""
    rest = iter(starts)
    return tuple([None if it is None else _slice(next(rest), *it) if it else next(rest) for it in pattern])


def selected_shape(pattern: Pattern) -> Shape:
    return tuple(entry[0] if entry else 1 for entry in pattern if entry != ())


def _slice(start: int, length: int, step: int) -> slice:
    stop = start + length * step
    return slice(start, stop if stop >= 0 else None, step)


def _within(entry: Any, axis: int, length: int) -> int | range:
    try:
        if isinstance(entry, slice):
            return range(length)[entry]
        if isinstance(entry, bool):
            raise TypeError
        return range(length)[operator.index(entry)]
    except IndexError:
        raise OutOfRangeError(f"The index {entry} is out of range for axis {axis}, of length {length}.") from None
    except ValueError:
        raise InvalidArgumentError("A slice's step cannot be 0.") from None
    except TypeError:
        raise InvalidTypeError(
            f"Cannot index with {type(entry).__name__}. Use integers, slices of integers, None and ..., or "
            "xp.take for an array of indices."
        ) from None
