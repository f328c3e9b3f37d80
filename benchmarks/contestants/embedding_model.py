"""The model and data of the parameter-server benchmark: an embedding table, a hidden layer and a classifier."""

import numpy as np

from benchmarks.contestants.measuring import require

WIDTH, HIDDEN, CLASSES = 32, 64, 10
BATCH, BATCHES = 256, 40
RATE = 0.05
WORKERS = 2


def initial_values(rows):
    """Return the table, and the weights of the two dense layers."""
    random = np.random.default_rng(0)
    shapes = [(rows, WIDTH), (WIDTH, HIDDEN), (HIDDEN, CLASSES)]
    return [random.random(shape, np.float32) * 0.2 - 0.05 for shape in shapes]


def batches(rows, steps_per_call):
    """Return the ids and labels for a cycle of calls. Each has the shape (calls, steps_per_call, BATCH)."""
    ids = np.random.default_rng(1).integers(0, rows, (BATCHES // steps_per_call, steps_per_call, BATCH))
    return ids, ids % 3


def check_progress(last_loss, row_before, row_after):
    """Stop the benchmark unless the loss is below that of guessing, and the steps have changed a row that they used."""
    require(last_loss < np.log(CLASSES), f"the loss is {last_loss}")
    require(not np.array_equal(row_before, row_after), "the table has not changed")
