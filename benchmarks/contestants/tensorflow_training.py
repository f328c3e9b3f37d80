"""Asynchronous training with ParameterServerStrategy and a ClusterCoordinator, with one parameter server.

The step updates the variables directly, which is faster than a Keras optimiser, and the table's update is sparse. The
servers are started before this process imports TensorFlow, so that all of the processes load it concurrently.
"""

import functools
import json
import os
import subprocess
import sys
import time

import portpicker

from benchmarks.contestants import embedding_model as model
from benchmarks.contestants.measuring import serve

SERVER = """
import json, sys, tensorflow as tf
tf.distribute.Server(json.loads(sys.argv[1]), job_name=sys.argv[2], task_index=int(sys.argv[3])).join()
"""

os.environ["GRPC_FAIL_FAST"] = "use_caller"  # TensorFlow's guide to parameter-server training asks for this.
sizes = {"ps": 1, "worker": model.WORKERS}
jobs = {job: [f"127.0.0.1:{portpicker.pick_unused_port()}" for _ in range(size)] for job, size in sizes.items()}
servers = [
    subprocess.Popen([sys.executable, "-c", SERVER, json.dumps(jobs), job, str(index)])
    for job, size in sizes.items()
    for index in range(size)
]

import tensorflow as tf  # noqa: E402

from benchmarks.contestants.tensorflow_embedding import read_rows, training_function  # noqa: E402

resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec(jobs), rpc_layer="grpc")
strategy = tf.distribute.ParameterServerStrategy(resolver)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)


@functools.cache
def variables(rows):
    with strategy.scope():
        return [tf.Variable(value) for value in model.initial_values(rows)]


@functools.cache
def program(rows, steps_per_call, source):
    """Return the function to schedule, and the arguments for a cycle of calls.

    With the `source` "dataset", each worker holds its own batches. With "arguments", the coordinator sends them.
    """
    train, data = training_function(*variables(rows)), model.batches(rows, steps_per_call)
    if source == "arguments":
        return train, [(tf.constant(ids), tf.constant(labels)) for ids, labels in zip(*data, strict=True)]
    dataset = coordinator.create_per_worker_dataset(
        lambda: tf.data.Dataset.from_tensor_slices(data).repeat().prefetch(2)
    )
    return tf.function(lambda iterator: train(*next(iterator))), [(iter(dataset),)]


def seconds_per_step(rows, steps, steps_per_call, source):
    train, arguments = program(rows, steps_per_call, source)
    # The workers' datasets continue from wherever they stopped, so the check reads a row of every batch.
    table, used_ids = variables(rows)[0], model.batches(rows, steps_per_call)[0][:, 0, 0]
    rows_before = read_rows(table, used_ids)
    start = time.perf_counter()
    losses = [
        coordinator.schedule(train, arguments[index % len(arguments)]) for index in range(steps // steps_per_call)
    ]
    coordinator.join()
    seconds = time.perf_counter() - start
    model.check_progress(losses[-1].fetch(), rows_before, read_rows(table, used_ids))
    return seconds / steps


serve(seconds_per_step)
