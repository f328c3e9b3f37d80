"""A seed gives TensorFlow's values: exactly for uniform values, and apart from rounding for normal ones."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.slow.tensorflow_ops.comparing import OURS, THEIRS, Stored, as_array, assert_same, compare

FLOAT_OPS = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
}
STATELESS = [*FLOAT_OPS.values(), "StatelessRandomUniformInt", "StatelessRandomUniformFullInt"]
TESTED = [
    *FLOAT_OPS,
    *STATELESS,
    *[f"{op}V2" for op in STATELESS],
    "RandomShuffle",
    "RandomUniformInt",
    "RngReadAndSkip",
    "StatelessRandomGetAlg",
    "StatelessRandomGetKeyCounter",
]

# Both halves of this counter wrap around within a few elements.
KEYED = {"key": np.array([2**63 + 12345], "uint64"), "counter": np.array([2**64 - 3, 2**64 - 1], "uint64"), "alg": 3}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("stateful", "stateless"), FLOAT_OPS.items())
def test_floats(stateful, stateless, dtype):
    options = {"is_exact": "Uniform" in stateful, "dtype": dtype}
    # The largest shape takes several blocks, and stops the kernel on the I/O thread before it runs on another.
    for shape in ([], [0, 2], [70_001 if dtype == "float32" else 101], [3, 5]):
        assert compare(stateful, shape=np.array(shape, "int32"), seed=-7, seed2=2**40, **options)
    assert compare(stateless, shape=[7, 9], seed=[-1, 5], **options)
    assert compare(f"{stateless}V2", shape=[63], **KEYED, **options)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers(dtype):
    for low, high in [(-3, 10), (np.iinfo(dtype).min, np.iinfo(dtype).max), (5, 5)]:
        options = {"shape": [3, 5], "minval": np.array(low, dtype), "maxval": np.array(high, dtype)}
        assert compare("RandomUniformInt", seed=1, **options) == (low < high)
        assert compare("StatelessRandomUniformInt", seed=[1, 2], **options) == (low < high)
        assert compare("StatelessRandomUniformIntV2", **KEYED, **options) == (low < high)
    assert compare("RandomUniformInt", **options | {"shape": [0]})
    for name in (dtype, f"u{dtype}"):
        assert compare("StatelessRandomUniformFullInt", shape=[7], seed=[1, 2], dtype=name)
        assert compare("StatelessRandomUniformFullIntV2", shape=[7], dtype=name, **KEYED)


def test_keys_and_counters():
    assert compare("StatelessRandomGetAlg")
    for seed in (np.array([-1, 2], "int32"), np.array([2**62, -(2**40)], "int64")):
        assert compare("StatelessRandomGetKeyCounter", seed=seed)
    for state, delta in [([1, 2, 3], 5), ([-1, -1, -9], 2**60 + 1)]:
        assert compare("RngReadAndSkip", resource=Stored(np.array(state)), alg=1, delta=np.uint64(delta))


def test_inputs_that_are_refused():
    assert not compare("StatelessRandomGetKeyCounter", seed=[1, 2, 3])
    assert not compare("RngReadAndSkip", resource=Stored(np.array([1, 2])), alg=1, delta=np.uint64(1))
    for change in ({"shape": [-1]}, {"shape": [[1]]}, {"alg": 2}, {"alg": 9}, {"counter": np.ones(1, "uint64")}):
        assert not compare("StatelessRandomUniformV2", **{"shape": [2]} | KEYED | change)


def test_shuffling():
    for value in (np.arange(50), np.arange(12).reshape(6, 2), np.zeros((3, 0), "int64"), np.int64(1), np.arange(9)):
        assert compare("RandomShuffle", value=value, seed=3, seed2=4)


def test_ops_without_a_seed_differ():
    with tf.device(OURS):
        functions = [tf.function(lambda: tf.random.uniform([8]), autograph=False) for _ in range(2)]
        assert len({function().numpy().tobytes() for function in functions * 2}) == 4


def test_a_generator():
    def draws(device):
        with tf.device(device):
            generator = tf.random.Generator.from_seed(5)
            values = [generator.normal([5]), generator.uniform([5]), generator.split(2)[1].truncated_normal([5])]
            return list(map(as_array, values))

    for ours, theirs in zip(draws(OURS), draws(THEIRS), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("module", [keras.initializers, tf_keras.initializers], ids=["keras", "tf_keras"])
def test_the_standard_initialisers(module):
    scaled = [family + kind for family in ("Glorot", "He", "Lecun", "Random") for kind in ("Normal", "Uniform")]
    seeded = [getattr(module, name)(seed=3) for name in (*scaled, "TruncatedNormal", "VarianceScaling", "Orthogonal")]
    for initialiser in (*seeded, module.Zeros(), module.Ones(), module.Constant(2.5), module.Identity()):
        for shape in ((6, 4), (3, 5)):
            with tf.device(THEIRS):
                expected = as_array(initialiser(shape))
            with tf.device(OURS):
                assert_same(as_array(initialiser(shape)), expected, type(initialiser).__name__)
