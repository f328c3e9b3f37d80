"""torch RPC, over `tcp` or with its `shared` memory shortcuts. This process is rank 0, and starts the two workers."""

import os
import subprocess
import sys
import threading

from benchmarks.contestants.ops import TransferOps, serve_ops

NAMES = CLIENT, FIRST, SECOND = "client", "first", "second"
TRANSPORTS = {"tcp": {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]}, "shared": {}}

mode, rank = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 0
if rank == 0:
    for worker in "12":
        subprocess.Popen([sys.executable, "-m", __spec__.name, mode, worker])

import torch  # noqa: E402
from torch.distributed import rpc  # noqa: E402


def add(left, right):
    return left.local_value() + right.local_value()


def identity(tensor):
    return tensor


def take(reference):
    return reference.to_here()


def last(reference):
    return float(reference.local_value()[-1])


def add_up(length):
    total = ones
    for _ in range(length):
        total = rpc.remote(FIRST, add, (total, ones))
    return total.to_here().numpy()


options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{os.environ['TMPDIR']}/rendezvous", **TRANSPORTS[mode])
rpc.init_rpc(NAMES[rank], rank=rank, world_size=len(NAMES), rpc_backend_options=options)
if rank != 0:
    threading.Event().wait()
ones = rpc.remote(FIRST, identity, (torch.ones(4, 4),))
serve_ops(
    add_up=add_up,
    add=lambda: rpc.rpc_sync(FIRST, add, (ones, ones)).numpy(),
    transfer_ops=TransferOps(
        put=lambda array: rpc.remote(FIRST, identity, (torch.from_numpy(array),)),
        move=lambda reference: rpc.remote(SECOND, take, (reference,)),
        get=lambda reference: reference.to_here().numpy(),
        double=lambda reference: rpc.remote(reference.owner(), add, (reference, reference)),
        last=lambda reference: rpc.rpc_sync(reference.owner(), last, (reference,)),
    ),
)
