"""Kernels of the ops on tensor lists and optionals, which `variants.py` describes.

In a shape, -1 is an unknown length, and None is an unknown rank. An item that was never set reads as zeros.
`reserve_bytes` allocates nothing. It checks that an allocation would fit in the worker's memory limit.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly_core.errors import UnimplementedError
from eagerly_core.ops.specs import Array, DType, Shape
from eagerly_server.tensorflow.indices import scalar, vector
from eagerly_server.tensorflow.kernels.joining import concatenate, split, stack, unstack
from eagerly_server.tensorflow.kernels.table import implements
from eagerly_server.tensorflow.memory import reserve_bytes
from eagerly_server.tensorflow.tensors import zeros
from eagerly_server.tensorflow.variants import ITEM_BYTES, MAX_LIST_LENGTH, OptionalValue, TensorList, merged_shape


@implements("EmptyTensorList", is_cheap=True)
def _empty(item_shape: Array, capacity: Array, *, element_dtype: DType | None) -> TensorList:
    limit = scalar(capacity, "max_num_elements")
    return TensorList(element_dtype, _partial_shape(item_shape), capacity=MAX_LIST_LENGTH if limit == -1 else limit)


@implements("TensorListReserve", is_cheap=True)
def _reserve(item_shape: Array, length: Array, *, element_dtype: DType | None) -> TensorList:
    return TensorList(element_dtype, _partial_shape(item_shape), scalar(length, "num_elements"))


@implements("TensorListLength", is_cheap=True)
def _length(items: TensorList) -> Array:
    return np.array(items.length, np.int32)


@implements("TensorListElementShape", is_cheap=True)
def _item_shape(items: TensorList, *, shape_type: DType) -> Array:
    return np.array(-1 if items.item_shape is None else items.item_shape, shape_type)


@implements("TensorListResize", is_cheap=True)
def _resize(items: TensorList, length: Array) -> TensorList:
    return items.resized(scalar(length, "size"))


@implements("TensorListPushBack", is_cheap=True)
def _append(items: TensorList, item: Any) -> TensorList:
    if items.length >= items.capacity:
        raise ValueError(f"Tried to push item into a full list, which holds at most {items.capacity:,} elements")
    return _store(items, items.length, item)


@implements("TensorListPopBack", outputs="output_handle tensor", is_cheap=True)
def _pop(items: TensorList, item_shape: Array) -> tuple[TensorList, Any]:
    if not items.length:
        raise ValueError("Trying to pop from an empty list")
    return items.resized(items.length - 1), _load(items, [items.length - 1], _partial_shape(item_shape))[0]


@implements("TensorListGetItem", is_cheap=True)
def _get(items: TensorList, index: Array, item_shape: Array) -> Any:
    return _load(items, [scalar(index, "index")], _partial_shape(item_shape))[0]


@implements("TensorListSetItem", is_cheap=True)
def _set(items: TensorList, index: Array, item: Any, *, resize_if_index_out_of_bounds: bool = False) -> TensorList:
    position = scalar(index, "index")
    if position >= items.length and not resize_if_index_out_of_bounds:
        raise IndexError(f"Trying to modify element {position} in a list with {items.length} elements")
    return _store(items, position, item)


@implements("TensorListStack")
def _stack(items: TensorList, item_shape: Array, *, num_elements: int = -1) -> Array:
    if num_elements not in (-1, items.length):
        raise ValueError(f"expected a list with {num_elements} elements, not {items.length}")
    return _stacked(items, range(items.length), _partial_shape(item_shape))


@implements("TensorListGather")
def _gather(items: TensorList, indices: Array, item_shape: Array) -> Array:
    return _stacked(items, vector(indices, "indices"), _partial_shape(item_shape))


@implements("TensorListConcatV2", outputs="tensor lengths")
def _concat(items: TensorList, item_shape: Array, leading_lengths: Array) -> tuple[Array, Array]:
    """Join the items along axis 0, and also return the length of each item on that axis.

    An item that is not set counts as zeros. `leading_lengths` is empty, or gives each item's length on axis 0.
    """
    reserve_bytes(items.length * ITEM_BYTES)
    dtype = _array_dtype(items)
    shape = merged_shape(items.item_shape, _partial_shape(item_shape))
    if shape == ():
        raise ValueError("Concat requires elements to be at least vectors, but the list's elements are scalars")
    if not items.length:
        return zeros(_with_leading_length(shape, 0), dtype), np.zeros(0, np.int64)
    if (example := next(items.stored_items(), None)) is not None:
        # As in TensorFlow, if all stored items have one length on axis 0, that is the default for the others.
        is_uniform = all(item.shape == example.shape for item in items.stored_items())
        shape = merged_shape(shape, example.shape if is_uniform else (-1, *example.shape[1:]))
    parts = [items.get(index) for index in range(items.length)]
    lengths = leading_lengths.tolist()
    unset = [index for index, part in enumerate(parts) if part is None]
    shapes = [_with_leading_length(shape, lengths[index]) if lengths else _fully_defined(shape) for index in unset]
    for index, part_shape in zip(unset, shapes, strict=True):
        parts[index] = np.broadcast_to(zeros((), dtype), part_shape)  # This takes no memory before it is joined.
    return concatenate(parts, 0), np.array([len(part) for part in parts], np.int64)


@implements("TensorListFromTensor", is_cheap=True)
def _from_tensor(x: Array, item_shape: Array) -> TensorList:
    return _store_all(TensorList(x.dtype, _partial_shape(item_shape)), range(len(x)), unstack(x, num=len(x)))


@implements("TensorListScatter", "TensorListScatterV2", is_cheap=True)
def _scatter(x: Array, indices: Array, item_shape: Array, length: Array | None = None) -> TensorList:
    count = -1 if length is None else scalar(length, "num_elements")
    items = _scatter_into(TensorList(x.dtype, _partial_shape(item_shape), 0 if count == -1 else count), x, indices)
    if count not in (-1, items.length):
        raise IndexError(f"Trying to scatter at index {items.length - 1} in a list with {count} elements")
    return items


@implements("TensorListScatterIntoExistingList", is_cheap=True)
def _scatter_into(items: TensorList, x: Array, indices: Array) -> TensorList:
    rows = unstack(x, num=indices.size)
    return _store_all(items, vector(indices, "indices"), rows)


@implements("TensorListSplit")
def _split(x: Array, item_shape: Array, lengths: Array) -> TensorList:
    parts = split(x, vector(lengths, "lengths"), 0)
    return _store_all(TensorList(x.dtype, _partial_shape(item_shape)), range(len(parts)), parts)


@implements("OptionalFromValue", is_cheap=True)
def _optional(*values: Any) -> OptionalValue:
    return OptionalValue(values)


@implements("OptionalNone", is_cheap=True)
def _nothing() -> OptionalValue:
    return OptionalValue(None)


@implements("OptionalHasValue", is_cheap=True)
def _has_value(optional: OptionalValue) -> Array:
    return np.array(optional.values is not None)


@implements("OptionalGetValue", is_cheap=True)
def _values(optional: OptionalValue) -> tuple[Any, ...]:
    if optional.values is None:
        raise ValueError("The given optional does not have a value")
    return optional.values


@implements("FakeParam")
def _placeholder(*, dtype: DType, shape: Shape | None) -> Array:
    """Return a value that is never used, for a result that only the other branch of a `tf.cond` computes."""
    return zeros([max(length, 0) for length in shape or ()], dtype)


def _partial_shape(shape: Array) -> Shape | None:
    """Decode an `element_shape` input, which is the scalar -1 if even the rank is unknown."""
    return None if shape.tolist() == -1 else tuple(vector(shape, "element_shape"))


def _with_leading_length(shape: Shape | None, length: int) -> Shape:
    """Return the shape with this length on axis 0. Raise ValueError unless its other lengths are known."""
    return _fully_defined(None if shape is None else (length, *shape[1:]))


def _fully_defined(shape: Shape | None) -> Shape:
    """Return the shape of the zeros that stand for a missing item, or raise ValueError if any of it is unknown."""
    if shape is None or -1 in shape:
        raise ValueError(f"the list lacks an element, and its element_shape is not fully defined: {shape}")
    return shape


def _array_dtype(items: TensorList) -> DType:
    if items.dtype is None:
        raise UnimplementedError(
            "eagerly cannot stack, gather or concatenate a list of variant values, or read an item of it that is not "
            "set"
        )
    return items.dtype


def _store(items: TensorList, index: int, item: Any) -> TensorList:
    """Return a list with this item, after checking that the item has the list's dtype and shape."""
    if isinstance(item, np.ndarray):
        if items.dtype is None or item.dtype != items.dtype:
            raise ValueError(f"a list of {items.dtype or 'variant values'} cannot hold an element of {item.dtype}")
        merged_shape(item.shape, items.item_shape)  # This raises ValueError if the shapes are incompatible.
    return items.with_item(index, item)


def _store_all(items: TensorList, indices: Sequence[int], arrays: Sequence[Array]) -> TensorList:
    for index, array in zip(indices, arrays, strict=True):
        items = _store(items, index, array)
    return items


def _load(items: TensorList, indices: Sequence[int], item_shape: Shape | None) -> list[Any]:
    """Return the items at these indices, with zeros for any item that is not set.

    The shape of the zeros combines the list's item shape, the op's `item_shape` and, if needed, a stored item's shape.
    """
    reserve_bytes(len(indices) * ITEM_BYTES)
    found = list(map(items.get, indices))
    if all(item is not None for item in found):
        return found
    dtype = _array_dtype(items)
    shape = merged_shape(items.item_shape, item_shape)
    if (shape is None or -1 in shape) and (example := next(items.stored_items(), None)) is not None:
        shape = merged_shape(shape, example.shape)
    filler = zeros(_fully_defined(shape), dtype)
    return [filler if item is None else item for item in found]


def _stacked(items: TensorList, indices: Sequence[int], item_shape: Shape | None) -> Array:
    dtype = _array_dtype(items)
    shape = merged_shape(items.item_shape, item_shape)
    return stack(*_load(items, indices, shape)) if indices else zeros((0, *_fully_defined(shape)), dtype)
