"""The coordinator beside XLA's coordination service and torch's TCPStore. Every server has a process of its own.

"Own clients" are each system's real ones. "Light clients" are one asyncio program that speaks each system's wire
protocol, with a connection for each agent; its own cost is in the time, so the server's CPU time is given too.
"""

import contextlib
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import contestants, in_turns, print_table, seconds_each, verdict

SYSTEMS = OURS, XLA, TORCH = "eagerly_store", "xla_store", "torch_store"
HEADINGS = ["work", "eagerly", "XLA", "TCPStore", "target"]
# Two medians of the same work differ by about this much.
NOISE = 1.1
NEAR_LINEAR = 1.5


@contextlib.contextmanager
def services(size, *systems):
    """The servers, the clients' processes and the addresses. A system is a module, then its server's arguments."""
    systems = [[system] if isinstance(system, str) else system for system in systems]
    with (
        contestants(*[[module, "server", str(size), *more] for module, *more in systems]) as servers,
        contestants(*[[module] for module, *_ in systems]) as clients,
    ):
        yield servers, clients, [server.ask("address") for server in servers]


def ask_each(rivals, measure, addresses, *arguments):
    return [rival.ask(measure, address, *arguments) for rival, address in zip(rivals, addresses, strict=True)]


def row(work, figures, form, target=""):
    return [work, *map(form.format, figures), *[""] * (3 - len(figures)), target]


def within(factor, ours, theirs, whose):
    return verdict(f"{ours / theirs:.2f}x {whose}, for {factor:g}x", ours <= factor * theirs)


def increments():
    with services(1, *SYSTEMS) as (_, clients, addresses):
        ask_each(clients, "connect", addresses)
        micros = [1e6 * seconds for seconds in in_turns(clients, "increment", 500, rounds=15)]
    yield row("an increment, own clients", micros, "{:,.0f} µs", within(1.25, *micros[:2], "XLA's"))


def crowd(size, rounds, *systems):
    """For each system: the time to register, a barrier's time, its server's CPU time, and the memory for it all."""
    with services(size, *systems) as (servers, clients, addresses):
        idle_mb = [server.ask("resident_mb") for server in servers]
        registering = ask_each(clients, "register", addresses, size)
        before_s = [server.ask("cpu_s") for server in servers]
        meeting = in_turns(clients, "barrier", rounds=rounds)
        cpu = [(server.ask("cpu_s") - it) / (rounds + 1) for server, it in zip(servers, before_s, strict=True)]
        memory = [server.ask("resident_mb") - it for server, it in zip(servers, idle_mb, strict=True)]
        for client in clients:
            client.ask("check_barrier")
    return registering, meeting, cpu, memory


def crowds():
    small = registering, meeting, cpu, memory = crowd(1000, 9, *SYSTEMS)
    yield row("1,000 register, light clients", registering, "{:.2f} s")
    yield row("a barrier of 1,000, light clients", meeting, "{:.3f} s", within(1.5, *meeting[:2], "XLA's"))
    yield row("the server's CPU time for it", cpu, "{:.3f} s")
    yield row("the server's memory for 1,000", memory, "{:.0f} MB")
    # One system at a time, since the pings of 10,000 idle agents would slow a rival's turn.
    large = [[it for (it,) in measure] for measure in zip(*[crowd(10_000, 3, it) for it in SYSTEMS], strict=True)]
    works = {
        "10,000 register, light clients": "{:.2f} s",
        "a barrier of 10,000, light clients": "{:.2f} s",
        "the server's CPU time for that": "{:.2f} s",
        "the server's memory for 10,000": "{:.0f} MB",
    }
    for (work, form), many, few in zip(works.items(), large, small, strict=True):
        yield row(work, many, form, within(NEAR_LINEAR, many[0], 10 * few[0], "linear"))


def real_crowd(size=1000, processes=20):
    """An Agent has three threads, and CPython bogs down with thousands, so several processes share them."""

    def measure(system):
        with (
            services(size, system) as (_, _, (address,)),
            contestants(*[[system]] * processes) as clients,
            ThreadPoolExecutor(processes) as pool,
        ):
            list(pool.map(lambda at: clients[at].ask("join", address, size, at, processes), range(processes)))
            meet = lambda: list(pool.map(lambda it: it.ask("agents_barrier"), clients))  # noqa: E731
            return statistics.median([seconds_each(meet, 1) for _ in range(8)][1:])

    meeting = list(map(measure, (OURS, XLA)))
    yield row("a barrier of 1,000, own clients in 20 processes", meeting, "{:.3f} s", within(1.5, *meeting, "XLA's"))


def durable_writes():
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,  # The system's own may be in memory.
        services(64, OURS, [OURS, f"{folder}/state.db"]) as (_, clients, addresses),
    ):
        ask_each(clients, "join", addresses, 64)
        memory, durable = in_turns(clients, "writes_a_second", 40)
    yield row("writes from 64 Agents, in memory", [memory], "{:,.0f}/s")
    target = verdict(f"{durable / memory:.2f}x in memory, for 0.5x", durable >= memory / 2)
    yield row("writes from 64 Agents, durable", [durable], "{:,.0f}/s", target)


def listing():
    with services(1, OURS, OURS) as (_, clients, addresses):
        for client, address, size in zip(clients, addresses, (1000, 1_000_000), strict=True):
            client.ask("fill", address, size)
        few, many = [1e6 * seconds for seconds in in_turns(clients, "list_small", 300, rounds=15)]
    yield row("listing 10 keys among 1,000", [few], "{:,.0f} µs")
    yield row("listing 10 keys among 1,000,000", [many], "{:,.0f} µs", within(NOISE, many, few, "that"))


def main():
    parts = (increments, crowds, real_crowd, durable_writes, listing)
    print_table(HEADINGS, (each for part in parts for each in part()))
