"""Untraced training steps of a tiny net, and checkpoints of many small tensors, on one eagerly worker."""

import tempfile

import eagerly as eg
from benchmarks.contestants.measuring import require, serve, timed
from benchmarks.contestants.small_tensors import LEARNING_RATE, problem, seconds_per_step
from eagerly import xp

CHECKPOINT_SHAPES = (16,), (4, 4), (8, 32), ()


def step():
    with eg.GradientTape() as tape:
        error = xp.tanh(x @ w1 + b1) @ w2 + b2 - y
        loss = xp.mean(error * error)
    for parameter, gradient in zip(parameters, tape.gradient(loss, parameters), strict=True):
        parameter.assign_sub(LEARNING_RATE * gradient)
    return loss


def checkpoint(count):
    """Return the seconds to save this many tensors to a local folder, and the seconds to load them."""
    tensors = {
        f"layer{number}/weights": xp.full(CHECKPOINT_SHAPES[number % len(CHECKPOINT_SHAPES)], number, dtype=xp.float32)
        for number in range(count)
    }
    context.sync()
    with tempfile.TemporaryDirectory() as folder:
        save_s, _ = timed(eg.save, folder, tensors)
        load_s, loaded = timed(eg.load, folder)
    for name in list(tensors)[::99]:
        require(loaded[name].numpy().tolist() == tensors[name].numpy().tolist(), f"{name} has changed")
    return save_s, load_s


with eg.LocalCluster({"worker": 1}) as cluster, eg.connect(cluster) as context, eg.device("/job:worker/task:0"):
    x, y, *initial_values = map(xp.asarray, problem())
    w1, b1, w2, b2 = parameters = list(map(eg.Variable, initial_values))
    serve(checkpoint, training=lambda steps, read_every: seconds_per_step(step, steps, read_every))
