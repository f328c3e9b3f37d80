"""Monarch's actors over TCP. Each op is a message, and each actor keeps only the latest NumPy array that it made."""

import numpy as np
from monarch.actor import Actor, enable_transport, endpoint, this_host

from benchmarks.contestants.ops import TransferOps, serve_ops


class Worker(Actor):
    def __init__(self):
        self.ones = self.latest = np.ones((4, 4), np.float32)

    @endpoint
    async def one_op(self):
        return self.ones + self.ones

    @endpoint
    async def add(self):
        self.latest = self.latest + self.ones

    @endpoint
    async def put(self, array):
        self.latest = array

    @endpoint
    async def get(self):
        return self.latest

    @endpoint
    async def take(self, other):
        self.latest = await other.get.call_one()

    @endpoint
    async def double(self):
        self.latest = self.latest * 2

    @endpoint
    async def last(self):
        return self.latest[-1]


def send_async(worker, name, *arguments):
    """Send a message without waiting for a reply, and return the worker. An actor handles its messages in order."""
    getattr(worker, name).broadcast(*arguments)
    return worker


def add_up(length):
    send_async(first, "put", np.ones((4, 4), np.float32))
    add = first.add.broadcast
    for _ in range(length):
        add()
    return first.get.call_one().get()


enable_transport("tcp://127.0.0.1:0")
workers = this_host().spawn_procs({"workers": 2}).spawn("workers", Worker)
workers.one_op.call().get()  # Wait for both workers to start, as the other systems do.
first, second = workers.slice(workers=0), workers.slice(workers=1)
serve_ops(
    add_up=add_up,
    add=lambda: first.one_op.call_one().get(),
    transfer_ops=TransferOps(
        put=lambda array: send_async(first, "put", array),
        move=lambda worker: send_async(second, "take", worker),
        get=lambda worker: worker.get.call_one().get(),
        double=lambda worker: send_async(worker, "double"),
        last=lambda worker: worker.last.call_one().get(),
    ),
)
