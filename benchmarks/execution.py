"""Compare the speed of remote ops and traced functions on 4x4 float32 tensors."""

import statistics

from benchmarks.contestants.mixed_ops import KINDS
from benchmarks.harness import (
    GRPC,
    OURS,
    Contestant,
    ask_each,
    contestants,
    first_answers_s,
    measure_interleaved,
    on_both_links,
    only,
)
from benchmarks.report import best_modes, faster, headline, megabytes, micros, millis, nanos, row, verdict, within

PEERS = TENSORFLOW, RPC, TENSORS, ACTORS = "TensorFlow", "torch RPC", "Monarch tensors", "Monarch actors"
SYNC, ASYNC, SOCKET, NUMPY = f"{TENSORFLOW}/sync", f"{TENSORFLOW}/async", "a bare socket", "local NumPy"
COMMANDS = {
    **on_both_links("eagerly_ops"),
    SYNC: "tensorflow_ops sync",
    ASYNC: "tensorflow_ops async",
    RPC: "torch_ops tcp",
    TENSORS: "monarch_tensors",
    ACTORS: "monarch_actors",
    SOCKET: "socket_ops",
    NUMPY: "numpy_ops",
}
CHAIN = 5000


def ops():
    with contestants(COMMANDS) as systems:
        ask_each(systems, "one_op", 1)
        idle_mb = best_modes(ask_each(only(systems, OURS, GRPC, SYNC), "worker_mb"))

        chaining = {name: system for name, system in systems.items() if name != SOCKET}
        seconds = best_modes(measure_interleaved(chaining, "chain", CHAIN, rounds=3))
        targets = faster(120, seconds, TENSORFLOW), faster(12, seconds, TENSORS, ACTORS)
        yield headline("5,000 chained adds", seconds, lambda elapsed: f"{CHAIN / elapsed:,.0f} ops/s", PEERS, *targets)

        seconds = best_modes(measure_interleaved(systems, "one_op", 200, rounds=5))
        targets = faster(8, seconds, TENSORFLOW), faster(3, seconds, *PEERS)
        yield headline("one op and its result", seconds, micros, PEERS, *targets)

        tracing = only(systems, OURS, GRPC, SYNC, ASYNC)
        seconds = best_modes(measure_interleaved(tracing, "function", 150, rounds=5))
        yield headline("a function over three tasks", seconds, micros, PEERS, faster(8, seconds, TENSORFLOW))

        seconds = best_modes(measure_interleaved(tracing, "training", 100, rounds=5))
        yield headline("a training step over two workers", seconds, micros, PEERS, faster(2, seconds, TENSORFLOW))

    seconds = best_modes(first_answers_s(only(COMMANDS, OURS, GRPC, SYNC, RPC, TENSORS, ACTORS), "one_op", 1, rounds=3))
    yield headline("two workers and a first result", seconds, millis, PEERS, faster(1, seconds, *PEERS))
    yield row("an idle worker", idle_mb, megabytes, verdict("80 MB", idle_mb[OURS] < 80))


def mixed_ops():
    """Compare each kind of queued remote op with the same line in local NumPy."""
    with contestants({OURS: "mixed_ops eagerly", NUMPY: "mixed_ops numpy"}) as systems:
        by_kind = {kind: measure_interleaved(systems, "seconds_per_op", kind, 20_000, rounds=7) for kind in KINDS}
    ratios = {kind: seconds[OURS] / seconds[NUMPY] for kind, seconds in by_kind.items()}
    for kind, seconds in by_kind.items():
        yield row(f"{kind}: `{KINDS[kind]}`", seconds, nanos) | {"ratio": f"{ratios[kind]:.1f}"}
    mean = {name: statistics.geometric_mean(seconds[name] for seconds in by_kind.values()) for name in systems}
    target = within(2, mean[OURS], mean[NUMPY], "NumPy's time")
    yield headline(f"mixed ops, the mean of {len(KINDS)} kinds", mean, nanos, [NUMPY], target)
    worst = max(ratios, key=ratios.get)
    target = within(4, by_kind[worst][OURS], by_kind[worst][NUMPY], "NumPy's time")
    yield headline(f"mixed ops, the worst kind ({worst})", by_kind[worst], nanos, [NUMPY], target)


def slow_link(delay_s=0.02):
    """Count how many network round trips a chain of ops takes on a link with high latency."""
    with Contestant(f"eagerly_relayed {delay_s}") as contestant:
        seconds = measure_interleaved({OURS: contestant}, "chain", 1000, rounds=5)
    work = f"1,000 chained adds through a relay that delays each way by {delay_s * 1e3:.0f} ms"
    yield row(work, seconds, lambda elapsed: f"{elapsed / (2 * delay_s):.2f} round trips")


TABLES = [ops, mixed_ops, slow_link]
