"""`tf.function` on one task, which gets the function whole, and across tasks, which each get a component of it."""

import concurrent.futures

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.slow.tensorflow_clients.clusters import CLIENT, TASK0, TASK1, clear_errors, task_of, wait_for_tasks

pytestmark = pytest.mark.usefixtures("client")

# Each layout gives the task on which a function is called, and the two tasks on which it places its ops.
WHOLE, SPLIT, SWAPPED = (TASK0, TASK0, TASK0), (CLIENT, TASK0, TASK1), (CLIENT, TASK1, TASK0)
any_layout = pytest.mark.parametrize("layout", [WHOLE, SPLIT], ids=["whole", "split"])

INPUTS = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


def on(task, function, *arguments):
    with tf.device(task):
        return function(*arguments)


def assert_runs_as_on_the_client(build, layout, *calls):
    """Check that the function that `build(first, second)` returns gives the results of running it eagerly here."""
    caller, first, second = layout
    remote, local = tf.function(build(first, second), autograph=False), build(CLIENT, CLIENT)
    wait_for_tasks()
    for call in calls:
        arguments = list(map(tf.constant, call))
        actual, expected = on(caller, remote, *arguments), local(*arguments)
        tf.nest.map_structure(lambda *pair: assert_allclose(*pair, rtol=1e-4, atol=1e-6, strict=True), actual, expected)


@any_layout
def test_dense_layers_and_their_gradients(layout):
    def build(first, second):
        weights, bias = on(first, tf.Variable, INPUTS[:3]), on(second, tf.Variable, INPUTS[3])

        @tf.function(autograph=False)
        def layer(x):
            return tf.nn.relu(tf.nn.bias_add(x @ weights, bias))

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(on(second, layer, on(first, layer, x)))
            gradients = tape.gradient(loss, [weights, bias])
            weights.assign_sub(0.01 * gradients[0])
            return loss, gradients

        return step

    assert_runs_as_on_the_client(build, layout, [INPUTS], [INPUTS])


@any_layout
def test_cond_runs_only_the_side_effects_of_its_branch(layout):
    def build(first, second):
        count = on(second, tf.Variable, 0)

        def positive(x):
            count.assign_add(1)
            return on(second, tf.square, x)

        def choose(x):
            x = on(first, tf.add, x, 1.0)
            return tf.cond(x > 0, lambda: positive(x), lambda: on(first, tf.negative, x)), count.read_value()

        return choose

    assert_runs_as_on_the_client(build, layout, [2.0], [-5.0], [3.0])


@any_layout
def test_switch_case(layout):
    def build(first, second):
        def choose(index, x):
            branches = [lambda: on(first, tf.square, x), lambda: on(second, tf.negative, x), lambda: x + 1]
            return on(first, tf.switch_case, index, branches)

        return choose

    assert_runs_as_on_the_client(build, layout, *([index, 3.0] for index in (0, 1, 2, 9)))


# In the mixed cluster, swapping the tasks decides whether ours or TensorFlow's evaluates the loops' conditions.
@pytest.mark.parametrize(
    "layout, parallel_iterations", [(WHOLE, 10), (SPLIT, 10), (SWAPPED, 1)], ids=["whole", "split", "swapped"]
)
def test_nested_loops_with_a_branch(layout, parallel_iterations):
    def build(first, second):
        count = on(second, tf.Variable, 0)

        def repeat(times, body, value):
            def iterate(index, value):
                return index + 1, body(index, value)

            loop = tf.while_loop(lambda index, _: index < times, iterate, [0, value], None, parallel_iterations)
            return loop[1]

        def inner(index, value):
            count.assign_add(1)
            return on(second, tf.add, on(first, tf.multiply, value, 0.9), tf.cast(index, tf.float32))

        def outer(index, value):
            return tf.cond(index % 3 == 2, lambda: on(second, tf.negative, value), lambda: repeat(index, inner, value))

        return lambda times: (on(first, repeat, times, outer, tf.ones([2])), count.read_value())

    assert_runs_as_on_the_client(build, layout, [0], [1], [7])


@any_layout
def test_the_gradient_of_a_loop_and_a_branch(layout):
    def build(first, second):
        def differentiate(x, times):
            with tf.GradientTape() as tape:
                tape.watch(x)
                _, y = tf.while_loop(
                    lambda index, _: index < times,
                    lambda index, y: (index + 1, on(second, tf.tanh, on(first, tf.multiply, y, x))),
                    [0, x],
                )
                y = tf.cond(times > 1, lambda: on(first, tf.square, y * x), lambda: on(second, tf.exp, y + x))
            return tape.gradient(y, x)

        return differentiate

    assert_runs_as_on_the_client(build, layout, [INPUTS[0], 0], [INPUTS[0], 3])


@any_layout
def test_a_function_can_be_called_again_after_it_has_failed(layout):
    caller, first, second = layout

    @tf.function
    def look_up(index):
        return on(second, tf.square, on(first, tf.gather, tf.range(3.0), index))

    for _ in range(2):
        with pytest.raises(tf.errors.OpError):
            on(caller, look_up, tf.constant([7])).numpy()
        clear_errors()
        assert_array_equal(on(caller, look_up, tf.constant([2])), [4])


def test_a_failed_assertion_reaches_the_caller():
    @tf.function
    def check(x):
        with tf.device(TASK0):
            tf.debugging.assert_positive(x * 2, message="The input must be positive")
        return on(TASK1, tf.square, x)

    assert_array_equal(check(tf.constant(3.0)), 9)
    with pytest.raises(tf.errors.InvalidArgumentError, match="The input must be positive"):
        check(tf.constant(-3.0)).numpy()
    clear_errors()


def test_a_whole_function_takes_arguments_from_other_tasks():
    arguments = [on(task, tf.add, INPUTS, 1.0) for task in (CLIENT, TASK0, TASK1)]
    total = on(TASK0, tf.function(lambda x, y, z: x + y * z), *arguments)
    assert task_of(total) == TASK0
    assert_allclose(total, (INPUTS + 1) * (INPUTS + 2), atol=1e-5)


def test_a_tape_differentiates_a_whole_function():
    with tf.device(TASK0):
        x = tf.Variable(INPUTS)
        with tf.GradientTape() as tape:
            loss = tf.function(lambda: tf.reduce_sum(tf.sin(x) * x))()
        assert_allclose(tape.gradient(loss, x), np.cos(INPUTS) * INPUTS + np.sin(INPUTS), atol=1e-5)


def test_threads_call_one_split_function_at_once():
    function = tf.function(lambda x: on(TASK0, tf.add, on(TASK1, tf.square, on(TASK0, tf.negative, x)), x))
    concrete = function.get_concrete_function(tf.TensorSpec([], tf.int32))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: int(concrete(tf.constant(x))), range(24)))
    assert results == [x * x + x for x in range(24)]


@any_layout
def test_a_keras_3_training_step(layout):
    def dense(units, inputs, activation):
        layer = keras.layers.Dense(units, activation, kernel_initializer=keras.initializers.GlorotUniform(units))
        layer.build((None, inputs))
        return layer

    def build(first, second):
        hidden, output = on(first, dense, 4, 3, "relu"), on(second, dense, 2, 4, None)
        variables = [*hidden.trainable_variables, *output.trainable_variables]
        optimizer = on(first, keras.optimizers.Adam, 0.1)
        on(first, optimizer.build, variables)
        loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

        def step(x, labels):
            with tf.GradientTape() as tape:
                loss = loss_of(labels, on(second, output, on(first, hidden, x)))
            optimizer.apply(tape.gradient(loss, variables), variables)
            return loss

        return step

    assert_runs_as_on_the_client(build, layout, *[[INPUTS, np.int32(INPUTS[:, 0] > 0)]] * 3)
