"""Tensors of every dtype reach our task and come back, and variables can be read and assigned."""

import numpy as np
import pytest
import tensorflow as tf

from tests.slow.tensorflow_ops.comparing import OURS, Stored, as_array, assert_same, compare, raises

TESTED = [
    "NoOp",
    "Const",
    "Identity",
    "IdentityN",
    "Snapshot",
    "StopGradient",
    "PreventGradient",
    "ReadVariableOp",
    "AssignVariableOp",
]

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128"


@pytest.mark.parametrize("dtype", [*DTYPES.split(), "string"])
def test_a_tensor_survives_as_an_input_and_as_a_constant(dtype):
    numbers = np.array([[0, 1, 100], [3, 3, 3]])
    whole = np.array([[b"", b"\0\xff", b"x" * 200], [b"a"] * 3], object) if dtype == "string" else numbers.astype(dtype)
    arrays = [whole, whole[1], whole[:0], whole[0, 1, ...], np.broadcast_to(whole[:1, :1], (40, 3))]
    for array in arrays:
        assert compare("Identity", is_exact=True, input=array)
    with tf.device(OURS):
        constants = tf.function(lambda: [tf.constant(array) for array in arrays], autograph=False)()
    for constant, array in zip(constants, arrays, strict=True):
        assert_same(as_array(constant), array, is_exact=True)


def test_identities():
    assert compare("IdentityN", input=[np.ones(2), np.int32(3)])
    for op in ("Snapshot", "StopGradient", "PreventGradient"):
        assert compare(op, input=np.ones(2))


def test_ops_without_an_effect():
    assert compare("NoOp") and compare("DisableCopyOnRead", resource=Stored(np.ones(2)))


def test_a_function_that_uses_a_variable_of_the_client_is_refused_with_the_reason():
    variable = tf.Variable(1.0)
    with tf.device(OURS), raises(tf.errors.UnimplementedError, match="uses a variable on the client"):
        tf.function(lambda: variable + 1, autograph=False)().numpy()


def test_reading_and_assigning():
    assert compare("ReadVariableOp", resource=Stored(np.ones(2)), dtype=tf.float64)
    assert compare("AssignVariableOp", resource=Stored(np.ones(2)), value=np.zeros(3))
    assert not compare("AssignVariableOp", resource=Stored(np.ones(2)), value=np.zeros(3), validate_shape=True)
    assert not compare("AssignVariableOp", resource=Stored(np.ones(2)), value=np.zeros(2, "int32"))
