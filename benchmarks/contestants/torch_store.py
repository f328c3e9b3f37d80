"""torch's TCPStore. It has no registry, so a member registers by passing a first barrier."""

import asyncio
import socket
import struct

from benchmarks.contestants.measuring import require
from benchmarks.contestants.stores import serve_store

# From TCPStoreBackend.hpp, which torch installs.
VALIDATE, BARRIER, MAGIC, STOP_WAITING = 0, 18, 0x3C85F7CE, b"\0"


def start_server(_size):
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)  # By default, TCPStore binds every interface.
    host, port = listener.getsockname()
    store = TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return f"{host}:{port}", store


def make_counter(address):
    from torch.distributed import TCPStore

    host, port = address.split(":")
    store = TCPStore(host, int(port))
    return lambda key: store.add(key, 1)


class Member:
    def __init__(self, address, _index, size):
        self._address = address.split(":")
        self._size = size

    async def connect(self):
        self._reader, self._writer = await asyncio.open_connection(*self._address)

    async def register(self):
        self._writer.write(struct.pack("<BI", VALIDATE, MAGIC))
        await self.barrier(-1)

    async def barrier(self, number):
        key = b"/step%d" % number
        self._writer.write(struct.pack("<BQ", BARRIER, len(key)) + key + struct.pack("<q", self._size))
        require(await self._reader.readexactly(1) == STOP_WAITING, "the barrier was cancelled")


serve_store(start_server, make_counter, Member)
