"""Kernels of the ops that draw random numbers. `philox.py` has the generator and the distributions.

Each distribution has up to three ops, which differ in where the stream comes from. A stateful op such as
`RandomUniform` keeps it between runs, `StatelessRandomUniform` derives it from a seed, and `StatelessRandomUniformV2`
is given its key and counter.
"""

import math
import secrets
import threading
from typing import Any

import numpy as np

from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.ops.specs import DTYPES, Array, DType
from eagerly_server.tensorflow import philox
from eagerly_server.tensorflow.kernels.table import implements
from eagerly_server.tensorflow.memory import reserve, reserve_bytes
from eagerly_server.tensorflow.philox import Distribution, Philox
from eagerly_server.tensorflow.variables import ResourceVariable

_PHILOX, _THREEFRY, _AUTO_SELECT = 1, 2, 3  # These are TensorFlow's numbers for the algorithms.
_FLOAT32, _UINT32, _UINT64 = DTYPES["float32"], DTYPES["uint32"], DTYPES["uint64"]
_SHUFFLE_BYTES_PER_ROW = 96  # A shuffle holds two lists of Python integers.

_STATE_LOCK = threading.Lock()
"""Guards the stream of every stateful op, because a small run of an op can overlap a large run on another thread."""


def _implement_floats(distribution: Distribution, stateful: str, stateless: str) -> None:
    """Enter the three ops of a distribution of floats in the table."""

    @implements(stateful)
    def draw_from_state(shape: Array, *, dtype: DType, state: dict[str, Any], seed: int = 0, seed2: int = 0) -> Array:
        return _sample_and_advance(distribution, _lengths(shape), dtype, state, (seed, seed2))

    @implements(stateless)
    def draw_from_seed(shape: Array, seed: Array, *, dtype: DType = _FLOAT32) -> Array:
        return philox.sample(distribution, _stream_from_seed(seed), _lengths(shape), dtype)

    @implements(f"{stateless}V2")
    def draw_from_key(shape: Array, key: Array, counter: Array, algorithm: Array, *, dtype: DType = _FLOAT32) -> Array:
        return philox.sample(distribution, _stream_from_key(key, counter, algorithm), _lengths(shape), dtype)


_implement_floats(philox.uniform, "RandomUniform", "StatelessRandomUniform")
_implement_floats(philox.normal, "RandomStandardNormal", "StatelessRandomNormal")
_implement_floats(philox.truncated_normal, "TruncatedNormal", "StatelessTruncatedNormal")


@implements("RandomUniformInt")
def _integers_from_state(
    shape: Array, low: Array, high: Array, *, state: dict[str, Any], seed: int = 0, seed2: int = 0
) -> Array:
    return _sample_and_advance(_integers_between(shape, low, high), _lengths(shape), low.dtype, state, (seed, seed2))


@implements("StatelessRandomUniformInt")
def _integers_from_seed(shape: Array, seed: Array, low: Array, high: Array) -> Array:
    return philox.sample(_integers_between(shape, low, high), _stream_from_seed(seed), _lengths(shape), low.dtype)


@implements("StatelessRandomUniformIntV2")
def _integers_from_key(shape: Array, key: Array, counter: Array, algorithm: Array, low: Array, high: Array) -> Array:
    stream = _stream_from_key(key, counter, algorithm)
    return philox.sample(_integers_between(shape, low, high), stream, _lengths(shape), low.dtype)


@implements("StatelessRandomUniformFullInt")
def _full_integers_from_seed(shape: Array, seed: Array, *, dtype: DType = _UINT64) -> Array:
    return philox.sample(philox.full_integers, _stream_from_seed(seed), _lengths(shape), dtype)


@implements("StatelessRandomUniformFullIntV2")
def _full_integers_from_key(
    shape: Array, key: Array, counter: Array, algorithm: Array, *, dtype: DType = _UINT64
) -> Array:
    return philox.sample(philox.full_integers, _stream_from_key(key, counter, algorithm), _lengths(shape), dtype)


@implements("StatelessRandomGetKeyCounter", outputs="key counter")
def _key_and_counter(seed: Array) -> tuple[Array, Array]:
    stream = _stream_from_seed(seed)
    return np.array([stream.key], np.uint64), _split_counter(stream)


@implements("StatelessRandomGetAlg")
def _algorithm() -> Array:
    return np.array(_PHILOX, np.int32)


@implements("RngReadAndSkip")
def _read_and_skip(variable: ResourceVariable, algorithm: Array, element_count: Array) -> Array:
    """Return the state of a `tf.random.Generator`, which is its counter and then its key, and advance the counter."""
    if variable.read().dtype != np.int64 or variable.read().ndim != 1 or element_count.ndim:
        raise InvalidArgumentError("the generator's state must be a vector of int64, and delta must be a scalar")
    state = variable.writable().view(np.uint64)  # Writing to this view changes the variable.
    stream = _stream_from_key(state[2:3], state[:2], algorithm)
    previous = state[:3].astype(np.int64)
    state[:2] = _split_counter(stream.skipped(int(element_count) * philox.RESERVED_PER_ELEMENT % 2**64))
    return previous


@implements("RandomShuffle")
def _shuffle(value: Array, *, state: dict[str, Any], seed: int = 0, seed2: int = 0) -> Array:
    if value.size <= 1 or len(value) <= 1:
        return value
    reserve_bytes(value.nbytes + len(value) * _SHUFFLE_BYTES_PER_ROW)
    swap_count = len(value) - 1
    order = list(range(len(value)))
    stream = _advance(state, (seed, seed2), math.ceil(swap_count / philox.WORDS_PER_COUNTER))
    for row, word in enumerate(philox.sample(philox.full_integers, stream, [swap_count], _UINT32).tolist()):
        other = row + word % (len(order) - row)
        order[row], order[other] = order[other], order[row]
    return value[order]


def _sample_and_advance(
    distribution: Distribution, shape: list[int], dtype: DType, state: dict[str, Any], seeds: tuple[int, int]
) -> Array:
    reserve(shape, dtype)  # This may stop the kernel, so it comes before the stream advances.
    stream = _advance(state, seeds, math.prod(shape) * philox.RESERVED_PER_ELEMENT)
    return philox.sample(distribution, stream, shape, dtype)


def _advance(state: dict[str, Any], seeds: tuple[int, int], count: int) -> Philox:
    """Return a stateful op's stream, and advance it by this many counters. Two seeds of 0 ask for random seeds."""
    with _STATE_LOCK:
        if "stream" not in state:
            if not any(seeds):
                seeds = secrets.randbits(64), secrets.randbits(64)
            state["stream"] = Philox.from_seeds(*seeds)
        stream: Philox = state["stream"]
        state["stream"] = stream.skipped(count)
    return stream


def _stream_from_seed(seed: Array) -> Philox:
    if seed.shape != (2,):
        raise InvalidArgumentError(f"the seed must have the shape [2], not {list(seed.shape)}")
    return Philox.from_scrambled_seeds(*seed.tolist())


def _stream_from_key(key: Array, counter: Array, algorithm: Array) -> Philox:
    if algorithm.tolist() == _THREEFRY:
        raise UnimplementedError("the ThreeFry algorithm needs XLA. Use alg='philox'")
    if algorithm.tolist() not in (_PHILOX, _AUTO_SELECT):
        raise InvalidArgumentError(f"{algorithm} is not the number of a random number algorithm")
    if key.shape != (1,) or counter.ndim != 1 or len(counter) < 2:
        raise InvalidArgumentError(
            f"Philox needs a key of shape [1] and a counter of shape [2], not {list(key.shape)} and "
            f"{list(counter.shape)}"
        )
    return Philox(int(key[0]), int(counter[0]) | int(counter[1]) << 64)


def _split_counter(stream: Philox) -> Array:
    return np.array([stream.counter % 2**64, stream.counter >> 64], np.uint64)


def _integers_between(shape: Array, low: Array, high: Array) -> Distribution:
    """Return the distribution for these bounds. TensorFlow allows an empty range if the result is empty too."""
    if low.ndim or high.ndim or (low >= high and shape.all()):
        raise InvalidArgumentError(f"minval and maxval must be scalars with minval < maxval, not {low} and {high}")
    return philox.integers_between(int(low), int(high))


def _lengths(shape: Array) -> list[int]:
    if shape.ndim != 1:
        raise InvalidArgumentError(f"the shape must be a vector, but it has the shape {list(shape.shape)}")
    return list(map(int, shape))
