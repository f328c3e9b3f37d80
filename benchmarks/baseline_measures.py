"""What each suite measures when the working tree is compared with an earlier commit.

A suite is a list of groups. A group is a function that takes a `Side`, starts that side's processes, and returns the
`Measure`s that can be taken on them.
"""

import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from benchmarks.contestants.measuring import timed
from benchmarks.harness import Contestant
from benchmarks.report import megabytes, micros, millis
from benchmarks.transfers import DIRECTIONS


class Side(NamedTuple):
    """One launch of the baseline or of the working tree, on one link."""

    environment: dict[str, str]
    enter_context: Callable  # Enters a context manager, which is left when the launch ends.

    def start(self, command):
        """Start one of this side's contestants, which runs until the launch ends."""
        return self.enter_context(Contestant(command, self.environment))


class Measure(NamedTuple):
    """An action to run and the figures that it returns. For every figure, lower is better."""

    labels: list[str]
    take: Callable  # Returns one figure for each label, or a number if there is one label.
    formatter: Callable = millis
    rounds: int = 9  # In each launch, after one to warm up. A measure with one round has no warm-up.


def _ops(side):
    ask = side.start("eagerly_ops").ask
    ask("one_op", 1)
    return [
        Measure(["an idle worker"], partial(ask, "worker_mb"), megabytes, rounds=1),
        Measure(["5,000 chained adds"], partial(ask, "chain", 5000), rounds=15),
        Measure(["one op and its result"], partial(ask, "one_op", 200), micros),
        Measure(["a function over three tasks"], partial(ask, "function", 150), micros),
        Measure(["a training step over two workers"], partial(ask, "training", 100), micros),
    ]


def _first_answer_s(side, command, *request):
    """Return the seconds from launching a contestant to its first answer."""
    start = time.perf_counter()
    with Contestant(command, side.environment) as contestant:
        contestant.ask(*request)
        return time.perf_counter() - start


def _first_result(side):
    take = partial(_first_answer_s, side, "eagerly_ops", "one_op", 1)
    return [Measure(["two workers and a first result"], take, rounds=3)]


def _slow_link(side):
    take = partial(side.start("eagerly_relayed 0.02").ask, "chain", 1000)
    return [Measure(["1,000 chained adds through a relay that delays by 20 ms"], take, rounds=3)]


def _copies(side):
    return [
        Measure(
            [f"64 MiB {direction}" for direction in DIRECTIONS],
            partial(side.start("eagerly_ops").ask, "transfers", 64 << 20),
        )
    ]


def _all_reduce(side):
    return [Measure(["a 64 MiB all-reduce"], partial(side.start("eagerly_reduce").ask, "all_reduce", 3), rounds=5)]


def _sizes(side):
    ask = side.start("eagerly_ops").ask
    return [
        Measure(
            [f"{name} {direction}" for direction in DIRECTIONS], partial(ask, "transfers", size, 20), micros, rounds=5
        )
        for name, size in {"4 B": 4, "64 KiB": 64 << 10, "1 MiB": 1 << 20}.items()
    ]


def _workers(side):
    ask = partial(side.start("eagerly_suites 4").ask, "on_every_worker")
    return [
        Measure(["2,000 chained adds on each of 4 workers"], partial(ask, 2000, 1), rounds=2),
        Measure(["one op on each of 4 workers, and the results"], partial(ask, 1, 100), micros, rounds=2),
    ]


def _ask_all_s(contestants, *request):
    """Send one request to all contestants at once, and return the seconds until all have answered."""
    with ThreadPoolExecutor(len(contestants)) as pool:
        return timed(lambda: list(pool.map(lambda contestant: contestant.ask(*request), contestants)))[0]


def _clients(side):
    command = side.start("eagerly_suites 1").ask("client_command")
    ask = partial(_ask_all_s, [side.start(command) for _ in range(4)])
    return [
        Measure(["10,000 chained adds from each of 4 clients"], partial(ask, "chain", 10_000), rounds=5),
        Measure(["300 ops and results for each of 4 clients"], partial(ask, "one_op", 300), rounds=5),
    ]


def _large_ops(side):
    ask = side.start("eagerly_suites 1").ask
    return [
        Measure(["200 ops on 100 MB, above idle"], partial(ask, "chain_growth_mb"), megabytes, rounds=1),
        Measure(["a 2,048-square float32 matmul"], partial(ask, "matmul"), rounds=1),
    ]


def _memory(side):
    ask = side.start("eagerly_ops").ask

    def resident_mb():
        for _ in range(5):
            ask("chain", 200_000)
        return ask("client_mb"), ask("worker_mb")

    labels = [f"the {process} after a million ops" for process in ("client", "worker")]
    return [Measure(labels, resident_mb, megabytes, rounds=1)]


def _store_clients(side, server_arguments, processes=1):
    """Start a coordinator and some client processes, and return the client processes."""
    address = side.start(f"eagerly_store server {server_arguments}").ask("address")
    return [side.start(f"eagerly_store clients {address}") for _ in range(processes)]


def _keys(side):
    (clients,) = _store_clients(side, 1)
    clients.ask("fill", 1000)
    return [
        Measure(["an increment"], partial(clients.ask, "increment", 500), micros),
        Measure(["listing 10 keys among 1,000"], partial(clients.ask, "list_small", 300), micros),
    ]


def _light_clients(side):
    (clients,) = _store_clients(side, 1000)
    clients.ask("ready")
    return [
        Measure(["1,000 register, light clients"], partial(clients.ask, "register", 1000), rounds=1),
        Measure(["a barrier of 1,000, light clients"], partial(clients.ask, "barrier")),
    ]


def _real_clients(side, size=200, processes=4):
    clients = _store_clients(side, size, processes)
    for index, contestant in enumerate(clients):
        contestant.ask("join", size, index, processes)
    label = f"a barrier of {size}, own clients in {processes} processes"
    return [Measure([label], partial(_ask_all_s, clients, "agents_barrier"))]


def _writes(side, is_durable):
    folder = side.enter_context(tempfile.TemporaryDirectory(dir="."))  # The system's temporary folder may be in memory.
    (clients,) = _store_clients(side, f"64 {os.path.relpath(folder)}/state.db" if is_durable else 64)
    clients.ask("join", 64)
    label = f"a write among 64 Agents, {'durable' if is_durable else 'in memory'}"
    return [Measure([label], lambda: 1 / clients.ask("writes_a_second", 40), micros, rounds=5)]


def _tests(side):
    ask = side.start("eagerly_tests").ask
    return [
        Measure(["a test in fresh processes"], partial(ask, "fresh"), rounds=3),
        Measure(["a test from the pool"], partial(ask, "pooled")),
    ]


SUITES = {
    "execution": [_ops, _first_result, _slow_link],
    "transfers": [_copies, _all_reduce],
    "scaling": [_workers, _clients, _sizes],
    "large_ops": [_large_ops],
    "memory": [_memory],
    "coordination": [
        _keys,
        _light_clients,
        _real_clients,
        partial(_writes, is_durable=False),
        partial(_writes, is_durable=True),
    ],
    "testing": [_tests],
}
