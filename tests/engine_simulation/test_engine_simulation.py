from collections import Counter

from tests.engine_simulation.world import simulate

FAULTS = {"cut link", "lost task", "cancellation", "event during a kernel"}
FEATURES = {"call", "branch", "loop", "endless loop", "blocking op", "correct result", "failed result"}
PAUSES = {"MEMORY_PRESSURE inline", "MEMORY_PRESSURE in the background", "TOO_COSTLY inline", "MORE_WORK inline"}


def test_engines_agree_with_numpy_and_leak_nothing_under_faults():
    seen = sum(map(simulate, range(100)), Counter())
    assert seen.keys() >= FAULTS | FEATURES | PAUSES


def test_a_seed_is_deterministic():
    first, second = [], []
    simulate(7, first.append)
    simulate(7, second.append)
    assert first == second
    assert len(first) > 20
