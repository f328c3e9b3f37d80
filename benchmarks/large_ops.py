"""Measure large ops on a worker: a matmul, a transformer encoder, and the memory that a chain of ops uses."""

import re
from pathlib import Path

import numpy as np

import eagerly as eg
from benchmarks.contestants.measuring import require, seconds_each
from benchmarks.harness import OURS, ask_each, contestants, measure_interleaved, medians
from benchmarks.report import headline, megabytes, millis, row, verdict, within
from eagerly import xp

WORKER, NUMPY, TORCH = "/job:worker/task:0", "local NumPy", "local torch"
ONE_THREAD = "OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1"


def large_ops():
    with eg.LocalCluster({"worker": 1}) as cluster, eg.connect(cluster), eg.device(WORKER):
        growth_mb = chain_growth_mb(Path(f"/proc/{cluster.pid(WORKER)}/status"))
        seconds = matmul_s()
    yield row(
        "a 2,048-square float32 matmul", seconds, millis, within(1.05, seconds[OURS], seconds[NUMPY], "NumPy's time")
    )
    yield row("200 ops on 100 MB, above idle", {OURS: growth_mb}, megabytes, verdict("400 MB", growth_mb < 400))


def encoder():
    with contestants({OURS: f"{ONE_THREAD} encoder eagerly", TORCH: f"{ONE_THREAD} encoder torch"}) as systems:
        require(np.allclose(*ask_each(systems, "last_token").values(), atol=1e-4), "the encodings differ")
        seconds = measure_interleaved(systems, "seconds", rounds=9)
    target = within(1.6, seconds[OURS], seconds[TORCH], "torch's time")
    yield headline("a six-layer transformer encoder, one thread", seconds, millis, [TORCH], target)


def matmul_s():
    """Return the seconds for a large matmul on the current device and in NumPy, keyed by system."""
    local = np.random.default_rng(0).random((2048, 2048), np.float32)
    remote, corner = xp.asarray(local), (local @ local)[0, 0]

    def multiply(x):
        require(np.isclose(float((x @ x)[0, 0]), corner), "the product differs")

    # Take the best of five, because the other process's BLAS threads keep spinning for a while after its sample.
    def best_s(x):
        return min(seconds_each(lambda: multiply(x), 1) for _ in range(5))

    return medians({OURS: remote, NUMPY: local}, best_s, rounds=5)


def chain_growth_mb(status):
    """Run 200 ops on 100 MB tensors, and return the worker's peak memory growth. `status` is its file in /proc."""

    def read_mb(field):
        return int(re.search(rf"{field}:\s+(\d+)", status.read_text())[1]) * 1024 / 1e6

    idle_mb = read_mb("VmRSS")
    x = start = xp.ones(25_000_000, dtype=xp.float32)
    for _ in range(100):
        x = xp.abs(x) + start
    require(float(x[-1]) == 101, "the sum differs")
    return read_mb("VmHWM") - idle_mb


TABLES = [large_ops, encoder]
