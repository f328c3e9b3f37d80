"""The measures that the scaling and large_ops suites take in the harness's own process, served as a contestant.

A comparison with an earlier commit needs them in a separate process. The argument is the number of workers.
"""

import sys
from pathlib import Path

import eagerly as eg
from benchmarks import large_ops, scaling
from benchmarks.contestants.measuring import serve
from benchmarks.harness import OURS
from eagerly import xp

TASKS = [f"/job:worker/task:{index}" for index in range(int(sys.argv[1]))]


def on_every_worker(length, times):
    ones = [xp.ones((4, 4), dtype=xp.float32, device=task) for task in TASKS]
    return scaling._on_every_worker_s(ones, length, times)


def matmul():
    with eg.device(TASKS[0]):
        return large_ops.matmul_s()[OURS]


def chain_growth_mb():
    with eg.device(TASKS[0]):
        return large_ops.chain_growth_mb(Path(f"/proc/{cluster.pid(TASKS[0])}/status"))


def client_command():
    return f"EAGERLY_TOKEN={cluster.token} eagerly_client {cluster.coordinator_address} {cluster.run}"


with eg.LocalCluster({"worker": len(TASKS)}) as cluster, eg.connect(cluster):
    serve(on_every_worker, matmul, chain_growth_mb, client_command)
