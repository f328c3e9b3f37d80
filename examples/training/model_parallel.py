"""Each of two workers holds and trains one layer of a network.

Run `python -m examples.training.model_parallel`.
"""

import eagerly as eg
from examples.training import digits


def main():
    with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster):
        with eg.device("/job:worker/task:0"):
            hidden = digits.weights(64, 64)
        with eg.device("/job:worker/task:1"):
            output = digits.weights(64, 10)
        optimizer = eg.optimizers.SGD([hidden, output], learning_rate=0.2, momentum=0.9)

        def predict(images):  # Both passes of each layer run on the worker that holds its variable.
            return eg.nn.relu(eg.xp.reshape(images, (-1, 64)) @ hidden) @ output

        @eg.function
        def step(images, labels):
            with eg.GradientTape() as tape:
                loss = eg.nn.cross_entropy(predict(images), labels)
            optimizer.apply(tape.gradient(loss, [hidden, output]))

        for source, target, size in step.explain(*digits.batch(seed=0)).transfers:
            print(f"Each step sends {size:,} bytes from {source} to {target}")
        for seed in range(300):
            step(*digits.batch(seed))
        digits.report(predict)


if __name__ == "__main__":
    main()
