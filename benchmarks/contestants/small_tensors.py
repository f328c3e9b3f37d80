"""The two-layer net that the contestants of the `small_tensors` suite train, and the measurement of their steps."""

import time

import numpy as np

from benchmarks.contestants.measuring import require

BATCH, INPUTS, HIDDEN, OUTPUTS = 32, 16, 32, 4
LEARNING_RATE = 0.01


def problem():
    """Return the inputs, the targets, and the weights and biases of both layers."""
    random = np.random.default_rng(0)
    shapes = (BATCH, INPUTS), (BATCH, OUTPUTS), (INPUTS, HIDDEN), (HIDDEN,), (HIDDEN, OUTPUTS), (OUTPUTS,)
    return [random.standard_normal(shape, np.float32) * 0.3 for shape in shapes]


def seconds_per_step(step, steps, read_every):
    """Return the mean seconds for a training step, which returns its loss. The time includes reading the last loss."""
    first, start = float(step()), time.perf_counter()
    for number in range(1, steps + 1):
        loss = step()
        if number % read_every == 0 or number == steps:
            last = float(loss)
    elapsed = time.perf_counter() - start
    require(last < first, f"the loss went from {first} to {last}")
    return elapsed / steps
