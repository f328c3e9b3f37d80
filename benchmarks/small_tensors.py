"""Measure work on tensors so small that the cost of each op matters more than its arithmetic."""

from benchmarks.harness import OURS, Contestant, contestants, measure_interleaved
from benchmarks.report import headline, micros, millis, row, within

TORCH, FUSED = "local torch", "local torch, fused ops"
COMMANDS = {OURS: "eagerly_small_tensors", TORCH: "torch_small_tensors plain", FUSED: "torch_small_tensors fused"}
STEPS = 200
CHECKPOINT_TENSORS = 10_000


def tape_step():
    """Train a net with layers of 16, 32 and 4 units on a batch of 32. eagerly's ops run on a worker."""
    with contestants(COMMANDS) as systems:
        seconds = measure_interleaved(systems, "training", STEPS, STEPS, rounds=9)
        target = within(1.5, seconds[OURS], seconds[TORCH], "the same ops in local torch")
        yield headline("an untraced tape step of a tiny two-layer net", seconds, micros, (TORCH, FUSED), target)

        seconds = measure_interleaved(systems, "training", STEPS, 1, rounds=5)
        yield row("the same, reading the loss after every step", seconds, micros)


def checkpoint():
    with Contestant(COMMANDS[OURS]) as contestant:
        save_s, load_s = measure_interleaved({OURS: contestant}, "checkpoint", CHECKPOINT_TENSORS, rounds=3)[OURS]
    work, target = (
        f"a checkpoint of {CHECKPOINT_TENSORS:,} small tensors",
        within(3, load_s, save_s, "the time to save"),
    )
    yield row(work, {"save": save_s, "load": load_s}, millis, target)


TABLES = [tape_step, checkpoint]
