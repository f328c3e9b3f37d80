"""`tf.train.Checkpoint` of variables on the tasks, each of which reads and writes its own shard."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

from tests.slow.tensorflow_clients.clusters import CLIENT, TASK0, TASK1, wait_for_tasks

pytestmark = pytest.mark.usefixtures("client")

VALUES = {"matrix": np.arange(6, dtype=np.float32).reshape(2, 3), "step": np.int64(2**40), "mask": np.array([True])}


def variables_on(tasks, initial):
    variables = {}
    for task, (name, value) in zip(tasks, VALUES.items(), strict=True):
        with tf.device(task):
            variables[name] = tf.Variable(initial(value))
    wait_for_tasks()
    return variables


@pytest.mark.parametrize(
    "savers, restorers",
    [([TASK0, TASK1, TASK0], [TASK1, TASK0, CLIENT]), ([CLIENT] * 3, [TASK0] * 3)],
    ids=["from-tasks", "from-client"],
)
def test_variables_are_restored_on_other_tasks(tmp_path, savers, restorers):
    path = tf.train.Checkpoint(**variables_on(savers, np.array)).save(tmp_path / "model")
    restored = variables_on(restorers, np.zeros_like)
    tf.train.Checkpoint(**restored).restore(path).assert_consumed()
    for name, value in VALUES.items():
        assert_array_equal(restored[name].numpy(), value, strict=True)
        assert_array_equal(tf.train.load_variable(path, f"{name}/.ATTRIBUTES/VARIABLE_VALUE"), value)


def test_a_variable_is_restored_as_it_is_created(tmp_path):
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(**variables_on([TASK0] * 3, np.array)), tmp_path, 1)
    manager.save()
    later = tf.train.Checkpoint()
    later.restore(manager.save()).expect_partial()
    with tf.device(TASK0):
        later.matrix = tf.Variable(tf.zeros([2, 3]))
    assert_array_equal(later.matrix.numpy(), VALUES["matrix"])
