"""The `ps` role under ParameterServerStrategy, with two of TensorFlow's workers."""

import functools

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from numpy.testing import assert_allclose, assert_array_equal

from tests.slow.tensorflow_clients.clusters import task_of, wait_for_tasks
from tests.slow.tensorflow_clients.strategies import SERVERS, connected_cluster, current

pytestmark = pytest.mark.usefixtures("client")

TOKENS = np.random.default_rng(0).integers(0, 10, (8, 2))
TARGETS = np.float32(TOKENS[:, :1] % 2)

OPTIMIZERS = {
    "adam": functools.partial(tf_keras.optimizers.Adam, 0.1),
    "legacy-adagrad": functools.partial(tf_keras.optimizers.legacy.Adagrad, 0.1),
}


@pytest.fixture(scope="module", params=SERVERS)
def client(request, data_root):
    with connected_cluster(request.param, data_roots=[data_root]) as cluster:
        yield cluster.client


def new_model():
    """Return a model with seeded initial values. The strategy shards its embedding table, and nothing else."""
    initializers, layers = tf_keras.initializers, tf_keras.layers
    return tf_keras.Sequential(
        [
            layers.Embedding(100, 4, initializers.RandomUniform(-1, 1, seed=1), input_length=2),
            layers.Flatten(),
            layers.Dense(4, "tanh", kernel_initializer=initializers.HeNormal(2)),
            layers.Dense(1, kernel_initializer=initializers.GlorotUniform(3)),
        ]
    )


def local_copy(model):
    copy = new_model()
    copy.set_weights(weights_of(model))
    return copy


def weights_of(model):
    """Return the model's weights, with the shards of the embedding table joined."""
    return [tf.convert_to_tensor(each).numpy() for each in (model.layers[0].embeddings, *model.weights[-4:])]


def assert_same_weights(actual, expected):
    for pair in zip(weights_of(actual), weights_of(expected), strict=True):
        assert_allclose(*pair, rtol=1e-3, atol=1e-4)


def train(model, optimizer):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(TOKENS) - TARGETS) ** 2)
    optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights, strict=True))
    return loss


def test_no_update_from_two_workers_is_lost():
    with current.strategy.scope():
        counts = [tf.Variable(0), tf.Variable(0)]
    wait_for_tasks()
    assert set(map(task_of, counts)) == {"/job:ps/task:0", "/job:ps/task:1"}
    step = tf.function(lambda: [count.assign_add(1) for count in counts])
    for _ in range(20):
        current.coordinator.schedule(step)
    current.coordinator.join()
    assert_array_equal([count.numpy() for count in counts], [20, 20])


def test_seeded_initializers_give_the_values_that_they_give_on_the_client():
    with current.strategy.scope():
        model = new_model()
    for actual, expected in zip(weights_of(model)[1:], weights_of(new_model())[1:], strict=True):
        assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_custom_loop_trains_as_it_does_on_the_client(name):
    with current.strategy.scope():
        model, optimizer = new_model(), OPTIMIZERS[name]()
    assert {task_of(shard) for shard in model.layers[0].embeddings.variables} == {"/job:ps/task:0", "/job:ps/task:1"}
    local_model, local_optimizer = local_copy(model), OPTIMIZERS[name]()
    step = tf.function(lambda: current.strategy.run(train, (model, optimizer)), autograph=False)
    for _ in range(3):
        assert_allclose(current.coordinator.schedule(step).fetch(), train(local_model, local_optimizer), rtol=1e-3)
    assert_same_weights(model, local_model)


def test_fit_runs_several_steps_in_each_execution():
    with current.strategy.scope():
        model = new_model()
        model.compile(tf_keras.optimizers.Adam(0.02), "mse", metrics=["mae"], steps_per_execution=4)
    data = tf_keras.utils.experimental.DatasetCreator(
        lambda _: tf.data.Dataset.from_tensors((TOKENS, TARGETS)).repeat()
    )
    losses = model.fit(data, epochs=2, steps_per_epoch=12, verbose=0).history["loss"]
    assert model.optimizer.iterations.numpy() == 24
    assert losses[-1] < losses[0] / 2, losses


def test_a_checkpoint_of_shards_is_restored_with_and_without_shards(tmp_path):
    table = np.arange(404, dtype=np.float32).reshape(101, 4)
    with current.strategy.scope():
        saved, sharded = tf.Variable(table), tf.Variable(np.zeros_like(table))
    whole = tf.Variable(np.zeros_like(table))
    wait_for_tasks()
    assert len(saved.variables) == 2
    path = tf.train.Checkpoint(table=saved).save(tmp_path / "shards")
    for restored in (sharded, whole):
        tf.train.Checkpoint(table=restored).restore(path).assert_consumed()
        assert_array_equal(tf.convert_to_tensor(restored), table)


def test_an_error_on_a_ps_reaches_the_coordinator_and_training_carries_on():
    with current.strategy.scope():
        table = tf.Variable([1.0, 2.0])
    wait_for_tasks()
    look_up = tf.function(lambda index: table.sparse_read(index) * 2)
    current.coordinator.schedule(look_up, [tf.constant([7])])
    with pytest.raises(tf.errors.InvalidArgumentError):
        current.coordinator.join()
    assert_array_equal(current.coordinator.schedule(look_up, [tf.constant([1])]).fetch(), [4])
