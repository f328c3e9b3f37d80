"""A 64 MiB all-reduce with gloo. This process is rank 0, and starts rank 1.

gloo reduces in place, so each round doubles the tensor.
"""

import os
import subprocess
import sys

import torch
from torch import distributed

from benchmarks.contestants.measuring import require, seconds_each, serve

rank = 1 if sys.argv[1:] else 0
if rank == 0:
    subprocess.Popen([sys.executable, "-m", __spec__.name, "1"])
distributed.init_process_group("gloo", init_method=f"file://{os.environ['TMPDIR']}/rendezvous", rank=rank, world_size=2)


def all_reduce(times):
    distributed.broadcast(count := torch.tensor(times), 0)
    data = torch.ones(16 << 20)
    distributed.barrier()
    elapsed = seconds_each(lambda: distributed.all_reduce(data), int(count))
    require((data == 2**count).all(), data)
    return elapsed


while rank == 1:
    all_reduce(0)
serve(all_reduce)
