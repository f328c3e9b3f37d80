"""Sorting, searching and sets. Where a result's length depends on data, the function waits to learn it."""

from typing import Literal, NamedTuple

from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import TensorLike, as_tensor, integer, run_op, run_tuple_op
from eagerly.xp.manipulation import take
from eagerly_core.errors import InvalidArgumentError


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The elements in order along an axis."""
    return run_op("sort", as_tensor(x), axis=integer(axis, "axis"), descending=bool(descending))


def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort an axis. Equal elements always keep their order."""
    return run_op("argsort", as_tensor(x), axis=integer(axis, "axis"), descending=bool(descending))


def searchsorted(
    x1: Tensor, x2: TensorLike, /, *, side: Literal["left", "right"] = "left", sorter: Tensor | None = None
) -> Tensor:
    """Where each of x2 would go in the sorted vector x1, or in x1 as `sorter` orders it."""
    if side not in ("left", "right"):
        raise InvalidArgumentError(f"side is {side!r}. Use 'left' or 'right'.")
    return run_op("searchsorted", x1 if sorter is None else take(x1, sorter), x2, side=side)


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not zero."""
    return tuple(run_tuple_op("nonzero", x))


def isin(x1: TensorLike, x2: TensorLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element of x1 is among those of x2."""
    found = run_op("isin", x1, x2)
    return ~found if invert else found


def unique_values(x: Tensor, /) -> Tensor:
    """The distinct elements, in order. Every NaN is distinct."""
    return run_op("unique_values", x)


def unique_all(x: Tensor, /) -> UniqueAll:
    """The distinct elements, where each first occurs, which of them each element is, and how often each occurs."""
    return UniqueAll(*run_tuple_op("unique_all", x))


def unique_counts(x: Tensor, /) -> UniqueCounts:
    """The distinct elements, and how often each occurs."""
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """The distinct elements, and which of them each element is."""
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)
