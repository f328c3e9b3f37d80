"""Model-parallel training: each of two workers has one layer of the network.

Run `python -m examples.training.model_parallel`.
"""

from rich.progress import track

import eagerly as eg
from eagerly import xp
from examples.training import mlp

FIRST, SECOND = "/job:worker/task:0", "/job:worker/task:1"


@eg.function
def step(variables, pixels, labels):
    with eg.GradientTape() as tape:  # Both passes of each layer run on the worker that holds its variables.
        loss = eg.nn.cross_entropy(mlp.scores(variables, pixels), labels)
    for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
        variable -= mlp.RATE * gradient
    return loss


def main():
    (pixels, labels), held_out = mlp.load()
    with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster):
        with eg.device(FIRST):
            pixels, variables = xp.asarray(pixels), mlp.layer(64, 64)
        with eg.device(SECOND):
            labels, variables = xp.asarray(labels), variables + mlp.layer(64, 10)
        for source, target, size in step.explain(variables, pixels, labels).transfers:
            print(f"Each step sends {size:,} bytes from {source} to {target}")
        for _ in track(range(mlp.STEPS), "Training"):
            float(step(variables, pixels, labels))  # Reading the loss keeps the progress bar accurate.
        mlp.report(variables, *held_out)


if __name__ == "__main__":
    main()
