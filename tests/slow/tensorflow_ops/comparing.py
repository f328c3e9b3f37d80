"""Runs an op on our task and in this process's TensorFlow, and compares the results or the errors."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from tests.slow.tensorflow_clients.clusters import clear_errors

OURS, THEIRS = "/job:worker/task:0/device:CPU:0", "/job:localhost/task:0/device:CPU:0"
TOLERANCES = {
    "float64": 1e-10,
    "complex128": 1e-10,
    "float32": 2e-5,
    "complex64": 2e-5,
    "float16": 4e-3,
    "bfloat16": 3e-2,
}


class Stored:
    """An input that is passed as the handle of a new variable with this value. Its final value is compared too."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return f"Stored({self.value!r})"


def compare(op, is_exact=False, **arguments):
    """Assert that `tf.raw_ops.<op>(**arguments)` gives the same dtypes, shapes and values, or the same class of error.

    Give tensors as NumPy arrays. Return whether the op succeeded.
    """
    expected, actual = (_outcome(op, arguments, device) for device in (THEIRS, OURS))
    label = f"{op}({arguments})"
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        assert type(actual) is type(expected), f"{label} gave {actual!r}, and TensorFlow gives {expected!r}"
        return False
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same(ours, theirs, label, is_exact)
    return True


@contextlib.contextmanager
def raises(error_class, match=None):
    """Assert that the block raises the error, as `pytest.raises` does, and keep that error from affecting later ops."""
    with pytest.raises(error_class, match=match):
        yield
    clear_errors()


def assert_same(ours, theirs, label="", is_exact=False):
    """Assert that two arrays have the same dtype and shape, and the same values apart from rounding."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), label
    if is_exact or theirs.dtype.name not in TOLERANCES:
        np.testing.assert_array_equal(_comparable(ours), _comparable(theirs), err_msg=label)
    else:
        tolerance = TOLERANCES[theirs.dtype.name]
        np.testing.assert_allclose(_comparable(ours), _comparable(theirs), tolerance, tolerance, err_msg=label)


def as_array(tensor):
    return np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype)


def _outcome(op, arguments, device):
    """Return the op's results and then the values of its variables, or else its error."""
    with tf.device(device):
        variables = {name: tf.Variable(value.value) for name, value in arguments.items() if isinstance(value, Stored)}
        inputs = arguments | {name: variable.handle for name, variable in variables.items()}
        try:
            results = [result for result in tf.nest.flatten(getattr(tf.raw_ops, op)(**inputs)) if result is not None]
            assert all(result.device.startswith(device.partition("/task")[0]) for result in results)
            if device == OURS and not results:
                # Nothing else reports the error of an op that has no result, and the client forgets it at its next op.
                context.async_wait()
            return [as_array(tensor) for tensor in (*results, *(variable.value() for variable in variables.values()))]
        except tf.errors.OpError as error:
            clear_errors()
            return error


def _comparable(array):
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
