"""Random tensors.

```python
import eagerly as eg

noise = eg.random.normal((2, 3), seed=0)
assert (noise.numpy() == eg.random.normal((2, 3), seed=0).numpy()).all()
```

There is no global generator: equal seeds give equal numbers, on any task and any backend. A seed is an integer or a
tensor of integers. A tensor lets a traced function take a new seed at each call without being traced again. Without a
seed, the task draws a new one each time the op runs.
"""

from __future__ import annotations

from typing import Any

from eagerly.tensors.tensor import Tensor
from eagerly.xp import arguments
from eagerly.xp.arguments import Integers, as_tensor, integer, number, optional_device_scope, run_op
from eagerly.xp.dtypes import float64, iinfo, int64, isdtype
from eagerly.xp.manipulation import take
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.specs import DType, dtype_name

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
    """Draw floating-point numbers from a uniform distribution.

    Args:
        shape: The length of each axis, or one integer for a vector.
        low: The lower bound, which is included.
        high: The upper bound, which is excluded.
        seed: An integer, or a tensor of integers. Equal seeds give equal results. With None, each call draws a new
            seed.
        dtype: A real floating-point dtype.
        device: The name of the device that creates the tensor. By default, the current device scope decides.

    Returns:
        A new tensor of the given shape.

    Raises:
        InvalidArgumentError: `low` is not below `high`, or `dtype` is not a real floating-point dtype.
    """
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
    """Draw floating-point numbers from a normal distribution.

    Args:
        shape: The length of each axis, or one integer for a vector.
        mean: The mean of the distribution.
        std: The standard deviation of the distribution.
        seed: An integer, or a tensor of integers. Equal seeds give equal results. With None, each call draws a new
            seed.
        dtype: A real floating-point dtype.
        device: The name of the device that creates the tensor. By default, the current device scope decides.

    Returns:
        A new tensor of the given shape.

    Raises:
        InvalidArgumentError: `std` is negative, or `dtype` is not a real floating-point dtype.
    """
    if not number(std) >= 0:
        raise InvalidArgumentError(f"std is {std}, and cannot be negative.")
    return _draw("normal", "real floating", shape, dtype, device, seed, float(mean), float(std))


def integers(
    shape: Integers, low: int, high: int, *, seed: Seed = None, dtype: DType = int64, device: str | None = None
) -> Tensor:
    """Draw integers from a uniform distribution.

    Args:
        shape: The length of each axis, or one integer for a vector.
        low: The lower bound, which is included.
        high: The upper bound, which is excluded.
        seed: An integer, or a tensor of integers. Equal seeds give equal results. With None, each call draws a new
            seed.
        dtype: An integer dtype.
        device: The name of the device that creates the tensor. By default, the current device scope decides.

    Returns:
        A new tensor of the given shape.

    Raises:
        InvalidArgumentError: The range is empty or does not fit in `dtype`, or `dtype` is not an integer dtype.
    """
    low, last = integer(low, "low"), integer(high, "high") - 1
    if not iinfo(dtype).min <= low <= last <= iinfo(dtype).max:
        raise InvalidArgumentError(f"The range from {low} up to {high} is empty, or does not fit in {dtype}.")
    return _draw("integers", "integral", shape, dtype, device, seed, low, last)


def permutation(x: int | Tensor, /, *, seed: Seed = None, device: str | None = None) -> Tensor:
    """Shuffle a range of integers, or the rows of a tensor.

    Args:
        x: An integer, to shuffle the numbers from 0 to `x - 1`, or a tensor, to shuffle along its first axis.
        seed: An integer, or a tensor of integers. Equal seeds give equal results. With None, each call draws a new
            seed.
        device: The name of the device that creates the tensor. By default, the current device scope decides.

    Returns:
        A new tensor that holds the numbers or the rows in a random order.
    """
    has_rows = getattr(x, "ndim", isinstance(x, list | tuple))
    if not has_rows:
        return _draw("permutation", "integral", integer(x, "x"), int64, device, seed)
    rows = as_tensor(x)
    with optional_device_scope(device):
        return take(rows, permutation(len(rows), seed=seed), axis=0)


def seed_operand(seed: Seed) -> int | Tensor:
    """Check a user's seed, and return it as the operand of a random op."""
    if seed is None:
        # The op "entropy" draws a new seed on the task, so a traced function gets a different one at each call.
        return run_op("entropy")
    if not isinstance(seed, Tensor):
        return integer(seed, "seed")
    if not isdtype(seed.dtype, "integral"):
        raise InvalidTypeError(f"A seed is made of integers, not of {seed.dtype}.")
    return seed


def _draw(
    name: str, kind: str, shape: Integers, dtype: DType, device: str | None, seed: Seed, *parameters: Any
) -> Tensor:
    """Issue the op `random_<name>` with a seed and the distribution's parameters.

    `kind` is the category of dtypes that the distribution supports, as `isdtype` names it.
    """
    if not isdtype(dtype, kind):
        raise InvalidTypeError(f"random.{name} gives numbers that are {kind}, and {dtype} is not.")
    with optional_device_scope(device):
        lengths = arguments.integers(shape, "A length")
        return run_op(f"random_{name}", seed_operand(seed), *parameters, shape=lengths, dtype=dtype_name(dtype))
