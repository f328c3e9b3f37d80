"""Compare a converted Hugging Face encoder on workers with the same module in local torch."""

from benchmarks.harness import contestants, measure_interleaved, medians
from benchmarks.large_ops import ONE_THREAD
from benchmarks.report import millis, row, verdict, within

ON_TORCH, ON_NUMPY, LOCAL = "eagerly, torch backend", "eagerly, NumPy backend", "local torch"
MODES = {ON_TORCH: "torch", ON_NUMPY: "numpy", LOCAL: "local"}
# Each case has a batch size, a sequence length, the calls in one sample, and the target as a multiple of torch's time.
CASES = [(16, 64, 1, 1.15), (1, 16, 10, 1.5)]
IN_FLIGHT = 12


def encoder():
    with contestants({name: f"{ONE_THREAD} converted_encoder {mode}" for name, mode in MODES.items()}) as systems:
        for batch, length, calls, factor in CASES:
            seconds = measure_interleaved(systems, "latency_s", batch, length, calls, rounds=5)
            target = within(factor, seconds[ON_TORCH], seconds[LOCAL], "torch's time")
            yield row(f"a batch of {batch} x {length} tokens", seconds, millis, target)
        one_s, two_s = medians(
            {"one": 1, "two": 2}, lambda stages: systems[ON_TORCH].ask("in_flight_s", stages, 16, 64, IN_FLIGHT), 3
        ).values()
    target = verdict(f"{one_s / two_s:.2f}x the throughput of one stage, for 1.6x", one_s >= 1.6 * two_s)
    yield row(f"each of {IN_FLIGHT} batches of 16 x 64 in flight, one stage", {ON_TORCH: one_s}, millis)
    yield row(f"each of {IN_FLIGHT} batches of 16 x 64 in flight, two stages", {ON_TORCH: two_s}, millis, target)


TABLES = [encoder]
