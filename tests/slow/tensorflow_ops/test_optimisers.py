"""The fused optimiser ops, and Keras's optimisers as a whole, change variables as they do in TensorFlow."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.slow.tensorflow_ops.comparing import OURS, THEIRS, Stored, as_array, assert_same, compare

DENSE_ONLY = ["GradientDescent", "Adam", "AdamWithAmsgrad", "AdaMax"]
BOTH = ["Momentum", "KerasMomentum", "Adagrad", "AdagradV2", "Adadelta", "RMSProp", "CenteredRMSProp", "Ftrl", "FtrlV2"]
TESTED = [f"ResourceApply{name}" for name in DENSE_ONLY + BOTH] + [f"ResourceSparseApply{name}" for name in BOTH]

SLOTS = {"m", "v", "vhat", "accum", "accum_update", "ms", "mom", "linear"}
FLAGS = {"use_nesterov": True, "update_slots": False, "multiply_linear_by_lr": True}


def arguments_for(op, shape, dtype, rows):
    """Return random inputs for an op, in ranges for which every optimiser is well conditioned."""
    generator, arguments = np.random.default_rng(0), {}
    for name, parameter in inspect.signature(getattr(tf.raw_ops, op)).parameters.items():
        if name in ("var", "mg") or name in SLOTS:
            bounds = (0.5, 1) if name in SLOTS else (-0.3, 0.3)
            arguments[name] = Stored(generator.uniform(*bounds, shape).astype(dtype))
        elif name in ("grad", "delta"):
            gradient_shape = (len(rows), *shape[1:]) if "Sparse" in op else shape
            arguments[name] = generator.uniform(-1, 1, gradient_shape).astype(dtype)
        elif name == "indices":
            arguments[name] = np.array(rows, "int64")
        elif parameter.default is parameter.empty:
            arguments[name] = np.array(generator.uniform(0.2, 0.8) * (-1 if name == "lr_power" else 1), dtype)
    return arguments


@pytest.mark.parametrize("op", TESTED)
def test_a_fused_op(op):
    flags = {
        name: value for name, value in FLAGS.items() if name in inspect.signature(getattr(tf.raw_ops, op)).parameters
    }
    assert compare(op, **arguments_for(op, (4, 3), "float32", [3, 0, 3, 1, 3, 0]))
    assert compare(op, **arguments_for(op, (5,), "float64", [4, 2]), **flags)
    assert compare(op, **arguments_for(op, (2, 2), "float16", [1]))
    assert compare(op, **arguments_for(op, (2,) if "Sparse" in op else (), "float32", []))


def test_inputs_that_fused_ops_refuse():
    for op, change in [
        ("ResourceApplyAdam", {"grad": np.ones(3)}),
        ("ResourceApplyAdam", {"lr": np.ones(2)}),
        ("ResourceSparseApplyFtrl", {"lr": np.float64(0)}),
        ("ResourceSparseApplyFtrlV2", {"l1": np.float64(-1)}),
        ("ResourceSparseApplyKerasMomentum", {"indices": [4]}),
        ("ResourceSparseApplyAdagradV2", {"indices": [0, 1]}),
        ("ResourceSparseApplyRMSProp", {"ms": Stored(np.ones((5, 3)))}),
    ]:
        assert not compare(op, **arguments_for(op, (4, 3), "float64", [0]) | change)


COMMON = [
    ("SGD", {"momentum": 0.9, "nesterov": True, "clipnorm": 1.0}),
    ("Adam", {"amsgrad": True, "clipvalue": 0.5}),
    ("RMSprop", {"momentum": 0.9, "centered": True}),
    *[(name, {}) for name in ("Adadelta", "Adagrad", "Adamax", "Ftrl", "Nadam")],
]
# With these options, a legacy optimiser sends other ops than it does with those above.
LEGACY = [*COMMON, ("SGD", {}), ("RMSprop", {}), ("Adam", {"global_clipnorm": 1.0})]
NEWER = [*COMMON, ("AdamW", {"use_ema": True}), ("Adafactor", {}), ("Lion", {})]


@pytest.mark.parametrize(
    ("module", "cases"),
    [
        (keras.optimizers, [*NEWER, ("Lamb", {}), ("Muon", {})]),
        (tf_keras.optimizers, NEWER),
        (tf_keras.optimizers.legacy, LEGACY),
    ],
    ids=["keras", "tf_keras", "legacy"],
)
def test_the_standard_optimisers(module, cases):
    for name, options in cases:
        expected, actual = (train(module, name, options, device) for device in (THEIRS, OURS))
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs, f"{name}({options})")


def train(module, name, options, device):
    """Return two variables after two steps, in which one has dense gradients and the other has sparse gradients."""
    generator = np.random.default_rng(0)

    def draw(*shape):
        return tf.constant(generator.normal(size=shape), tf.float32)

    with tf.device(device):
        variable_class = keras.Variable if module is keras.optimizers else tf.Variable
        variables = [variable_class(draw(3)), variable_class(draw(4, 3))]
        optimiser = getattr(module, name)(learning_rate=0.1, **options)
        for rows in ([3, 0, 3], [1, 3]):
            sparse = tf.IndexedSlices(draw(len(rows), 3), tf.constant(rows), tf.constant([4, 3]))
            optimiser.apply_gradients(zip([draw(3), sparse], variables, strict=True))
        return [as_array(tf.convert_to_tensor(variable)) for variable in variables]
