"""The measures of a coordination service, written once for any system.

`python -m benchmarks.contestants.X_store server SIZE` is the service, and without arguments it is the clients.
"""

import asyncio
import itertools
import os
import resource
import sys
import time

from benchmarks.harness import require, seconds_each, serve

# Every agent of a crowd has a connection of its own, as it would in a job.
CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), ("grpc.enable_channelz", 0)]
CONNECTING_AT_ONCE = 500


def serve_store(start_server, make_counter, make_member, *more):
    """`start_server(size, ...)` gives an address, and what must be kept for the server to live.

    `make_counter(address)` gives a function that increments a key through the system's own client.
    `make_member(address, index, size)` speaks its wire protocol: `connect`, `register` and `barrier(number)`.
    """
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if sys.argv[1:]:
        _serve_server(*start_server(int(sys.argv[2]), *sys.argv[3:]))
    else:
        serve(*_counting(make_counter), *_crowding(make_member), *more)


def _serve_server(listening_on, _server):
    import psutil

    def address():
        return listening_on

    def resident_mb():
        return psutil.Process().memory_info().rss / 1e6

    def cpu_s():
        return time.process_time()

    serve(address, resident_mb, cpu_s)
    os._exit(0)


def _counting(make_counter):
    counters, keys = [], itertools.count()

    def connect(address):
        counters.append(make_counter(address))
        return True

    def increment(times):
        key, results, counter = f"counter{next(keys)}", [], counters[0]
        elapsed = seconds_each(lambda: results.append(counter(key)), times)
        require(results == list(range(1, times + 1)), results[:5])
        return elapsed

    return connect, increment


def _crowding(make_member):
    members, rounds, runner = [], itertools.count(), asyncio.Runner()

    async def enter(address, size):
        gate = asyncio.Semaphore(CONNECTING_AT_ONCE)

        async def one(member):
            async with gate:
                await member.connect()
            await member.register()

        start = time.perf_counter()
        members.extend(make_member(address, index, size) for index in range(size))
        await asyncio.gather(*map(one, members))
        return time.perf_counter() - start

    async def meet(number):
        start = time.perf_counter()
        await asyncio.gather(*[member.barrier(number) for member in members])
        return time.perf_counter() - start

    async def meet_with_one_late(number):
        early = [asyncio.create_task(member.barrier(number)) for member in members[1:]]
        passed, _ = await asyncio.wait(early, timeout=1, return_when=asyncio.FIRST_COMPLETED)
        require(not passed, "the barrier opened with a member absent")
        await asyncio.gather(members[0].barrier(number), *early)
        return True

    def register(address, size):
        return runner.run(enter(address, size))

    def barrier():
        return runner.run(meet(next(rounds)))

    def check_barrier():
        return runner.run(meet_with_one_late(next(rounds)))

    return register, barrier, check_barrier
