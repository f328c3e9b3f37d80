"""The measurements of remote execution, shared by all systems."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.contestants.measuring import require, resident_mb, seconds_each, serve, timed


class TransferOps(NamedTuple):
    """A system's functions for moving tensors, from which the transfer measurements are built."""

    put: Callable  # From a NumPy array to a tensor on the first worker.
    move: Callable  # From the first worker to the second.
    get: Callable  # Back to NumPy.
    double: Callable  # A new tensor on the same worker.
    last: Callable  # Fetches the last element, and so waits for the tensor.


def serve_ops(
    *,
    add_up=None,
    add=None,
    three_tasks=None,
    train_step=None,
    transfer_ops=None,
    worker_pid=None,
    on_first_worker=nullcontext,
):
    """Serve the measurements of remote execution. A system passes only the functions that it supports.

    The functions operate on a 4x4 tensor of ones on the first worker, and return NumPy arrays. `add_up(length)` adds
    that tensor `length` times, one op at a time, and `add()` adds it once. `three_tasks()` doubles it on the first
    worker, squares the result on the second, and adds 1 on the client.
    """

    def chain(length):
        with on_first_worker():
            return _checked(partial(add_up, length), length + 1, 1)

    def one_op(times):
        with on_first_worker():
            return _checked(add, 2, times)

    serve(
        chain,
        one_op,
        function=partial(_checked, three_tasks, 5),
        training=partial(_training, train_step),
        transfers=lambda size, times=1: np.median(
            [_transfers(transfer_ops, size) for _ in range(times)], axis=0
        ).tolist(),
        worker_mb=partial(resident_mb, worker_pid),
        client_mb=resident_mb,
    )


def chained(ones, length):
    total = ones
    for _ in range(length):
        total = total + ones
    return total


def mlp_problem():
    """Return a batch of 32 inputs, their labels, and two weight matrices for layers of 64, 64 and 10 units."""
    random = np.random.default_rng(0)
    pixels, first, second = (
        random.normal(size=shape).astype(np.float32) / 8 for shape in [(32, 64), (64, 64), (64, 10)]
    )
    return pixels, random.integers(0, 10, 32), first, second


def _checked(compute, expected, times):
    """Return the mean seconds for `compute`, after checking that every element of every result is `expected`."""
    results = []
    elapsed = seconds_each(lambda: results.append(compute()), times)
    require(all((result == expected).all() and result.shape == (4, 4) for result in results), results[0])
    return elapsed


def _training(train_step, times):
    losses = []
    elapsed = seconds_each(lambda: losses.append(float(train_step())), times)
    require(0 < losses[-1] < losses[0], losses)
    return elapsed


def _transfers(transfer_ops, size):
    """Return the seconds for an upload, a download and a copy between workers.

    Each transfer sends a tensor that has never been sent before, so that no system can use a cached copy.
    """
    array = np.random.default_rng().random(size // 4, np.float32)

    def send_and_wait(send, source, factor):
        tensor = send(source)
        require(transfer_ops.last(tensor) == factor * array[-1], "the last element differs")
        return tensor

    def fetch_s(tensor, factor):
        elapsed, result = timed(transfer_ops.get, tensor)
        require(np.array_equal(result, factor * array), "the copy differs")
        return elapsed

    up_s, tensor = timed(send_and_wait, transfer_ops.put, array, 1)
    tensor = send_and_wait(transfer_ops.double, tensor, 2)
    down_s = fetch_s(tensor, 2)
    tensor = send_and_wait(transfer_ops.double, tensor, 4)
    across_s, tensor = timed(send_and_wait, transfer_ops.move, tensor, 4)
    fetch_s(transfer_ops.double(tensor), 8)
    return up_s, down_s, across_s
