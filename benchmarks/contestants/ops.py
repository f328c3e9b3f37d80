"""The measures of remote execution, written once for any system."""

import time

import numpy as np

from benchmarks.harness import require, seconds_each, serve


def resident_mb(pid=None):
    import psutil

    return psutil.Process(pid).memory_info().rss / 1e6


def mlp_problem():
    """A batch of 32, and the weights of a net of 64, 64 and 10 units."""
    random = np.random.default_rng(0)
    pixels, first, second = (
        random.normal(size=shape).astype(np.float32) / 8 for shape in [(32, 64), (64, 64), (64, 10)]
    )
    return pixels, random.integers(0, 10, 32), first, second


def serve_ops(ones, on_first_worker, three_tasks, worker_pid, train_step):
    """`ones` lives on the first worker. `three_tasks` doubles there, squares on the second, and adds 1 locally."""

    def chain(length):
        start = time.perf_counter()
        with on_first_worker():
            total = ones
            for _ in range(length):
                total = total + ones
        result = total.numpy()
        elapsed = time.perf_counter() - start
        require((result == length + 1).all(), result)
        return elapsed

    def checked(compute, expected, times):
        results = []
        elapsed = seconds_each(lambda: results.append(compute().numpy()), times)
        require(all((result == expected).all() and result.shape == (4, 4) for result in results), results[0])
        return elapsed

    def one_op(times):
        with on_first_worker():
            return checked(lambda: ones + ones, 2, times)

    def function(times):
        return checked(lambda: three_tasks(ones), 5, times)

    def training(times):
        losses = []
        elapsed = seconds_each(lambda: losses.append(float(train_step().numpy())), times)
        require(0 < losses[-1] < losses[0], losses)
        return elapsed

    def worker_mb():
        return resident_mb(worker_pid)

    def client_mb():
        return resident_mb()

    serve(chain, one_op, function, training, worker_mb, client_mb)
