"""Large ops on a worker: a matmul beside NumPy in this process, and the memory that a chain takes."""

import re
import statistics
from pathlib import Path

import numpy as np

import eagerly as eg
from benchmarks.harness import print_table, require, seconds_each, verdict
from eagerly import xp

WORKER = "/job:worker/task:0"


def main():
    with eg.LocalCluster({"worker": 1}) as cluster, eg.connect(cluster), eg.device(WORKER):
        growth_mb = chain_growth_mb(Path(f"/proc/{cluster.pid(WORKER)}/status"))
        ours, theirs = matmul_s()
    print_table(
        ["work", "eagerly", "NumPy", "target"],
        [
            [
                "a 2,048-square float32 matmul",
                f"{ours * 1e3:.0f} ms",
                f"{theirs * 1e3:.0f} ms",
                verdict("5%", ours <= 1.05 * theirs),
            ],
            ["200 ops on 100 MB, above idle", f"{growth_mb:.0f} MB", "", verdict("400 MB", growth_mb < 400)],
        ],
    )


def matmul_s():
    local = np.random.default_rng(0).random((2048, 2048), np.float32)
    remote, corner = xp.asarray(local), (local @ local)[0, 0]

    def multiply(x):
        require(np.isclose(float((x @ x)[0, 0]), corner), "the product differs")

    # Five in a row, since the BLAS threads of one process spin for a while into the other's turn.
    turns = [
        [min(seconds_each(lambda x=x: multiply(x), 1) for _ in range(5)) for x in (remote, local)] for _ in range(9)
    ]
    return map(statistics.median, zip(*turns, strict=True))


def chain_growth_mb(status):
    def read_mb(field):
        return int(re.search(rf"{field}:\s+(\d+)", status.read_text())[1]) * 1024 / 1e6

    idle_mb = read_mb("VmRSS")
    x = start = xp.ones(25_000_000, dtype=xp.float32)
    for _ in range(100):
        x = xp.abs(x) + start
    require(float(x[-1]) == 101, "the sum differs")
    return read_mb("VmHWM") - idle_mb
