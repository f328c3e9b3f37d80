"""Compare the time of a three-process test that has a barrier with TensorFlow's MultiProcessRunner."""

from benchmarks.harness import OURS, contestants, first_answers_s, measure_interleaved
from benchmarks.report import millis, row, verdict

COMMANDS = {OURS: "eagerly_tests", "TensorFlow": "tensorflow_tests"}


def tests():
    yield row(
        "the first test, from launching the parent's Python", first_answers_s(COMMANDS, "fresh", rounds=3), millis
    )
    with contestants(COMMANDS) as systems:
        seconds = measure_interleaved(systems, "fresh", rounds=3)
        yield row("a test in fresh processes", seconds, millis, verdict("1 s", seconds[OURS] < 1))
        seconds = measure_interleaved(systems, "pooled", rounds=9)
        yield row("a test from the pool", seconds, millis, verdict("50 ms", seconds[OURS] < 0.05))


TABLES = [tests]
