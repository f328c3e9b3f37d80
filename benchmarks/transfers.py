"""64 MiB of float32: up, down, from worker to worker, and in an all-reduce."""

from benchmarks.execution import ACTORS, ASYNC, COMMANDS, PEERS, RPC, SOCKET, SYNC
from benchmarks.harness import GRPC, OURS, ask_each, contestants, in_turns, on_both_links, only
from benchmarks.report import best_modes, faster, headline, millis, row

BYTES = 64 << 20
WAYS = ["up", "down", "worker to worker"]


def rate(seconds):
    return f"{BYTES / seconds / 1e9:.2f} GB/s"


def _seconds_each_way(commands):
    with contestants(commands) as rivals:
        ask_each(rivals, "one_op", 1)
        return in_turns(rivals, "transfers", BYTES, 3, rounds=5)


def copies():
    results = _seconds_each_way(only(COMMANDS, OURS, GRPC, SYNC, ASYNC, RPC, ACTORS, SOCKET))
    shortcut = _seconds_each_way({RPC: "torch_ops shared"})[RPC]  # Apart, since it spins while idle.
    for index, way in enumerate(WAYS):
        seconds = best_modes({name: it[index] for name, it in results.items()})
        yield headline(f"64 MiB {way}", seconds, rate, PEERS, faster(0.8, seconds, SOCKET), faster(1, seconds, *PEERS))
    for way, seconds in zip(WAYS, shortcut, strict=True):
        yield row(f"64 MiB {way}, by a same-host shortcut", {RPC: seconds}, rate)


def all_reduce():
    with contestants({**on_both_links("eagerly_reduce"), "gloo": "gloo_reduce"}) as rivals:
        seconds = in_turns(rivals, "all_reduce", 10, rounds=5)
    yield headline("a 64 MiB all-reduce", seconds, millis, ["gloo"], faster(1, seconds, "gloo"))


TABLES = [copies, all_reduce]
