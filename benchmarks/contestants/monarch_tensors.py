"""Monarch's remote tensors, over TCP. They run on CPUs, provided that the mesh's dimension is called "gpus"."""

import monarch
import torch
from monarch.actor import enable_transport, this_host

from benchmarks.contestants.ops import chained, serve_ops


def fetch(tensor):
    result = monarch.inspect(tensor)
    with monarch.no_mesh.activate():
        return result.numpy()


enable_transport("tcp://127.0.0.1:0")
workers = this_host().spawn_procs({"gpus": 2})
with workers.activate(), monarch.get_active_mesh().slice(gpus=0).activate():
    ones = torch.ones(4, 4)
    serve_ops(add_up=lambda length: fetch(chained(ones, length)), add=lambda: fetch(ones + ones))
