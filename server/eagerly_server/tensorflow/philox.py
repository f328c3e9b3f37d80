"""TensorFlow's random number generator and its distributions, so that a seed gives TensorFlow's values.

The generator is Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"). It is a function from a
64-bit key and a 128-bit counter to four 32-bit words, so any part of a stream can be computed without the parts before
it. NumPy's own Philox is the 4x64 variant, whose values differ.

A tensor is filled in *groups* of elements. A group is what four words make: four elements, or two of a 64-bit dtype.
Group `i` comes from the counter plus `i`. The truncated normal distribution rejects some values, so each of its groups
starts further on, and has a range of counters to itself.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagerly_core.ops.specs import Array, DType
from eagerly_server.tensorflow.memory import reserve

WORDS_PER_COUNTER = 4
RESERVED_PER_ELEMENT = 256
"""A stateful op advances its counter by this much for each element, and a truncated normal may use this many words."""

_GROUPS_PER_BLOCK = 8192  # Tensors are filled in blocks of this size, which bounds the temporary arrays.
_ROUNDS = 10
_MULTIPLIERS = np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64)
_KEY_INCREMENTS = np.arange(_ROUNDS, dtype=np.uint64)[:, None, None] * np.array([[0x9E3779B9], [0xBB67AE85]], np.uint64)
_SCRAMBLING_KEY = 0x02461E29_3EC8F720
_LOW_WORD = 0xFFFFFFFF
_MANTISSA_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}
_SMALLEST_LOGARITHM_ARGUMENT = 1e-7
_TRUNCATION = 2


class Philox(NamedTuple):
    """A position in a stream of random words: an unsigned 64-bit key, and an unsigned 128-bit counter."""

    key: int
    counter: int

    @classmethod
    def from_seeds(cls, first: int, second: int) -> "Philox":
        """Return the stream of a stateful op with these seeds."""
        return cls(first % 2**64, second % 2**64 << 64)

    @classmethod
    def from_scrambled_seeds(cls, first: int, second: int) -> "Philox":
        """Return the stream of a stateless op, for which similar seeds must give unrelated keys."""
        scrambler = cls(_SCRAMBLING_KEY, first % 2**64 | second % 2**64 << 64)
        return cls.from_seeds(*scrambler.integers(np.zeros(1, np.uint64), itemsize=8)[0].tolist())

    def skipped(self, count: int) -> "Philox":
        """Return the position that is this many counters further on."""
        return Philox(self.key, (self.counter + count) % 2**128)

    def integers(self, offsets: Array, itemsize: int) -> Array:
        """Return a row of random bits for the counter plus each uint64 offset: two uint64, or else four uint32."""
        start_high, start_low = map(np.uint64, divmod(self.counter, 2**64))
        low = offsets + start_low
        carry = low < start_low  # The low half of the counter has wrapped around.
        halves = np.stack([low, carry + start_high])
        even, odd = halves & _LOW_WORD, halves >> 32  # These are the words 0 and 2, and the words 1 and 3.
        key_words = np.array([[self.key & _LOW_WORD], [self.key >> 32]], np.uint64)
        for round_key in (key_words + _KEY_INCREMENTS) & _LOW_WORD:
            products = (even * _MULTIPLIERS)[::-1]
            even, odd = (products >> 32) ^ odd ^ round_key, products & _LOW_WORD
        joined = np.ascontiguousarray((even | odd << 32).T, "<u8")
        return joined if itemsize == 8 else joined.view("<u4")


Distribution = Callable[[Philox, Array, DType], Array]
"""A function that returns a row of values for each of the given group numbers. They are cast to the dtype later."""


def sample(distribution: Distribution, stream: Philox, shape: Sequence[int], dtype: DType) -> Array:
    """Return a new array of values from the distribution."""
    reserve(shape, dtype)
    result = np.empty(shape, dtype)
    elements = result.reshape(-1)
    group_size = _group_size(dtype)
    group_count = -(-elements.size // group_size)  # The division rounds up.
    for first in range(0, group_count, _GROUPS_PER_BLOCK):
        groups = np.arange(first, min(first + _GROUPS_PER_BLOCK, group_count), dtype=np.uint64)
        block = elements[first * group_size : (first + len(groups)) * group_size]
        block[:] = distribution(stream, groups, dtype).reshape(-1)[: block.size]
    return result


def full_integers(stream: Philox, groups: Array, dtype: DType) -> Array:
    """Draw integers from the whole range of a 32-bit or 64-bit dtype."""
    return stream.integers(groups, dtype.itemsize)


def integers_between(low: int, high: int) -> Distribution:
    """Return the uniform distribution of the integers from `low` up to, but not including, `high`."""

    def draw(stream: Philox, groups: Array, dtype: DType) -> Array:
        # The unsigned sum wraps around, and so does the later cast to a signed dtype.
        values: Array = stream.integers(groups, dtype.itemsize) % (high - low) + low % 256**dtype.itemsize
        return values

    return draw


def uniform(stream: Philox, groups: Array, dtype: DType) -> Array:
    """Draw floats from 0 up to, but not including, 1. Each is made of as many random bits as its mantissa has."""
    bits = stream.integers(groups, dtype.itemsize)
    precision = _MANTISSA_BITS[dtype.name]
    if dtype.itemsize == 8:
        bits = bits << 32 | bits >> 32  # A float64 takes its high bits from the first of its two words.
    values: Array = (bits & (2**precision - 1)).astype(_working_dtype(dtype)) * 2.0**-precision
    return values


def normal(stream: Philox, groups: Array, dtype: DType) -> Array:
    """Draw from the standard normal distribution, by the Box-Muller transform of each pair of uniform values."""
    values = uniform(stream, groups, _working_dtype(dtype))
    pairs = values.reshape(-1, 2)
    radii = np.sqrt(-2 * np.log(np.maximum(pairs[:, 0], _SMALLEST_LOGARITHM_ARGUMENT)))
    angles = (2 * math.pi * pairs[:, 1].astype(np.float64)).astype(values.dtype)
    return np.stack([radii * np.sin(angles), radii * np.cos(angles)], axis=1).reshape(values.shape)


def truncated_normal(stream: Philox, groups: Array, dtype: DType) -> Array:
    """Draw normal values for each group until it has enough that are within two standard deviations of 0."""
    group_size = _group_size(dtype)
    offsets = groups * (group_size * RESERVED_PER_ELEMENT // WORDS_PER_COUNTER)
    values = np.empty((len(groups), group_size), _working_dtype(dtype))
    counts = np.zeros(len(groups), np.intp)
    unfinished = np.arange(len(groups))
    while unfinished.size:
        for candidates in normal(stream, offsets[unfinished], dtype).T:
            is_accepted = (np.abs(candidates) < _TRUNCATION) & (counts[unfinished] < group_size)
            rows = unfinished[is_accepted]
            values[rows, counts[rows]] = candidates[is_accepted]
            counts[rows] += 1
        stream = stream.skipped(1)
        unfinished = np.flatnonzero(counts < group_size)
    return values


def _group_size(dtype: DType) -> int:
    return 2 if dtype.itemsize == 8 else 4


def _working_dtype(dtype: DType) -> np.dtype[Any]:
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
