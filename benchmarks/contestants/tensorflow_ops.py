"""Ops, functions and transfers on two TensorFlow servers. The argument is `sync` or `async`.

The servers are started before this process imports TensorFlow, so that all three processes load it concurrently.
"""

import json
import subprocess
import sys

import portpicker

from benchmarks.contestants.ops import TransferOps, chained, mlp_problem, serve_ops

FIRST, SECOND = "/job:worker/replica:0/task:0/device:CPU:0", "/job:worker/replica:0/task:1/device:CPU:0"
SERVER = """
import json, sys, tensorflow as tf
tf.distribute.Server(json.loads(sys.argv[1]), job_name="worker", task_index=int(sys.argv[2])).join()
"""

jobs = {"worker": [f"127.0.0.1:{portpicker.pick_unused_port()}" for _ in range(2)]}
servers = [subprocess.Popen([sys.executable, "-c", SERVER, json.dumps(jobs), str(index)]) for index in range(2)]

import tensorflow as tf  # noqa: E402

tf.config.experimental.set_synchronous_execution(sys.argv[1] == "sync")
tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(jobs), make_master_device_default=False)


@tf.function
def three_tasks(x):
    with tf.device(FIRST):
        y = x + x
    with tf.device(SECOND):
        y = y * y
    with tf.device("/job:localhost/replica:0/task:0/device:CPU:0"):
        return y + 1


@tf.function
def train_step():
    with tf.GradientTape() as tape:
        with tf.device(FIRST):
            hidden = tf.nn.relu(pixels @ first)
        with tf.device(SECOND):
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, hidden @ second))
    for variable, gradient in zip([first, second], tape.gradient(loss, [first, second]), strict=True):
        with tf.device(variable.device):
            variable.assign_sub(0.01 * gradient)
    return loss


def copy_to(device, x):
    with tf.device(device):
        return tf.identity(x)


def double(x):
    with tf.device(x.device):
        return x + x


def last(x):
    with tf.device(x.device):
        return tf.gather(x, x.shape[0] - 1).numpy()


pixels, labels, first, second = mlp_problem()
with tf.device(FIRST):
    ones, pixels, first = tf.ones((4, 4), tf.float32), tf.identity(pixels), tf.Variable(first)
with tf.device(SECOND):
    labels, second = tf.identity(labels), tf.Variable(second)
serve_ops(
    on_first_worker=lambda: tf.device(FIRST),
    add_up=lambda length: chained(ones, length).numpy(),
    add=lambda: (ones + ones).numpy(),
    three_tasks=lambda: three_tasks(ones).numpy(),
    train_step=lambda: train_step().numpy(),
    transfer_ops=TransferOps(
        lambda x: copy_to(FIRST, x), lambda x: copy_to(SECOND, x), lambda x: x.numpy(), double, last
    ),
    worker_pid=servers[0].pid,
)
