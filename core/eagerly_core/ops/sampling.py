"""The kernels of `eagerly.random`. They are pure: the seed is an operand."""

import secrets
from typing import Any

import numpy as np

from eagerly_core.ops.specs import Array, Shape


def entropy(_: object) -> Array:
    return np.asarray(secrets.randbits(64), np.uint64)


def uniform(seed: Any, low: float, high: float, *, shape: Shape, dtype: str) -> Any:
    drawn = np.asarray(_generator(seed).uniform(low, high, shape), dtype)
    return np.minimum(drawn, np.nextafter(np.asarray(high, dtype), np.asarray(low, dtype)))  # Rounding can reach high.


def normal(seed: Any, mean: float, std: float, *, shape: Shape, dtype: str) -> Array:
    return np.asarray(_generator(seed).normal(mean, std, shape), dtype)


def integers(seed: Any, low: int, last: int, *, shape: Shape, dtype: Any) -> Array:
    return np.asarray(_generator(seed).integers(low, last, shape, dtype, endpoint=True))


def permutation(seed: Any, *, shape: Shape, dtype: str) -> Array:
    return _generator(seed).permutation(shape[0]).astype(dtype, copy=False)


def _generator(seed: Any) -> "np.random.Generator":
    numbers = np.array([np.size(seed), *(number % 2**64 for number in np.ravel(seed).tolist())], np.uint64)
    return np.random.default_rng(numbers.view(np.uint32))
