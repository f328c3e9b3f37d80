"""Functions that rearrange, join and split tensors.

No result is a view, so writing to a result leaves the input unchanged. The exception is `reshape` with `copy=False`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly.tensors import indices as indexing
from eagerly.tensors.tensor import ReshapedView, Tensor, apply, select
from eagerly.xp.arguments import (
    Integers,
    TensorLike,
    as_tensor,
    axis_in,
    integer,
    integers,
    only_axis,
    operation_by,
    run_op,
)
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.shapes import broadcast
from eagerly_core.ops.specs import UNKNOWN, Shape

_reshape = operation_by("reshape", "shape")
_permute_dims = operation_by("permute_dims", "axes")
_concat = operation_by("concat", "axis")


def reshape(x: Tensor, /, shape: Integers, *, copy: bool | None = None) -> Tensor:
    """Give a tensor a new shape, keeping its elements in row-major order.

    Args:
        x: The input tensor.
        shape: The new shape. One length may be -1, and is then inferred from the number of elements.
        copy: If False, the result is a view of `x`, so a write to either one changes both. Otherwise the result is
            independent of `x`.

    Returns:
        A tensor of the given shape.

    Raises:
        InvalidArgumentError: The new shape has a different number of elements.
    """
    result = apply(_reshape(integers(shape, "A length")), (x := as_tensor(x),))
    return ReshapedView(x, result) if copy is False else result


def permute_dims(x: Tensor, /, axes: Integers) -> Tensor:
    """Reorder the axes of a tensor.

    Args:
        x: The input tensor.
        axes: A permutation of the axes of `x`.

    Returns:
        A tensor whose axis `i` is axis `axes[i]` of `x`.
    """
    return apply(_permute_dims(integers(axes, "An axis")), (as_tensor(x),))


def moveaxis(x: Tensor, source: Integers, destination: Integers, /) -> Tensor:
    """Move some axes to new positions, keeping the other axes in their order.

    Args:
        x: The input tensor.
        source: The axis or axes to move.
        destination: The new position of each axis in `source`.

    Returns:
        A tensor with the reordered axes.

    Raises:
        InvalidArgumentError: `source` and `destination` differ in length, or one of them repeats an axis.
    """
    x = as_tensor(x)
    moved, destinations = (
        [axis_in(axis, x.ndim) for axis in integers(axes, "An axis")] for axes in (source, destination)
    )
    if not len(moved) == len(set(moved)) == len(destinations) == len(set(destinations)):
        raise InvalidArgumentError(
            f"Cannot move the axes {source} to {destination}. Give each axis one distinct position."
        )
    unmoved = (axis for axis in range(x.ndim) if axis not in moved)
    source_at = dict(zip(destinations, moved, strict=True))
    return permute_dims(x, [source_at[axis] if axis in source_at else next(unmoved) for axis in range(x.ndim)])


def broadcast_to(x: Tensor, /, shape: Integers) -> Tensor:
    """Broadcast a tensor to a shape.

    Args:
        x: The input tensor.
        shape: The shape of the result. The shape of `x` must broadcast to it.

    Returns:
        A tensor of the given shape.
    """
    return run_op("broadcast_to", as_tensor(x), shape=integers(shape, "A length"))


def broadcast_shapes(*shapes: Integers) -> Shape:
    """Compute the shape that results from broadcasting several shapes together.

    Args:
        *shapes: The shapes to broadcast.

    Returns:
        The common shape.

    Raises:
        InvalidArgumentError: The shapes are not compatible.
    """
    try:
        return broadcast(*[integers(shape, "A length") for shape in shapes])
    except ValueError as error:
        reraise_if_from_signal_handler(error)
        raise InvalidArgumentError(f"Cannot broadcast: {error}.") from None


def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """Broadcast several tensors to their common shape.

    Args:
        *arrays: The tensors to broadcast.

    Returns:
        One tensor for each argument, all of the same shape.

    Raises:
        InvalidArgumentError: The shapes are not compatible.
    """
    tensors = list(map(as_tensor, arrays))
    shape = broadcast_shapes(*[tensor.shape for tensor in tensors])
    return tuple(broadcast_to(tensor, shape) for tensor in tensors)


def expand_dims(x: Tensor, /, axis: Integers = 0) -> Tensor:
    """Insert axes of length 1.

    Args:
        x: The input tensor.
        axis: The position or positions of the new axes in the result.

    Returns:
        A tensor with the elements of `x` and the additional axes.
    """
    x, axes = as_tensor(x), integers(axis, "An axis")
    return run_op("expand_dims", x, axis=tuple([axis_in(position, x.ndim + len(axes)) for position in axes]))


def squeeze(x: Tensor, /, axis: Integers) -> Tensor:
    """Remove axes of length 1.

    Args:
        x: The input tensor.
        axis: The axis or axes to remove.

    Returns:
        A tensor with the elements of `x`, without those axes.

    Raises:
        InvalidArgumentError: One of the axes does not have length 1.
    """
    return run_op("squeeze", as_tensor(x), axis=integers(axis, "An axis"))


def flip(x: Tensor, /, *, axis: Integers | None = None) -> Tensor:
    """Reverse the order of the elements along some axes.

    Args:
        x: The input tensor.
        axis: The axis or axes to reverse. By default, all axes are reversed.

    Returns:
        A tensor with the shape of `x`.
    """
    return run_op("flip", as_tensor(x), axis=None if axis is None else integers(axis, "An axis"))


def roll(x: Tensor, /, shift: Integers, *, axis: Integers | None = None) -> Tensor:
    """Shift elements along some axes. Elements that pass the end wrap around to the start.

    Args:
        x: The input tensor.
        shift: The number of positions to shift by: one number for all of the axes, or one for each.
        axis: The axis or axes to shift along. By default, the elements are shifted in row-major order, as if the tensor
            were flat.

    Returns:
        A tensor with the shape of `x`.
    """
    axes = None if axis is None else integers(axis, "An axis")
    return run_op("roll", as_tensor(x), shift=integers(shift, "A shift"), axis=axes)


def tile(x: Tensor, repetitions: Integers, /) -> Tensor:
    """Repeat a whole tensor along each axis.

    Args:
        x: The input tensor.
        repetitions: The number of copies along each axis. If there are fewer numbers than axes, they apply to the last
            axes. If there are more, `x` gets new leading axes.

    Returns:
        A tensor in which each length is multiplied by its number of copies.
    """
    return run_op("tile", as_tensor(x), reps=integers(repetitions, "A count"))


def repeat(x: Tensor, repeats: int | Tensor, /, *, axis: int | None = None) -> Tensor:
    """Repeat each element of a tensor.

    Args:
        x: The input tensor.
        repeats: One count for all elements, or a vector with one count for each position along the axis. The counts
            determine the shape of the result, so if they are a tensor, this call waits for its value.
        axis: The axis to repeat along. By default, `x` is flattened first.

    Returns:
        A tensor whose length along the axis is the total of the counts.

    Raises:
        InvalidArgumentError: A count is negative or is not an integer.
    """
    x = reshape(x, -1) if axis is None else as_tensor(x)
    resolved_axis, counts = axis_in(axis or 0, x.ndim), np.asarray(repeats)
    if counts.dtype.kind not in "iu" or counts.min(initial=0) < 0:
        raise InvalidArgumentError("repeats must be integers that are not negative.")
    length = counts.item() * x.shape[resolved_axis] if counts.size == 1 else int(counts.sum())
    return run_op("repeat", x, counts.item() if counts.size == 1 else counts, axis=resolved_axis, length=length)


def concat(arrays: Sequence[TensorLike], /, *, axis: int | None = 0) -> Tensor:
    """Join tensors along an existing axis.

    Args:
        arrays: One or more tensors, whose shapes may differ only along `axis`.
        axis: The axis to join along. With None, the tensors are flattened first.

    Returns:
        The joined tensor, in the promoted dtype of the inputs.
    """
    return apply(_concat(None if axis is None else integer(axis, "axis")), tuple(_require_non_empty(arrays)))


def stack(arrays: Sequence[TensorLike], /, *, axis: int = 0) -> Tensor:
    """Join tensors along a new axis.

    Args:
        arrays: One or more tensors of the same shape.
        axis: The position of the new axis in the result.

    Returns:
        The joined tensor, in the promoted dtype of the inputs.
    """
    return run_op("stack", *_require_non_empty(arrays), axis=integer(axis, "axis"))


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Split a tensor into its slices along an axis. This is the inverse of `stack`.

    Args:
        x: The input tensor.
        axis: The axis to split along.

    Returns:
        One tensor for each position along `axis`, without that axis.

    Raises:
        TypeError: Inside a traced function, the length of the axis depends on data.
    """
    x = as_tensor(x)
    resolved_axis = axis_in(axis, x.ndim)
    if x.shape[resolved_axis] is UNKNOWN:
        raise InvalidTypeError("This axis has a length that depends on data, so a trace cannot unstack it.")
    return tuple(slice_along_axis(x, resolved_axis, position) for position in range(x.shape[resolved_axis]))


def take(x: Tensor, indices: TensorLike, /, *, axis: int | None = None) -> Tensor:
    """Select slices along an axis by their indices.

    Args:
        x: The input tensor.
        indices: The integer positions to select.
        axis: The axis to select along. It may be omitted only if `x` is a vector.

    Returns:
        A tensor in which `axis` is replaced by the shape of `indices`.
    """
    x = as_tensor(x)
    return run_op("take", x, indices, axis=only_axis(axis, x, "take"))


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """Select elements along an axis, with separate indices for each position on the other axes.

    Args:
        x: The input tensor.
        indices: Integer positions along `axis`, such as `argsort` returns. It has as many axes as `x`, and its other
            axes broadcast with those of `x`.
        axis: The axis to select along.

    Returns:
        A tensor with the length of `indices` along `axis`.
    """
    return run_op("take_along_axis", x, indices, axis=integer(axis, "axis"))


def slice_along_axis(x: Tensor, axis: int, key: int | slice) -> Tensor:
    """Index one non-negative axis of `x` with an integer or a slice. Unlike `x[...]`, the result is never a view."""
    return Tensor(select(x, indexing.normalise((*[slice(None)] * axis, key), x.shape)))


def _require_non_empty(arrays: Sequence[TensorLike]) -> Sequence[Any]:
    if not len(arrays):
        raise InvalidArgumentError("There is nothing to join. Give at least one tensor.")
    return arrays
