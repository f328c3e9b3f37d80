"""This process is rank 0, and starts rank 1. gloo reduces in place, so each round doubles the tensor."""

import os
import subprocess
import sys

import portpicker
import torch
from torch import distributed

from benchmarks.harness import require, seconds_each, serve

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
rank, port = (1, sys.argv[1]) if sys.argv[1:] else (0, portpicker.pick_unused_port())
if rank == 0:
    subprocess.Popen([sys.executable, "-m", __spec__.name, str(port)])
distributed.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)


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
