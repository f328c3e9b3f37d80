"""The measurements of a coordination service, shared by all systems.

`X_store server SIZE` runs the service for SIZE members, and `X_store clients ADDRESS` runs its clients.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import resource
import sys
import time

from benchmarks.contestants.measuring import require, resident_mb, seconds_each, serve, timed

# These options give each light client its own connection, as it would have in a real job.
CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), ("grpc.enable_channelz", 0)]
CONNECTING_AT_ONCE = 500
# With this timeout, XLA's light clients need to send no heartbeats. eagerly gets the same one, and pings every 10 s.
HEARTBEAT_TIMEOUT_S = 3600
WARM_UP_CALLS = 200


def serve_store(start_server, make_counter, make_member, *extra_measures):
    """Serve the measurements of a coordination service, as its server or as its clients.

    `start_server(size, ...)` returns the server's address and an object that must stay referenced while it runs.
    `make_counter(address)` returns a function that increments a key through the system's own client.
    `make_member(address, index, size)` returns a light client with the coroutines `connect`, `register` and
    `barrier(number)`. Each of `extra_measures` takes the address as its first argument.
    """
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if sys.argv[1] == "server":
        _serve_server(*start_server(int(sys.argv[2]), *sys.argv[3:]))
    else:
        address = sys.argv[2]
        others = {measure.__name__: functools.partial(measure, address) for measure in extra_measures}
        serve(
            use_cores,
            *_increment_measures(make_counter, address),
            *_member_measures(make_member, address),
            ready=lambda: True,
            **others,
        )


def _serve_server(listening_on, _server):
    serve(resident_mb, use_cores, address=lambda: listening_on, cpu_s=time.process_time)
    os._exit(0)


def use_cores(cores):
    """Confine every thread of this process to the given cores."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)
    return True


def _increment_measures(make_counter, address):
    connect, keys = functools.cache(make_counter), itertools.count()

    def increment(times):
        seconds_each(functools.partial(connect(address), "warm-up"), WARM_UP_CALLS)
        key, results, counter = f"counter{next(keys)}", [], connect(address)
        elapsed = seconds_each(lambda: results.append(counter(key)), times)
        require(results == list(range(1, times + 1)), results[:5])
        return elapsed

    def increment_after_pause(pause_s):
        counter = connect(address)
        before = counter("after a pause")
        time.sleep(pause_s)
        elapsed, after = timed(counter, "after a pause")
        require(after == before + 1, after)
        return elapsed

    return increment, increment_after_pause


def _member_measures(make_member, address):
    members, rounds, runner = [], itertools.count(), asyncio.Runner()

    async def register_all(size):
        semaphore = asyncio.Semaphore(CONNECTING_AT_ONCE)

        async def connect_and_register(member):
            async with semaphore:
                await member.connect()
            await member.register()

        start = time.perf_counter()
        members.extend(make_member(address, index, size) for index in range(size))
        await asyncio.gather(*map(connect_and_register, members))
        return time.perf_counter() - start

    async def run_barrier(number):
        start = time.perf_counter()
        await asyncio.gather(*[member.barrier(number) for member in members])
        return time.perf_counter() - start

    async def run_barrier_with_one_late(number):
        early = [asyncio.create_task(member.barrier(number)) for member in members[1:]]
        passed, _ = await asyncio.wait(early, timeout=1, return_when=asyncio.FIRST_COMPLETED)
        require(not passed, "the barrier opened with a member absent")
        await asyncio.gather(members[0].barrier(number), *early)
        return True

    def register(size):
        return runner.run(register_all(size))

    def barrier():
        return runner.run(run_barrier(next(rounds)))

    def check_barrier():
        return runner.run(run_barrier_with_one_late(next(rounds)))

    return register, barrier, check_barrier
