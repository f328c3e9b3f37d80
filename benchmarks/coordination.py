"""Compare the coordinator with XLA's coordination service and torch's TCPStore. Each server runs in its own process.

"Own clients" are each system's real client library. "Light clients" are one asyncio program that speaks each system's
wire protocol, with one connection for each member. That program's cost is included in the elapsed time, so the server's
CPU time is reported too.
"""

import contextlib
import itertools
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.contestants.measuring import seconds_each
from benchmarks.harness import GRPC, OURS, ask_each, contestants, measure_interleaved, medians, on_both_links, only
from benchmarks.report import best_modes, faster, headline, megabytes, micros, millis, row, verdict, within

PEERS = XLA, TORCH = "XLA", "TCPStore"
COMMANDS = {**on_both_links("eagerly_store"), XLA: "xla_store", TORCH: "torch_store"}
# Two medians of the same work differ by about this much.
NOISE = 1.1
# This pause outlasts every system's busy polling, and lets the cores go to sleep.
IDLE_S = 0.05


@contextlib.contextmanager
def services(size, commands, **server_arguments):
    """Start each system's server and one client process for it, and yield (servers, clients), both keyed by system."""
    server_commands = {
        name: f"{command} server {size} {server_arguments.get(name, '')}" for name, command in commands.items()
    }
    with contestants(server_commands) as servers:
        addresses = ask_each(servers, "address")
        with contestants(
            {name: f"{command} clients {addresses[name]}" for name, command in commands.items()}
        ) as clients:
            yield servers, clients


def increments():
    """Time an increment, and show each system with the placement on cores that suits it best.

    A round trip is mostly thread wake-ups, whose cost depends on which cores the threads use. XLA's threads are
    fastest with one core for each process, which the scheduler seldom chooses.
    """
    cores = sorted(os.sched_getaffinity(0))
    placements = {"free": (cores, cores), "together": (cores[:1], cores[:1]), "apart": (cores[:1], cores[-1:])}
    with services(1, COMMANDS) as (servers, clients):

        def measure(mode, *arguments):
            name, _, placement = mode.partition("/")
            server_cores, client_cores = placements[placement]
            servers[name].ask("use_cores", server_cores)
            clients[name].ask("use_cores", client_cores)
            return clients[name].ask(*arguments)

        ask_each(clients, "increment", 1)
        modes = {mode: mode for mode in map("/".join, itertools.product(COMMANDS, placements))}
        seconds = best_modes(medians(modes, lambda mode: measure(mode, "increment", 1000), rounds=5))
        paused = best_modes(medians(modes, lambda mode: measure(mode, "increment_after_pause", IDLE_S), rounds=11))
    targets = faster(2, seconds, XLA), within(2, seconds[OURS], seconds[TORCH], "TCPStore's time")
    yield headline("an increment, own clients", seconds, micros, PEERS, *targets)
    yield headline(f"an increment after {IDLE_S * 1000:.0f} ms idle", paused, micros, PEERS)


def measure_members(size, commands, rounds):
    """Register `size` light clients with each system and run barriers among them.

    Returns four dicts, keyed by system: the seconds to register, the seconds for a barrier, the server's CPU seconds
    for a barrier, and the growth of the server's memory in MB.
    """
    with services(size, commands) as (servers, clients):
        idle_mb = ask_each(servers, "resident_mb")
        ask_each(clients, "ready")
        register_s = ask_each(clients, "register", size)
        before_s = ask_each(servers, "cpu_s")
        barrier_s = measure_interleaved(clients, "barrier", rounds=rounds)
        cpu = {name: (total - before_s[name]) / (rounds + 1) for name, total in ask_each(servers, "cpu_s").items()}
        memory = {name: total - idle_mb[name] for name, total in ask_each(servers, "resident_mb").items()}
        ask_each(clients, "check_barrier")
    return register_s, barrier_s, cpu, memory


def light_clients():
    register_s, barrier_s, cpu, memory = measure_members(1000, COMMANDS, rounds=7)
    yield row("1,000 register, light clients", register_s, millis)
    yield headline("a barrier of 1,000, light clients", barrier_s, millis, PEERS, faster(1, barrier_s, XLA))
    yield row("the server's CPU time for it", cpu, millis)
    yield row("the server's memory for 1,000", memory, megabytes)


def real_clients(size=1000, processes=20):
    """Time a barrier among real clients. Each waits on a thread, so they are spread over several processes."""

    def measure(command):
        with contestants({"server": f"{command} server {size}"}) as servers, ThreadPoolExecutor(processes) as pool:
            client_command = f"{command} clients {servers['server'].ask('address')}"
            with contestants(dict.fromkeys(range(processes), client_command)) as clients:
                list(pool.map(lambda index: clients[index].ask("join", size, index, processes), clients))
                run_barrier = lambda: list(pool.map(lambda client: client.ask("agents_barrier"), clients.values()))  # noqa: E731
                return statistics.median([seconds_each(run_barrier, 1) for _ in range(8)][1:])

    seconds = {name: measure(command) for name, command in only(COMMANDS, OURS, GRPC, XLA).items()}
    target = within(1.5, seconds[OURS], seconds[XLA], "XLA's time")
    yield row("a barrier of 1,000, own clients in 20 processes", seconds, millis, target)


def durable_writes():
    commands = dict.fromkeys(["memory", "durable"], COMMANDS[OURS])
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,  # The system's temporary folder may be in memory.
        services(64, commands, durable=f"{os.path.relpath(folder)}/state.db") as (_, clients),
    ):
        ask_each(clients, "join", 64)
        memory, durable = measure_interleaved(clients, "writes_a_second", 40, rounds=5).values()
    yield row("writes from 64 Agents, in memory", {OURS: memory}, "{:,.0f}/s".format)
    target = verdict(f"{durable / memory:.2f}x in memory, for 0.5x", durable >= memory / 2)
    yield row("writes from 64 Agents, durable", {OURS: durable}, "{:,.0f}/s".format, target)


def listing(key_count=1_000_000):
    with services(1, dict.fromkeys(["few", "many"], COMMANDS[OURS])) as (_, clients):
        clients["few"].ask("fill", 1000)
        clients["many"].ask("fill", key_count)
        few, many = measure_interleaved(clients, "list_small", 300, rounds=11).values()
    yield row("listing 10 keys among 1,000", {OURS: few}, micros)
    yield row(f"listing 10 keys among {key_count:,}", {OURS: many}, micros, within(NOISE, many, few, "that"))


def all_rows():
    for part in (increments, light_clients, real_clients, durable_writes, listing):
        yield from part()


TABLES = [all_rows]
