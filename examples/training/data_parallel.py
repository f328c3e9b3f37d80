"""Two workers train a convolutional net with Adam. One is killed halfway, and training resumes from a checkpoint.

Run `python -m examples.training.data_parallel`.
"""

import tempfile

import numpy as np

import eagerly as eg
from eagerly import xp
from examples.training import digits

STEPS = 120


def predict(model, images):
    features = eg.nn.max_pool(eg.nn.relu(eg.nn.conv(images, model["filters"], padding="same")), 2)
    return xp.reshape(features, (len(images), -1)) @ model["dense"]


def main():
    with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster) as ctx, tempfile.TemporaryDirectory() as folder:
        workers = eg.ParallelDevice(["/job:worker/task:0", "/job:worker/task:1"])
        with eg.device(workers):
            model = {"filters": digits.weights(16, 1, 3, 3), "dense": digits.weights(256, 10)}
        optimizer = eg.optimizers.Adam(model, learning_rate=0.02)

        @eg.function
        def step(images, labels):
            with eg.GradientTape() as tape:
                loss = eg.nn.cross_entropy(predict(model, images), labels)
            optimizer.apply({name: eg.all_reduce(part, "mean") for name, part in tape.gradient(loss, model).items()})

        state, done, kill_at = {"model": model, "optimizer": optimizer}, 0, 60
        while done < STEPS:
            try:
                if done % 25 == 0:
                    eg.save(folder, state, metadata={"done": done})
                if done == kill_at:
                    cluster.restart("/job:worker/task:1")
                    kill_at = None
                step(*(workers.pack(np.split(data, 2)) for data in digits.batch(seed=done)))
                ctx.sync()  # A step counts as done only once it has succeeded on both workers.
                done += 1
            except (eg.errors.UnavailableError, eg.errors.AbortedError):
                done = eg.restore(folder, state)["done"]
                print(f"A worker was lost. Resuming from step {done}.")

        trained = {name: workers.unpack(variable)[0].numpy() for name, variable in model.items()}
        digits.report(lambda images: predict(trained, images))
        return trained


if __name__ == "__main__":
    main()
