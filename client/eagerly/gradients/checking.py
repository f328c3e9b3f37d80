"""Checks the gradients that a tape computes against numerical estimates by central differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly import xp
from eagerly.gradients.tape import GradientTape
from eagerly.tensors.structures import components
from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import as_tensor
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.specs import Array, category

RELATIVE_STEP = 1e-4
"""Each element is perturbed by this fraction of its magnitude, or by this amount if the element is 0."""


def check_gradients(
    fn: Callable[..., Any], inputs: Tensor | Sequence[Any], *, rtol: float = 1e-3, atol: float = 1e-5
) -> list[Tensor]:
    """Check a function's gradients against central differences.

    The quantity that is differentiated is the sum of all elements of `fn(*inputs)`. The check works in double precision
    and calls `fn` twice for each real element of the inputs, so keep the inputs small.

    Args:
        fn: A function of tensors that returns a tensor or a nested structure of tensors.
        inputs: The point at which to check: a floating-point or complex tensor, or a tuple or list of them.
        rtol: The tolerance relative to the numerical gradient, as in `numpy.isclose`.
        atol: The absolute tolerance.

    Returns:
        The numerical gradient for each input.

    Raises:
        InvalidArgumentError: The gradients disagree. This error is also an `AssertionError`.
        InvalidTypeError: An input has an integer or boolean dtype.

    Example:
        ```python
        eg.check_gradients(lambda x: xp.sin(x) * x, [xp.linspace(-2, 2, 5)])
        ```
    """
    points = [
        _to_double_precision(as_tensor(value)) for value in (inputs if isinstance(inputs, tuple | list) else [inputs])
    ]

    def total(arguments: list[Tensor]) -> Tensor:
        # `xp.positive` gives `fn` new tensors, so a change that it makes in place leaves `points` intact.
        return xp.sum(xp.stack([xp.sum(xp.real(output)) for output in components(fn(*map(xp.positive, arguments)))]))

    with GradientTape() as tape:
        tape.watch(points)
        target = total(points)
    estimates = [_central_differences(total, points, position) for position in range(len(points))]
    for position, (gradient, estimate) in enumerate(zip(tape.gradient(target, points), estimates, strict=True)):
        analytic = np.zeros_like(estimate) if gradient is None else gradient.numpy()
        if len(mismatches := np.argwhere(~np.isclose(analytic, estimate, rtol, atol))):
            index = tuple(mismatches[0].tolist())
            raise WrongGradientError(
                f"For input {position} at {index}, the tape gives {analytic[index]:.6g} and central differences give "
                f"{estimate[index]:.6g}. {len(mismatches):,} of its {estimate.size:,} elements differ."
            )
    return [xp.asarray(estimate, device=point.device) for estimate, point in zip(estimates, points, strict=True)]


class WrongGradientError(InvalidArgumentError, AssertionError):
    """A tape's gradient differs from the numerical estimate. Test runners report it as a failed assertion."""


def _to_double_precision(x: Tensor) -> Tensor:
    if category(x.dtype) not in "fc":  # Floating-point or complex.
        raise InvalidTypeError(f"An input of {x.dtype} has no gradient. Convert it, or let the function capture it.")
    return xp.astype(x, xp.result_type(x, xp.float64))


def _central_differences(total: Callable[[list[Tensor]], Tensor], points: list[Tensor], position: int) -> Array:
    """Estimate the gradient of `total` for the input at `position`, by perturbing one element at a time."""
    values, device = points[position].numpy(), points[position].device

    def total_after(index: tuple[int, ...], change: complex) -> Tensor:
        changed = values.copy()
        changed[index] += change
        return total([*points[:position], xp.asarray(changed, device=device), *points[position + 1 :]])

    estimate = np.zeros_like(values)
    for direction in (1, 1j) if values.dtype.kind == "c" else (1,):
        for index in np.ndindex(values.shape):
            step = RELATIVE_STEP * float(abs(values[index]) or 1)
            rise = total_after(index, step * direction) - total_after(index, -step * direction)
            estimate[index] += direction * float(rise) / (2 * step)
    return estimate
