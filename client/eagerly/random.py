"""Random tensors. There is no hidden state: equal seeds give equal numbers, on any task and backend.

A seed is an integer, or a tensor of them, which lets a traced function take a new one at each call. With none, the
task draws its own each time.
"""

from typing import Any

from eagerly.tensors.tensor import Tensor
from eagerly.xp import arguments
from eagerly.xp.arguments import Integers, as_tensor, integer, number, placed, run_op
from eagerly.xp.creation import create
from eagerly.xp.dtypes import float64, iinfo, int64, isdtype
from eagerly.xp.manipulation import take
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.specs import DType

__all__ = ["integers", "normal", "permutation", "uniform"]

Seed = int | Tensor | None


def uniform(
    shape: Integers,
    low: float = 0.0,
    high: float = 1.0,
    *,
    seed: Seed = None,
    dtype: DType = float64,
    device: str | None = None,
) -> Tensor:
    """Numbers spread evenly from `low` up to, and without, `high`."""
    if not number(low) < number(high):
        raise InvalidArgumentError(f"low is {low}, and must be below high, which is {high}.")
    return _draw("uniform", "real floating", shape, dtype, device, seed, float(low), float(high))


def normal(
    shape: Integers,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    seed: Seed = None,
    dtype: DType = float64,
    device: str | None = None,
) -> Tensor:
    """Numbers from a normal distribution."""
    if not number(std) >= 0:
        raise InvalidArgumentError(f"std is {std}, and cannot be negative.")
    return _draw("normal", "real floating", shape, dtype, device, seed, float(mean), float(std))


def integers(
    shape: Integers, low: int, high: int, *, seed: Seed = None, dtype: DType = int64, device: str | None = None
) -> Tensor:
    """Integers spread evenly from `low` up to, and without, `high`."""
    low, last = integer(low, "low"), integer(high, "high") - 1
    if not iinfo(dtype).min <= low <= last <= iinfo(dtype).max:
        raise InvalidArgumentError(f"The range from {low} up to {high} is empty, or does not fit in {dtype}.")
    return _draw("integers", "integral", shape, dtype, device, seed, low, last)


def permutation(x: int | Tensor, /, *, seed: Seed = None, device: str | None = None) -> Tensor:
    """The integers below x, or the rows of a tensor, in a random order."""
    if not getattr(x, "ndim", isinstance(x, list | tuple)):
        return _draw("permutation", "integral", integer(x, "x"), int64, device, seed)
    rows = as_tensor(x)
    with placed(device):
        return take(rows, permutation(len(rows), seed=seed), axis=0)


def _draw(
    name: str, kind: str, shape: Integers, dtype: DType, device: str | None, seed: Seed, *parameters: Any
) -> Tensor:
    if not isdtype(dtype, kind):
        raise InvalidTypeError(f"random.{name} gives numbers that are {kind}, and {dtype} is not.")
    if isinstance(seed, Tensor) and not isdtype(seed.dtype, "integral"):
        raise InvalidTypeError(f"A seed is made of integers, not of {seed.dtype}.")
    with placed(device):
        seed_operand = (
            run_op("entropy") if seed is None else seed if isinstance(seed, Tensor) else integer(seed, "seed")
        )
        return create(f"random_{name}", arguments.integers(shape, "A length"), dtype, None, seed_operand, *parameters)
