"""Single ops, copies, variables and tapes, in both of TensorFlow's modes of execution."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.slow.tensorflow_clients.clusters import TASK0, TASK1, clear_errors, task_of

pytestmark = pytest.mark.usefixtures("client")
either_mode = pytest.mark.parametrize("mode", ["sync", "async"])

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3) / 4


def running(mode):
    return tf.experimental.async_scope() if mode == "async" else contextlib.nullcontext()


def test_the_client_lists_each_tasks_device():
    names = {device.name for device in tf.config.list_logical_devices()}
    assert names >= {f"/job:worker/replica:0/task:{index}/device:CPU:0" for index in range(2)}


@either_mode
def test_ops_run_on_the_task_that_is_named(mode):
    with running(mode), tf.device(TASK0):
        product = tf.matmul(MATRIX, MATRIX, transpose_b=True) + tf.ones([2, 2])
        first, second = tf.unstack(product)
        assert task_of(product) == task_of(second) == TASK0
        assert_array_equal([first.numpy(), second.numpy()], MATRIX @ MATRIX.T + 1)


@either_mode
def test_a_chain_of_ops_alternates_between_tasks(mode):
    with running(mode):
        total = tf.zeros([3])
        for step in range(40):
            with tf.device([TASK0, TASK1][step % 2]):
                total += step
        assert task_of(total) == TASK1
        assert_array_equal(total, [sum(range(40))] * 3)


@either_mode
def test_a_copy_keeps_its_dtype_and_shape(mode):
    values = [MATRIX, np.float16([1.5]), np.int64(-(2**40)), np.zeros((0, 3), np.int32), [True], [b"", b"\xff\0text"]]
    with running(mode):
        for value in values:
            original = copy = tf.constant(value)
            for task in (TASK0, TASK1, TASK0):
                with tf.device(task):
                    copy = tf.identity(copy)
            assert copy.dtype == original.dtype
            assert_array_equal(copy.numpy(), original.numpy(), strict=True)


def test_a_copy_can_exceed_64_mib():
    large = np.arange((65 << 20) // 4, dtype=np.int32)
    copy = tf.constant(large)
    for task in (TASK1, TASK0):
        with tf.device(task):
            copy = tf.identity(copy)
    assert np.array_equal(copy.numpy(), large)


@pytest.mark.parametrize(("mode", "reader"), [("sync", TASK0), ("sync", TASK1), ("async", TASK0)])
def test_the_program_carries_on_after_an_op_has_failed(mode, reader):
    assert_carries_on_after_a_failure(mode, reader)


# Two of TensorFlow's own tasks sometimes wait forever for this copy.
@pytest.mark.parametrize("client_of_workers", ["eagerly", "mixed"], indirect=True)
def test_the_program_carries_on_after_an_asynchronous_copy_of_a_failed_result():
    assert_carries_on_after_a_failure("async", TASK1)


def assert_carries_on_after_a_failure(mode, reader):
    with tf.device(TASK0):
        kept = tf.constant(MATRIX) + 1
        kept.numpy()
    with pytest.raises(tf.errors.OpError), running(mode):
        with tf.device(TASK0):
            failed = tf.gather(kept, [7])
        with tf.device(reader):
            (failed + 1).numpy()
    clear_errors()
    for task in (TASK0, TASK1):
        with running(mode), tf.device(task):
            assert_array_equal(kept * 2, (MATRIX + 1) * 2)


@either_mode
def test_a_variable_is_updated_and_earlier_reads_keep_their_values(mode):
    with running(mode):
        with tf.device(TASK0):
            variable = tf.Variable(tf.zeros([3, 2]))
        before = variable.read_value()
        variable.assign_add(tf.ones([3, 2]))
        variable.scatter_add(tf.IndexedSlices(tf.ones([2, 2]), [2, 2]))
        variable.scatter_update(tf.IndexedSlices([[5.0, 6.0]], [0]))
        variable.scatter_nd_update([[1, 1]], [9.0])
        with tf.device(TASK1):
            variable.assign_sub(tf.ones([3, 2]) * 2)
        assert task_of(variable) == TASK0
        assert_array_equal(variable.numpy(), [[3, 4], [-1, 7], [1, 1]])
        assert_array_equal(variable.sparse_read([1]), [[-1, 7]])
        assert_array_equal(before, np.zeros((3, 2)))


@either_mode
def test_a_tape_records_ops_on_two_tasks(mode):
    with running(mode):
        with tf.device(TASK0):
            weights = tf.Variable(MATRIX.T)
        with tf.GradientTape() as tape:
            with tf.device(TASK1):
                hidden = MATRIX @ weights + 1
            with tf.device(TASK0):
                loss = tf.reduce_mean(tf.tanh(hidden) ** 2)
        with tf.device(TASK0):
            gradient = tape.gradient(loss, weights)
        output = np.tanh(MATRIX @ MATRIX.T + 1)
        assert_allclose(gradient, MATRIX.T @ (output * (1 - output**2) / 2), rtol=1e-3)
