"""Functions that rearrange elements. A write to a result leaves its input as it was, unless `copy=False`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly.tensors import indices as indexing
from eagerly.tensors.tensor import ReshapedView, Tensor, select
from eagerly.xp.arguments import Integers, TensorLike, as_tensor, axis_in, integer, integers, only_axis, run_op
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import reraise_interrupt
from eagerly_core.ops.shapes import broadcast
from eagerly_core.ops.specs import UNKNOWN, Shape


def reshape(x: Tensor, /, shape: Integers, *, copy: bool | None = None) -> Tensor:
    """The same elements, in row-major order, in another shape. One length may be -1, to be worked out.

    With `copy=False` it is a view of x.
    """
    result = run_op("reshape", x := as_tensor(x), shape=integers(shape, "A length"))
    return ReshapedView(x, result) if copy is False else result


def permute_dims(x: Tensor, /, axes: Integers) -> Tensor:
    """The tensor with its axes in the given order."""
    return run_op("permute_dims", as_tensor(x), axes=integers(axes, "An axis"))


def moveaxis(x: Tensor, source: Integers, destination: Integers, /) -> Tensor:
    """The tensor with some axes at new positions, and the others in their order."""
    x = as_tensor(x)
    moved, destinations = (
        [axis_in(axis, x.ndim) for axis in integers(axes, "An axis")] for axes in (source, destination)
    )
    if not len(moved) == len(set(moved)) == len(destinations) == len(set(destinations)):
        raise InvalidArgumentError(f"Cannot move the axes {source} to {destination}. Give each axis one place.")
    unmoved = (axis for axis in range(x.ndim) if axis not in moved)
    source_at = dict(zip(destinations, moved, strict=True))
    return permute_dims(x, [source_at[axis] if axis in source_at else next(unmoved) for axis in range(x.ndim)])


def broadcast_to(x: Tensor, /, shape: Integers) -> Tensor:
    """The tensor repeated to fill a shape."""
    return run_op("broadcast_to", as_tensor(x), shape=integers(shape, "A length"))


def broadcast_shapes(*shapes: Integers) -> Shape:
    """The shape that tensors of these shapes broadcast to."""
    try:
        return broadcast(*[integers(shape, "A length") for shape in shapes])
    except ValueError as error:
        reraise_interrupt(error)
        raise InvalidArgumentError(f"Cannot broadcast: {error}.") from None


def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """The tensors, each repeated to fill their common shape."""
    tensors = list(map(as_tensor, arrays))
    shape = broadcast_shapes(*[tensor.shape for tensor in tensors])
    return tuple(broadcast_to(tensor, shape) for tensor in tensors)


def expand_dims(x: Tensor, /, axis: Integers = 0) -> Tensor:
    """The tensor with an axis of length 1 at each given position of the result."""
    x, axes = as_tensor(x), integers(axis, "An axis")
    return run_op("expand_dims", x, axis=tuple([axis_in(position, x.ndim + len(axes)) for position in axes]))


def squeeze(x: Tensor, /, axis: Integers) -> Tensor:
    """The tensor without the given axes, which must have length 1."""
    return run_op("squeeze", as_tensor(x), axis=integers(axis, "An axis"))


def flip(x: Tensor, /, *, axis: Integers | None = None) -> Tensor:
    """The tensor with the given axes, by default all, reversed."""
    return run_op("flip", as_tensor(x), axis=None if axis is None else integers(axis, "An axis"))


def roll(x: Tensor, /, shift: Integers, *, axis: Integers | None = None) -> Tensor:
    """The elements moved round the given axes, or round the flattened tensor."""
    axes = None if axis is None else integers(axis, "An axis")
    return run_op("roll", as_tensor(x), shift=integers(shift, "A shift"), axis=axes)


def tile(x: Tensor, repetitions: Integers, /) -> Tensor:
    """The whole tensor, so many times along each axis."""
    return run_op("tile", as_tensor(x), reps=integers(repetitions, "A count"))


def repeat(x: Tensor, repeats: int | Tensor, /, *, axis: int | None = None) -> Tensor:
    """Each element so many times, along an axis or in the flattened tensor. It waits for a tensor of counts."""
    x = reshape(x, -1) if axis is None else as_tensor(x)
    resolved_axis, counts = axis_in(axis or 0, x.ndim), np.asarray(repeats)
    if counts.dtype.kind not in "iu" or counts.min(initial=0) < 0:
        raise InvalidArgumentError("repeats must be integers that are not negative.")
    length = counts.item() * x.shape[resolved_axis] if counts.size == 1 else int(counts.sum())
    return run_op("repeat", x, counts.item() if counts.size == 1 else counts, axis=resolved_axis, length=length)


def concat(arrays: Sequence[TensorLike], /, *, axis: int | None = 0) -> Tensor:
    """The tensors joined along an axis or, for None, flattened and joined."""
    return run_op("concat", *_require_non_empty(arrays), axis=None if axis is None else integer(axis, "axis"))


def stack(arrays: Sequence[TensorLike], /, *, axis: int = 0) -> Tensor:
    """The tensors joined along a new axis."""
    return run_op("stack", *_require_non_empty(arrays), axis=integer(axis, "axis"))


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along an axis."""
    x = as_tensor(x)
    resolved_axis = axis_in(axis, x.ndim)
    if x.shape[resolved_axis] is UNKNOWN:
        raise InvalidTypeError("This axis has a length that depends on data, so a trace cannot unstack it.")
    return tuple(part_along(x, resolved_axis, position) for position in range(x.shape[resolved_axis]))


def take(x: Tensor, indices: TensorLike, /, *, axis: int | None = None) -> Tensor:
    """The slices at the given indices along an axis, which a tensor of one dimension need not name."""
    x = as_tensor(x)
    return run_op("take", x, indices, axis=only_axis(axis, x, "take"))


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """For each place in `indices`, the element of x that it names along the axis, as from `argsort`."""
    return run_op("take_along_axis", x, indices, axis=integer(axis, "axis"))


def part_along(x: Tensor, axis: int, key: int | slice) -> Tensor:
    return Tensor(select(x, indexing.normalise((*[slice(None)] * axis, key), x.shape)))


def _require_non_empty(arrays: Sequence[TensorLike]) -> Sequence[Any]:
    if not len(arrays):
        raise InvalidArgumentError("There is nothing to join. Give at least one tensor.")
    return arrays
