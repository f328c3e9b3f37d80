"""Compare the time of a three-process test that has a barrier with TensorFlow's, and under the two markers."""

from benchmarks.harness import OURS, contestants, first_answers_s, measure_interleaved
from benchmarks.report import millis, row, verdict, within

COMMANDS = {OURS: "eagerly_tests", "TensorFlow": "tensorflow_tests"}
EAGERLY_MARKER, PICKLING_MARKER = "`mark.eagerly`", "`mark.multiprocess`"
MARKERS = {EAGERLY_MARKER: "eagerly_markers eagerly", PICKLING_MARKER: "eagerly_markers multiprocess"}


def tests():
    yield row(
        "the first test, from launching the parent's Python", first_answers_s(COMMANDS, "fresh", rounds=3), millis
    )
    with contestants(COMMANDS) as systems:
        seconds = measure_interleaved(systems, "fresh", rounds=3)
        yield row("a test in fresh processes", seconds, millis, verdict("1 s", seconds[OURS] < 1))
        seconds = measure_interleaved(systems, "pooled", rounds=9)
        yield row("a test from the pool", seconds, millis, verdict("50 ms", seconds[OURS] < 0.05))


def markers():
    with contestants(MARKERS) as systems:
        for work, measure, rounds in [("in fresh processes", "fresh", 5), ("from the pool", "pooled", 21)]:
            seconds = measure_interleaved(systems, measure, rounds=rounds)
            target = within(3, seconds[EAGERLY_MARKER], seconds[PICKLING_MARKER], PICKLING_MARKER)
            yield row(f"a pytest test {work}", seconds, millis, target)


TABLES = [tests, markers]
