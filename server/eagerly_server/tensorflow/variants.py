"""The values of TensorFlow's `variant` tensors: tensor lists and optionals. They are immutable, and never leave a task.

A `tf.TensorArray` is a tensor list, and the gradient of a loop keeps the values of each iteration in lists too. Every
op on a list returns a new list, so copying the items would make a loop quadratic. The items are therefore held in a
*persistent trie*: a tree of dicts, with one level for each group of bits of an index. A change copies only the dicts on
the path to its item, and shares all others with the old list. An item that was never set has no entry.

`reserve` and `reserve_bytes` allocate nothing. They check that an allocation would fit in the worker's memory limit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from eagerly_core.ops.specs import DType, Shape
from eagerly_server.tensorflow.memory import charge, reserve, reserve_bytes
from eagerly_server.tensorflow.tensors import zeros

_BITS = 5
_SHIFTS = (15, 10, 5, 0)  # For each level of the trie, from the root, the position of its bits in an index.
MAX_LIST_LENGTH = 1 << _BITS * len(_SHIFTS)
ITEM_BYTES = 256
"""The memory that one more array takes even if it is a view or is empty. A kernel reserves this for each of many."""

_Node = dict[int, Any]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class TensorList:
    """A list whose items are arrays of one dtype, or are variant values.

    Attributes:
        dtype: The items' dtype, or None if they are variant values.
        item_shape: What is known of the items' shapes. A length of -1 is unknown, and None means that even the rank is.
        length: The number of items, including those that were never set.
        capacity: The length beyond which no item may be appended.
        trie: The root of the trie that holds the items.
    """

    dtype: DType | None
    item_shape: Shape | None
    length: int = 0
    capacity: int = MAX_LIST_LENGTH
    trie: _Node = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 <= self.length <= MAX_LIST_LENGTH:
            raise ValueError(f"the length of a tensor list must be from 0 to {MAX_LIST_LENGTH:,}, not {self.length:,}")

    def get(self, index: int) -> Any:
        """Return an item, or None if it was never set."""
        if not 0 <= index < self.length:
            raise IndexError(f"Trying to access element {index} in a list with {self.length} elements")
        node: Any = self.trie
        for shift in _SHIFTS:
            if (node := node.get(index >> shift)) is None:
                break
        return node

    def with_item(self, index: int, item: Any) -> TensorList:
        """Return a list with this item, which grows if the index is past its end."""
        if index < 0:
            raise IndexError(f"Trying to modify element {index} in a list with {self.length} elements")
        trie = _with_item(self.trie, _SHIFTS[0], index, item)
        return TensorList(self.dtype, self.item_shape, max(self.length, index + 1), self.capacity, trie)

    def resized(self, length: int) -> TensorList:
        """Return a list that is cut to this length, or is extended with items that are not set."""
        return replace(self, length=length, trie=_truncated(self.trie, _SHIFTS[0], length))

    def stored_items(self) -> Iterator[Any]:
        """Yield the items that are set, in no particular order."""
        return _leaves(self.trie, _SHIFTS[0])


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class OptionalValue:
    """Some values or nothing, in which a branch of `tf.cond` keeps an intermediate result for its gradient.

    Attributes:
        values: The arrays or variant values, or None for nothing.
    """

    values: tuple[Any, ...] | None


def zeros_like(value: Any) -> Any:
    """Return zeros in the form of an array or a variant value."""
    if isinstance(value, TensorList):
        reserve_bytes(value.length * ITEM_BYTES)
        reserve_bytes(sum(item.nbytes for item in value.stored_items() if isinstance(item, np.ndarray)))
        return replace(value, trie=_mapped(value.trie, _SHIFTS[0], zeros_like))
    if isinstance(value, OptionalValue):
        return value if value.values is None else OptionalValue(tuple(map(zeros_like, value.values)))
    if not isinstance(value, np.ndarray):
        raise TypeError(f"a {type(value).__name__} has no zero")
    return charge(zeros(value.shape, value.dtype))


def add(first: Any, second: Any) -> Any:
    """Return the sum of two arrays or variant values of one form. An item that is not set counts as zero."""
    if type(first) is not type(second):
        raise TypeError(f"cannot add a {type(first).__name__} and a {type(second).__name__}")
    if isinstance(first, TensorList):
        if first.length != second.length:
            raise ValueError(f"cannot add lists of {first.length} and {second.length} elements")
        item_shape = merged_shape(first.item_shape, second.item_shape)
        return replace(first, item_shape=item_shape, trie=_sum(first.trie, second.trie, _SHIFTS[0]))
    if isinstance(first, OptionalValue):
        pairs = zip(first.values or (), second.values or (), strict=True)
        return OptionalValue(tuple(add(*pair) for pair in pairs) or None)
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        raise ValueError(f"cannot add {first.dtype}{list(first.shape)} and {second.dtype}{list(second.shape)}")
    reserve(first.shape, first.dtype)
    return charge(np.asarray(first + second, first.dtype))


def merged_shape(first: Shape | None, second: Shape | None) -> Shape | None:
    """Combine the known lengths of two partly known shapes, or raise ValueError if they contradict each other."""
    if first is None or second is None or first == second:
        return second if first is None else first
    pairs = list(zip(first, second, strict=False))
    if len(first) != len(second) or any(left != right and -1 not in (left, right) for left, right in pairs):
        raise ValueError(f"the shape {list(first)} is not compatible with {list(second)}")
    # An unknown length is -1, so the larger of two lengths is the known one.
    return tuple(map(max, pairs))


# In these functions, `shift` gives the node's level, and an entry's key is its indices shifted right by that much.


def _with_item(node: _Node, shift: int, index: int, item: Any) -> _Node:
    key = index >> shift
    copy = node.copy()
    copy[key] = _with_item(node.get(key, {}), shift - _BITS, index, item) if shift else item
    return copy


def _truncated(node: _Node, shift: int, length: int) -> _Node:
    """Return a node without the items from the index `length` on."""
    boundary = length >> shift
    kept = {key: child for key, child in node.items() if key < boundary}
    if shift and boundary in node:
        kept[boundary] = _truncated(node[boundary], shift - _BITS, length)
    return kept


def _leaves(node: _Node, shift: int) -> Iterator[Any]:
    for child in node.values():
        yield from _leaves(child, shift - _BITS) if shift else (child,)


def _mapped(node: _Node, shift: int, function: Callable[[Any], Any]) -> _Node:
    return {key: _mapped(child, shift - _BITS, function) if shift else function(child) for key, child in node.items()}


def _sum(first: _Node, second: _Node, shift: int) -> _Node:
    """Add two nodes. This visits only the entries that both have, so adding a list with one item set is quick."""
    total = first | second
    for key in first.keys() & second.keys():
        total[key] = _sum(first[key], second[key], shift - _BITS) if shift else add(first[key], second[key])
    return total
