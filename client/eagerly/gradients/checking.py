"""A tape's gradients beside central differences."""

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


def check_gradients(
    fn: Callable[..., Any], inputs: Tensor | Sequence[Any], *, rtol: float = 1e-3, atol: float = 1e-5
) -> list[Tensor]:
    """Raises unless a tape and central differences agree on the gradient of the sum of `fn(*inputs)`.

    Returns the numerical gradient for each input. It works in double precision, and calls `fn` twice for each element.
    """
    points = [
        _to_double_precision(as_tensor(value)) for value in (inputs if isinstance(inputs, tuple | list) else [inputs])
    ]

    def total(arguments: list[Tensor]) -> Tensor:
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
    """A test runner takes it for a failed assertion."""


def _to_double_precision(x: Tensor) -> Tensor:
    if category(x.dtype) not in "fc":
        raise InvalidTypeError(f"An input of {x.dtype} has no gradient. Convert it, or let the function capture it.")
    return xp.astype(x, xp.result_type(x, xp.float64))


def _central_differences(total: Callable[[list[Tensor]], Tensor], points: list[Tensor], position: int) -> Array:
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
