"""Two workers train an embedding model asynchronously. Its table is sharded over two parameter servers.

Run `python -m examples.training.parameter_server`.
"""

import numpy as np

import eagerly as eg
from examples.training import digits

SERVERS = ["/job:ps/task:0", "/job:ps/task:1"]


def to_ids(images):
    """Return one id for each pixel, which encodes its position and one of four shades for it and two neighbours."""
    shades = np.rint(images * 3).astype(int)
    patterns = 16 * shades + 4 * np.roll(shades, 1, axis=2) + np.roll(shades, 1, axis=3)
    return 64 * np.arange(64) + patterns.reshape(-1, 64)


def main():
    with eg.LocalCluster({"ps": 2, "worker": 2}) as cluster, eg.connect(cluster) as ctx:
        table = eg.ShardedVariable(lambda rows: eg.xp.zeros((len(rows), 10)), SERVERS, rows=64 * 64)
        optimizer = eg.optimizers.Adagrad(table, learning_rate=0.03)

        def step(ids, labels):  # It runs on whichever worker is free, and exchanges only the rows that it looks up.
            with eg.GradientTape() as tape:
                loss = eg.nn.cross_entropy(eg.xp.sum(table[ids], axis=1), labels)
            optimizer.apply(tape.gradient(loss, table))
            return loss

        with ctx.executor("worker") as executor:
            futures = [
                executor.submit(step, to_ids(images), labels) for images, labels in map(digits.batch, range(100))
            ]
        losses = [float(future.result()) for future in futures]
        print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}")
        digits.report(lambda images: eg.xp.sum(table[to_ids(images)], axis=1))


if __name__ == "__main__":
    main()
