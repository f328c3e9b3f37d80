"""Data-parallel training: each of two workers has a copy of the network and half of the data.

Run `python -m examples.training.data_parallel`.
"""

import numpy as np
from rich.progress import track

import eagerly as eg
from examples.training import mlp


@eg.function
def step(variables, pixels, labels):
    with eg.GradientTape() as tape:
        loss = eg.nn.cross_entropy(mlp.scores(variables, pixels), labels)
    for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
        variable -= mlp.RATE * eg.all_reduce(gradient, "mean")
    return loss


def main():
    training, held_out = mlp.load()
    with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster):
        workers = eg.ParallelDevice(["/job:worker/task:0", "/job:worker/task:1"])
        pixels, labels = (workers.pack(np.split(data, 2)) for data in training)
        with eg.device(workers):
            variables = mlp.layer(64, 64) + mlp.layer(64, 10)
        for _ in track(range(mlp.STEPS), "Training"):
            loss = step(variables, pixels, labels)
            float(workers.unpack(loss)[0])  # Reading the loss keeps the progress bar accurate.
        trained = [workers.unpack(variable)[0] for variable in variables]
        mlp.report(trained, *held_out)
        return [tensor.numpy() for tensor in trained]


if __name__ == "__main__":
    main()
