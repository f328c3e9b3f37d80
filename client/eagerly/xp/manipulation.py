"""Functions that rearrange elements. No result is a view: a write to it leaves its input as it was."""

from collections.abc import Sequence

from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.operations import operation
from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import Integers, Operand, integer, integers, tensor
from eagerly_core.errors import InvalidArgumentError


def reshape(x: Tensor, /, shape: Integers, *, copy: bool | None = None) -> Tensor:
    """The same elements, in row-major order, in another shape. One length may be -1, to be worked out."""
    return Tensor(dispatch(operation("reshape", shape=integers(shape, "A length")), tensor(x)))


def permute_dims(x: Tensor, /, axes: Integers) -> Tensor:
    """The tensor with its axes in the given order."""
    return Tensor(dispatch(operation("permute_dims", axes=integers(axes, "An axis")), x))


def broadcast_to(x: Tensor, /, shape: Integers) -> Tensor:
    """The tensor repeated to fill a shape."""
    return Tensor(dispatch(operation("broadcast_to", shape=integers(shape, "A length")), x))


def expand_dims(x: Tensor, /, axis: Integers = 0) -> Tensor:
    """The tensor with an axis of length 1 at each given position of the result."""
    return Tensor(dispatch(operation("expand_dims", axis=integers(axis, "An axis")), x))


def squeeze(x: Tensor, /, axis: Integers) -> Tensor:
    """The tensor without the given axes, which must have length 1."""
    return Tensor(dispatch(operation("squeeze", axis=integers(axis, "An axis")), x))


def concat(arrays: Sequence[Operand], /, *, axis: int | None = 0) -> Tensor:
    """The tensors joined along an axis or, for None, flattened and joined."""
    return Tensor(dispatch(operation("concat", axis=None if axis is None else integer(axis, "axis")), *_some(arrays)))


def stack(arrays: Sequence[Operand], /, *, axis: int = 0) -> Tensor:
    """The tensors joined along a new axis."""
    return Tensor(dispatch(operation("stack", axis=integer(axis, "axis")), *_some(arrays)))


def take(x: Tensor, indices: Operand, /, *, axis: int | None = None) -> Tensor:
    """The slices at the given indices along an axis, which a tensor of one dimension need not name."""
    x = tensor(x)
    if axis is None and x.ndim != 1:
        raise InvalidArgumentError(f"take needs an axis, since the shape is {x.shape}.")
    return Tensor(dispatch(operation("take", axis=integer(axis or 0, "axis")), x, indices))


def _some(arrays: Sequence[Operand]) -> Sequence[Operand]:
    if not len(arrays):
        raise InvalidArgumentError("There is nothing to join. Give at least one tensor.")
    return arrays
