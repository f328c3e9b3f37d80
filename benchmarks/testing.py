"""A three-process test with a barrier, beside TensorFlow's MultiProcessRunner."""

from benchmarks.harness import contestants, first_answers_s, in_turns, print_table, verdict

RIVALS = [["eagerly_tests"], ["tensorflow_tests"]]


def main():
    def row(work, seconds, limit_s):
        target = verdict(f"{limit_s * 1000:,.0f} ms", seconds[0] < limit_s) if limit_s else ""
        return [work, *(f"{it * 1000:,.0f} ms" for it in seconds), target]

    rows = [row("the first test, from launching the parent's Python", first_answers_s(RIVALS, "fresh", rounds=3), None)]
    with contestants(*RIVALS) as rivals:
        rows.append(row("a test in fresh processes", in_turns(rivals, "fresh", rounds=7), 1))
        rows.append(row("a test from the pool", in_turns(rivals, "pooled", rounds=21), 0.05))
    print_table(["work", "eagerly", "TensorFlow", "target"], rows)
