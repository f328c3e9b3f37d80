"""eagerly's coordinator and its clients. See stores.py for the arguments."""

import asyncio
import functools
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

import eagerly as eg
from benchmarks.contestants.measuring import require, seconds_each
from benchmarks.contestants.stores import CHANNEL_OPTIONS, HEARTBEAT_TIMEOUT_S, serve_store
from eagerly_coordination import ATTACH
from eagerly_core.network.protocol import PROTOCOL
from eagerly_core.transport.codec import LENGTHS
from eagerly_core.transport.connector import NEGOTIATE
from eagerly_protos import coordination_pb2 as pb
from eagerly_protos.link_pb2 import Ask, Offer

SMALL = {f"small/{index}": b"value" for index in range(10)}
agents, names = [], itertools.count()


def start_server(_size, state=None):
    coordinator = eg.Coordinator(state=state, heartbeat_timeout=HEARTBEAT_TIMEOUT_S).start()
    return coordinator.address, coordinator


class Member:
    """A light client that speaks the coordinator's wire protocol over gRPC."""

    def __init__(self, address, index, size):
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        task, jobs = f"/job:worker/task:{index}", {"worker": size}
        self._hello = pb.Hello(protocol=PROTOCOL, agent=str(index), attempt=1, run="crowd", task=task, jobs=jobs)
        self._host, self._number = address.rpartition(":")[0], 0

    async def connect(self):
        await self._channel.channel_ready()
        self._call = self._channel.stream_stream(ATTACH)()

    async def register(self):
        """Register, and return once all members have registered, as XLA's call does."""
        await self._request(self._hello, wait_for_all=pb.Nothing())

    async def barrier(self, _):
        await self._request(None, barrier=pb.Arrival(name="step"))

    async def _request(self, hello, **command):
        self._number += 1
        request = pb.Request(number=self._number, timeout=600, **command)
        await self._write(pb.Requests(hello=hello, requests=[request], received=[self._number - 1]).SerializeToString())
        while True:
            for reply in pb.Replies.FromString(await self._read()).replies:
                require(not reply.HasField("error"), reply)
                if reply.number == self._number:
                    return

    async def _write(self, frame):
        await self._call.write(frame)

    async def _read(self):
        return await self._call.read()


class DirectMember(Member):
    """A light client that negotiates a direct link and then uses the plain socket."""

    async def connect(self):
        """Open the direct link. The negotiating call is kept, because the server closes the link when it ends."""
        await self._channel.channel_ready()
        negotiate = self._channel.unary_stream(NEGOTIATE, Ask.SerializeToString, Offer.FromString)
        self._call = negotiate(Ask(method=ATTACH))
        offer = await self._call.read()
        self._reader, self._writer = await asyncio.open_connection(self._host, offer.port)
        await self._write(offer.ticket)
        require(await self._read() == offer.nonce, "the nonce differs")

    async def _write(self, frame):
        self._writer.write(LENGTHS.pack(len(frame), 0) + frame)

    async def _read(self):
        size, _ = LENGTHS.unpack(await self._reader.readexactly(LENGTHS.size))
        return await self._reader.readexactly(size)


def join(address, size, first=0, step=1):
    """Create an agent for every `step`th task from `first`, and return the seconds that this took."""
    start = time.perf_counter()
    agents.extend(
        eg.Agent(address, task=f"/job:worker/task:{index}", jobs={"worker": size}) for index in range(first, size, step)
    )
    return time.perf_counter() - start


@functools.cache
def threads():
    return ThreadPoolExecutor(len(agents))


def on_every_agent(action):
    start = time.perf_counter()
    results = list(threads().map(action, agents))
    return time.perf_counter() - start, results


def agents_barrier(_address):
    return on_every_agent(lambda agent: agent.barrier("step"))[0]


def writes_a_second(_address, writes_per_agent):
    key = f"counter{next(names)}"
    elapsed, results = on_every_agent(lambda agent: [agent.increment(key) for _ in range(writes_per_agent)])
    total = writes_per_agent * len(agents)
    require(sorted(itertools.chain(*results)) == list(range(1, total + 1)), "a count was lost or repeated")
    return total / elapsed


def fill(address, size):
    """Insert `size` keys, such that the small directory sorts into the middle of the others."""

    async def insert_all(entries):
        async with eg.AsyncAgent(address) as agent:
            while batch := list(itertools.islice(entries, 1000)):
                await asyncio.gather(*[agent.insert(key, value) for key, value in batch])

    others = ((f"{'az'[index % 2]}/{index}", b"value") for index in range(size - len(SMALL)))
    asyncio.run(insert_all(itertools.chain(SMALL.items(), others)))
    agents.append(eg.Agent(address))
    return True


def list_small(_address, times):
    return seconds_each(lambda: require(agents[0].list("small") == SMALL, "the listing"), times)


serve_store(
    start_server,
    lambda address: eg.Agent(address).increment,
    Member if os.environ["EAGERLY_DIRECT"] == "0" else DirectMember,
    *(join, agents_barrier, writes_a_second, fill, list_small),
)
