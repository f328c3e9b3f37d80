"""Remote ops and functions on 4x4 float32, beside TensorFlow in the better of its two modes."""

from benchmarks.harness import contestants, first_answers_s, in_turns, print_table, verdict

OURS = ["eagerly_ops"]
THEIRS = [["tensorflow_ops", "sync"], ["tensorflow_ops", "async"]]
CHAIN = 5000


def main():
    rows = []

    def compare(work, seconds, show, factor):
        ours, theirs = seconds[0], min(seconds[1:])
        rows.append(
            [work, show(ours), show(theirs), f"{theirs / ours:.1f}x", verdict(f"{factor}x", theirs >= factor * ours)]
        )

    with contestants(OURS, *THEIRS) as rivals:
        for rival in rivals:
            rival.ask("one_op", 1)
        idle_mb = rivals[0].ask("worker_mb")
        compare("5,000 chained adds", in_turns(rivals, "chain", CHAIN), lambda it: f"{CHAIN / it:,.0f} ops/s", 25)
        compare("one op and its result", in_turns(rivals, "one_op", 500), lambda it: f"{it * 1e6:,.0f} µs", 2)
        compare("a function over three tasks", in_turns(rivals, "function", 300), lambda it: f"{it * 1e6:,.0f} µs", 2)
        compare(
            "a training step over two workers", in_turns(rivals, "training", 200), lambda it: f"{it * 1e6:,.0f} µs", 2
        )
        theirs_mb = rivals[1].ask("worker_mb")
    medians = first_answers_s([OURS, THEIRS[0]], "one_op", 1, rounds=5)
    compare("two workers and a first result", medians, lambda it: f"{it:.2f} s", 10)
    ratio = f"{theirs_mb / idle_mb:.1f}x"
    rows.append(["an idle worker", f"{idle_mb:.0f} MB", f"{theirs_mb:.0f} MB", ratio, verdict("80 MB", idle_mb < 80)])
    print_table(["work", "eagerly", "TensorFlow", "gain", "target"], rows)
