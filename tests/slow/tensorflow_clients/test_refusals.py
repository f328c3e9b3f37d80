"""What our tasks do not do is refused with UNIMPLEMENTED and the reason, which the task also logs."""

import pytest
import tensorflow as tf

from tests.slow.tensorflow_clients.clusters import TASK0, TASK1, Cluster, clear_errors, connect
from tests.slow.tensorflow_clients.strategies import create_strategy, current
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def workers():
    with Cluster({"worker": 2}, {}) as cluster:
        cluster.client.run(connect, cluster.jobs)
        yield cluster


def refusal_of(program, *arguments):
    """Return the message with which a program is refused, after checking that the task still works."""
    with pytest.raises(tf.errors.UnimplementedError) as caught, tf.experimental.async_scope():
        program(*arguments)
    clear_errors()
    with tf.device(TASK0):
        assert tf.add(1, 2).numpy() == 3
    return caught.value.message


def unknown_op():
    with tf.device(TASK0):
        return tf.image.adjust_hue(tf.ones([1, 1, 3]), 0.5)


def unknown_op_in_a_whole_function():
    with tf.device(TASK0):
        return tf.function(lambda x: tf.image.adjust_hue(x, 0.5))(tf.ones([1, 1, 3]))


def unknown_op_in_a_component():
    @tf.function
    def adjust(x):
        with tf.device(TASK0):
            x = tf.image.adjust_hue(x, 0.5)
        with tf.device(TASK1):
            return x + 1

    return adjust(tf.ones([1, 1, 3]))


def op_on_another_task():
    @tf.function
    def square(x):
        with tf.device(TASK1):
            return tf.square(x)

    with tf.device(TASK0):
        return square(tf.ones([2]))


def variable_on_another_task():
    with tf.device(TASK1):
        variable = tf.Variable(1.0)
    with tf.device(TASK0):
        return tf.function(lambda: variable + 1)()


def dataset():
    with tf.device(TASK0):
        return list(tf.data.Dataset.range(3))


def compiled_function():
    with tf.device(TASK0):
        return tf.function(tf.square, jit_compile=True)(tf.ones([2]))


def compiled_function_in_a_component():
    square = tf.function(tf.square, jit_compile=True)

    @tf.function
    def call(x):
        with tf.device(TASK0):
            return square(x)

    return call(tf.ones([2]))


def session(address):
    with tf.Graph().as_default(), tf.compat.v1.Session(f"grpc://{address}") as opened:
        return opened.run(tf.constant(1))


def step_on_a_worker():
    with current.strategy.scope():
        image = tf.Variable(tf.ones([1, 1, 3]))
    current.coordinator.schedule(tf.function(lambda: image.assign(tf.image.adjust_hue(image, 0.5))))
    with pytest.raises(tf.errors.UnimplementedError) as caught:
        current.coordinator.join()
    return caught.value.message


@pytest.mark.parametrize(
    "program, reason",
    [
        (unknown_op, "no kernel for TensorFlow's op AdjustHue"),
        (unknown_op_in_a_whole_function, "no kernel for TensorFlow's op AdjustHue"),
        (unknown_op_in_a_component, "no kernel for TensorFlow's op AdjustHue"),
        (op_on_another_task, "cannot split a function"),
        (variable_on_another_task, "cannot split a function"),
        (dataset, "does not run tf.data"),
        (compiled_function, "no XLA compiler"),
        (compiled_function_in_a_component, "no XLA compiler"),
    ],
)
def test_the_reason_is_in_the_error_and_in_the_log(workers, capsys, program, reason):
    assert reason in workers.client.run(refusal_of, program)
    log = []
    eventually(lambda: log.append(capsys.readouterr().err) or reason in "".join(log))


def test_a_tensorflow_1_session_is_refused(workers):
    assert "TensorFlow 1 sessions" in workers.client.run(refusal_of, session, workers.jobs["worker"][0])


def test_the_strategys_worker_role_is_refused():
    with Cluster({"ps": 1, "worker": 1}, {}) as cluster:
        cluster.client.run(create_strategy, cluster.jobs)
        assert "each worker must be TensorFlow's own server" in cluster.client.run(step_on_a_worker)
