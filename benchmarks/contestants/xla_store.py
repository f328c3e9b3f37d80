"""XLA's coordination service, as jaxlib ships it."""

import functools
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import portpicker

from benchmarks.contestants.stores import CHANNEL_OPTIONS, HEARTBEAT_TIMEOUT_S, serve_store

clients = []
names = map("step{}".format, range(10**9))


def start_server(size):
    from jaxlib import _jax

    address = f"127.0.0.1:{portpicker.pick_unused_port()}"
    return address, _jax.get_distributed_runtime_service(address, size, heartbeat_timeout=HEARTBEAT_TIMEOUT_S)


def make_client(address, index):
    from jaxlib import _jax

    # Compression is JAX's default, and slows these small messages.
    return _jax.get_distributed_runtime_client(
        address, index, heartbeat_timeout=HEARTBEAT_TIMEOUT_S, shutdown_on_destruction=False, use_compression=False
    )


def make_counter(address):
    client = make_client(address, 0)
    client.connect()
    return lambda key: client.key_value_increment(key, 1)


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, value):
    """Encode a protobuf field that holds an integer or bytes."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def fixed64(number, value):
    return varint(number << 3 | 1) + struct.pack("<Q", value)


class Member:
    """A light client that speaks the wire protocol of XLA's service."""

    def __init__(self, address, index, _size):
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._index = index
        self._barrier = self._channel.unary_unary("/xla.coordination.CoordinationService/Barrier")

    async def connect(self):
        await self._channel.channel_ready()

    async def register(self):
        call = self._channel.unary_unary("/xla.coordination.CoordinationService/RegisterTask")
        (service,) = struct.unpack("<xQ", await call(fixed64(3, self._index + 1) + field(5, self._index)))
        incarnations = field(1, self._index) + fixed64(2, self._index + 1) + fixed64(3, service)
        self._arrival = field(1, incarnations) + field(3, 600_000) + field(5, self._index)

    async def barrier(self, number):
        await self._barrier(self._arrival + field(2, b"step%d" % number))


@functools.cache
def threads():
    return ThreadPoolExecutor(len(clients))


def on_every_client(action):
    start = time.perf_counter()
    list(threads().map(action, clients))
    return time.perf_counter() - start


def join(address, size, first=0, step=1):
    clients.extend(make_client(address, index) for index in range(first, size, step))
    return on_every_client(lambda client: client.connect())


def agents_barrier(_address):
    name = next(names)
    return on_every_client(lambda client: client.wait_at_barrier(name, 600_000))


serve_store(start_server, make_counter, Member, join, agents_barrier)
