"""Compare transfers of 64 MiB: client to worker (up), worker to client (down), worker to worker, and all-reduce."""

from benchmarks.execution import ACTORS, ASYNC, COMMANDS, PEERS, RPC, SOCKET, SYNC
from benchmarks.harness import GRPC, OURS, ask_each, contestants, measure_interleaved, on_both_links, only
from benchmarks.report import best_modes, faster, headline, millis, row

BYTES = 64 << 20
DIRECTIONS = ["up", "down", "worker to worker"]


def rate(seconds):
    return f"{BYTES / seconds / 1e9:.2f} GB/s"


def _seconds_by_direction(commands):
    with contestants(commands) as systems:
        ask_each(systems, "one_op", 1)
        return measure_interleaved(systems, "transfers", BYTES, 3, rounds=5)


def copies():
    results = _seconds_by_direction(only(COMMANDS, OURS, GRPC, SYNC, ASYNC, RPC, ACTORS, SOCKET))
    shortcut = _seconds_by_direction({RPC: "torch_ops shared"})[RPC]  # Run alone: it busy-polls while idle.
    for index, direction in enumerate(DIRECTIONS):
        seconds = best_modes({name: timings[index] for name, timings in results.items()})
        yield headline(
            f"64 MiB {direction}", seconds, rate, PEERS, faster(0.8, seconds, SOCKET), faster(1, seconds, *PEERS)
        )
    for direction, seconds in zip(DIRECTIONS, shortcut, strict=True):
        yield row(f"64 MiB {direction}, by a same-host shortcut", {RPC: seconds}, rate)


def all_reduce():
    with contestants({**on_both_links("eagerly_reduce"), "gloo": "gloo_reduce"}) as systems:
        seconds = measure_interleaved(systems, "all_reduce", 10, rounds=5)
    yield headline("a 64 MiB all-reduce", seconds, millis, ["gloo"], faster(1.1, seconds, "gloo"))


TABLES = [copies, all_reduce]
