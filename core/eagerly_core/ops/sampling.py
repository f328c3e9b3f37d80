"""The kernels of `eagerly.random`. The seed is an operand, so all of them except `entropy` are pure functions."""

import secrets
from typing import Any

import numpy as np

from eagerly_core.ops.specs import Array, Shape


def entropy(_: object) -> Array:
    """Return a fresh 64-bit seed from the operating system."""
    return np.asarray(secrets.randbits(64), np.uint64)


def uniform(seed: Any, low: float, high: float, *, shape: Shape, dtype: str) -> Any:
    """Draw samples uniformly from the interval that includes `low` and excludes `high`."""
    drawn = np.asarray(_generator(seed).uniform(low, high, shape), dtype)
    return np.minimum(drawn, np.nextafter(np.asarray(high, dtype), np.asarray(low, dtype)))  # Rounding can reach high.


def normal(seed: Any, mean: float, std: float, *, shape: Shape, dtype: str) -> Array:
    """Draw samples from a normal distribution."""
    return np.asarray(_generator(seed).normal(mean, std, shape), dtype)


def integers(seed: Any, low: int, last: int, *, shape: Shape, dtype: Any) -> Array:
    """Draw integers uniformly from `low` to `last`, including both."""
    return np.asarray(_generator(seed).integers(low, last, shape, dtype, endpoint=True))


def permutation(seed: Any, *, shape: Shape, dtype: str) -> Array:
    """Return the integers below `shape[0]` in a random order."""
    return _generator(seed).permutation(shape[0]).astype(dtype, copy=False)


def mask(like: Array, seed: Any, probability: float) -> Array:
    """Return booleans in the shape of `like`, each of which is True with the given probability."""
    return np.asarray(_generator(seed).random(like.shape, np.float32) < probability)


def _generator(seed: Any) -> "np.random.Generator":
    """Return a generator for a seed of one or more integers.

    NumPy pads a short seed with zeros. The number of integers is therefore prepended, so that [1] and [1, 0] differ.
    """
    numbers = np.array([np.size(seed), *(number % 2**64 for number in np.ravel(seed).tolist())], np.uint64)
    return np.random.default_rng(numbers.view(np.uint32))
