"""`pad` and `split`, which NumPy has and the array API standard lacks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import Integers, TensorLike, as_tensor, axis_in, integer, run_op
from eagerly.xp.manipulation import slice_along_axis, take
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.padding import Widths
from eagerly_core.ops.specs import UNKNOWN

PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
_PAD_MODES = get_args(PadMode)


def pad(
    x: Tensor,
    /,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: PadMode = "constant",
    *,
    constant_values: TensorLike = 0,
) -> Tensor:
    """Add elements before and after each axis, as `np.pad` does.

    Args:
        x: The input tensor.
        pad_width: The number of elements to add: one number for every side, one pair `(before, after)` for every axis,
            or a pair for each axis, starting with the first.
        mode: What the new elements hold. With a width of 2 before `[1, 2, 3]`, "constant" adds `0, 0`, "edge" adds
            `1, 1`, "reflect" adds `3, 2`, "symmetric" adds `2, 1`, and "wrap" adds `2, 3`.
        constant_values: The scalar that the mode "constant" adds. It is converted to the dtype of `x`.

    Returns:
        The padded tensor.

    Raises:
        InvalidArgumentError: A width is negative, `pad_width` has another form, or `mode` is unknown. Or the mode
            copies elements from an axis that is empty, or whose length a traced function does not know.
    """
    x = as_tensor(x)
    widths = _widths(pad_width, x.ndim)
    if mode not in _PAD_MODES:
        raise InvalidArgumentError(f"mode is {mode!r}. Use one of {', '.join(map(repr, _PAD_MODES))}.")
    if mode == "constant" or not any(map(any, widths)):
        return run_op("pad", x, constant_values, widths=widths)
    for axis, pair in enumerate(widths):
        if any(pair):
            length = _known_length(x, axis, f"pad with the mode {mode!r}")
            if not length:
                raise InvalidArgumentError(f"Axis {axis} is empty, so only the mode 'constant' can pad it.")
            x = take(x, np.pad(np.arange(length), pair, mode), axis=axis)
    return x


def split(x: Tensor, indices_or_sections: Integers, /, axis: int = 0) -> list[Tensor]:
    """Cut a tensor into consecutive parts along an axis, as `np.split` does. This is the inverse of `concat`.

    Args:
        x: The input tensor.
        indices_or_sections: The number of equal parts, or a sequence of the positions at which to cut. For example,
            `[2, 5]` gives `x[:2]`, `x[2:5]` and `x[5:]`.
        axis: The axis to split along.

    Returns:
        The parts. They are not views, so writing to one leaves `x` unchanged.

    Raises:
        InvalidArgumentError: The number of parts does not divide the length of the axis, or a traced function does not
            know the length of the axis.
    """
    x = as_tensor(x)
    axis = axis_in(axis, x.ndim)
    if isinstance(indices_or_sections, Sequence) or getattr(indices_or_sections, "shape", ()) != ():
        cuts = [integer(position, "A position") for position in indices_or_sections]  # type: ignore[union-attr]
    else:
        sections = integer(indices_or_sections, "The number of parts")
        length = _known_length(x, axis, "split into equal parts")
        if sections < 1 or length % sections:
            raise InvalidArgumentError(
                f"An axis of length {length} cannot be split into {sections} equal parts. Give a divisor of the "
                "length, or a list of the positions at which to cut."
            )
        cuts = [part * length // sections for part in range(1, sections)]
    return [slice_along_axis(x, axis, slice(start, stop)) for start, stop in itertools.pairwise([None, *cuts, None])]


def _widths(pad_width: Any, rank: int) -> Widths:
    """Convert any form of `pad_width` to one pair for each axis."""
    try:
        pairs = np.broadcast_to(np.asarray(pad_width), (rank, 2)).tolist()
    except ValueError:
        raise InvalidArgumentError(
            f"pad_width is {pad_width!r}. Give one number, one pair (before, after), or a pair for each of the {rank} "
            "axes."
        ) from None
    widths = tuple((integer(before, "A width"), integer(after, "A width")) for before, after in pairs)
    if any(min(pair) < 0 for pair in widths):
        raise InvalidArgumentError(f"pad_width is {pad_width!r}, but no width may be negative. To crop, use a slice.")
    return widths


def _known_length(x: Tensor, axis: int, action: str) -> int:
    if x.shape[axis] is UNKNOWN:
        raise InvalidTypeError(f"The length of axis {axis} is unknown in this trace, so it is impossible to {action}.")
    return x.shape[axis]
