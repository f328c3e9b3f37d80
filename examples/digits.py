"""Fit a softmax classifier to scikit-learn's digits, with the data on two workers and the weights on the client."""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import eagerly as eg
from eagerly import xp

WORKERS = ["/job:worker/task:0", "/job:worker/task:1"]


def load():
    """Return (pixels, labels) for training and for testing. Every fifth digit is held out for testing.

    The pixels have an extra column of ones, which serves as the bias.
    """
    pixels, labels = load_digits(return_X_y=True)
    pixels = np.column_stack([pixels / 16, np.ones(len(pixels))])
    held_out = np.arange(len(pixels)) % 5 == 0
    return (pixels[~held_out], labels[~held_out]), (pixels[held_out], labels[held_out])


def gradient(weights, pixels, targets):
    """Return the gradient of the summed cross-entropy loss with respect to the weights."""
    scores = pixels @ weights
    exponentials = xp.exp(scores - xp.max(scores, axis=1, keepdims=True))
    return pixels.T @ (exponentials / xp.sum(exponentials, axis=1, keepdims=True) - targets)


def fit(ctx, pixels, labels):
    """Give each worker half of the data, run gradient descent, and return the weights as a NumPy array."""
    rate, steps = float(ctx.agent.get("config/rate")), int(ctx.agent.get("config/steps"))
    weights = eg.Variable(xp.zeros((pixels.shape[1], 10)))
    shards = []
    for index, worker in enumerate(WORKERS):
        with eg.device(worker):
            shards.append((xp.asarray(pixels[index::2]), xp.asarray(np.eye(10)[labels[index::2]])))

    @eg.function
    def step():
        gradients = []
        for worker, shard in zip(WORKERS, shards, strict=True):
            with eg.device(worker):
                gradients.append(gradient(weights, *shard))
        with eg.device("/job:localhost"):
            weights.assign_sub(rate / len(pixels) * sum(gradients))

    for _ in range(steps):
        step()  # This sends one instruction to each of the three tasks, and returns without waiting.
    return weights.numpy()


def main():
    training, (pixels, labels) = load()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cluster.pbtxt")
        path.write_text(eg.ServerDef(eg.ClusterSpec.local({"worker": 2}), "worker").to_text())
        server_def = eg.ServerDef.from_file(path)

    with eg.LocalCluster(server_def) as cluster, eg.connect(cluster) as ctx:
        print(f"Coordinator at {cluster.coordinator_address}, workers at {cluster.spec.as_dict()['worker']}")
        ctx.agent.insert("config/rate", "2.0")
        ctx.agent.insert("config/steps", "300")
        weights = fit(ctx, *training)
        for task, stats in ctx.stats().items():
            print(f"{task:22} ran {stats.ops:,} ops, sent {stats.bytes_sent:,} bytes, got {stats.bytes_received:,}")

    print(f"Accuracy on {len(labels)} held-out digits: {np.mean(np.argmax(pixels @ weights, axis=1) == labels):.1%}")
    return weights


if __name__ == "__main__":
    main()
