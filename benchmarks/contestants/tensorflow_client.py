"""An unmodified TensorFlow client of running tasks. Each measurement names the ps task that it uses.

The one argument is the cluster, as JSON. If that has workers, the client uses ParameterServerStrategy.
"""

import functools
import json
import os
import sys
import time

import numpy as np
import tensorflow as tf

from benchmarks.contestants import embedding_model as model
from benchmarks.contestants.measuring import require, seconds_each, serve
from benchmarks.contestants.tensorflow_embedding import read_rows, training_function

ROWS = 4_000
LAYERS, WIDTH = 40, 16

cluster = tf.train.ClusterSpec(json.loads(sys.argv[1]))
if "worker" in cluster.jobs:
    os.environ["GRPC_FAIL_FAST"] = "use_caller"  # TensorFlow's guide to parameter-server training asks for this.
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
    coordinator = tf.distribute.coordinator.ClusterCoordinator(tf.distribute.ParameterServerStrategy(resolver))
else:
    tf.config.experimental_connect_to_cluster(cluster)


def ps(task):
    return tf.device(f"/job:ps/replica:0/task:{task}/device:CPU:0")


def round_trip(task, count):
    """Return the seconds for one op on the task, with the read of its result."""
    with ps(task):
        ones = tf.ones((4, 4)) + 0
        return seconds_each(lambda: require((ones + ones).numpy()[0, 0] == 2, "the sum"), count)


def run_steps(train, batches, steps):
    """Schedule the steps, and return the seconds for each, and the last loss."""
    start = time.perf_counter()
    losses = [coordinator.schedule(train, batches[step % len(batches)]) for step in range(steps)]
    coordinator.join()
    return (time.perf_counter() - start) / steps, losses[-1].fetch()


@functools.cache
def embedding_program(task):
    with ps(task):
        variables = [tf.Variable(value) for value in model.initial_values(ROWS)]
    batches = [(tf.constant(ids), tf.constant(labels)) for ids, labels in zip(*model.batches(ROWS, 1), strict=True)]
    return variables[0], training_function(*variables), batches


def embedding_step(task, steps):
    """Return the seconds for one step of the embedding model."""
    table, train, batches = embedding_program(task)
    used_ids = model.batches(ROWS, 1)[0][:, 0, 0]
    rows_before = read_rows(table, used_ids)
    seconds, loss = run_steps(train, batches, steps)
    model.check_progress(loss, rows_before, read_rows(table, used_ids))
    return seconds


@functools.cache
def deep_program(task):
    """Return the step of a residual network, whose variables are a kernel and a bias for each layer, and one scale."""
    random = np.random.default_rng(0)
    with ps(task):
        kernels = [tf.Variable(random.normal(0, 0.02, (WIDTH, WIDTH)), dtype=tf.float32) for _ in range(LAYERS)]
        biases = [tf.Variable(tf.zeros(WIDTH)) for _ in range(LAYERS)]
        scale = tf.Variable(1.0)
    variables = [*kernels, *biases, scale]

    @tf.function
    def train(x):
        with tf.GradientTape() as tape:
            for kernel, bias in zip(kernels, biases, strict=True):
                x += tf.tanh(x @ kernel + bias)
            loss = tf.reduce_mean(tf.square(scale * x))
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            variable.assign_sub(0.001 * gradient, read_value=False)
        return loss

    batches = [(tf.constant(random.normal(size=(32, WIDTH)), tf.float32),)]
    return train, batches, run_steps(train, batches, 1)[1]


def deep_step(task, steps):
    """Return the seconds for one step of the model with 81 small variables."""
    train, batches, first_loss = deep_program(task)
    seconds, loss = run_steps(train, batches, steps)
    require(loss < first_loss, f"the loss went from {first_loss} to {loss}")
    return seconds


serve(round_trip, embedding_step, deep_step)
