"""A 64 MiB all-reduce over two workers, beside torch's gloo over two processes."""

from benchmarks.harness import contestants, in_turns, print_table


def main():
    with contestants(["eagerly_reduce"], ["gloo_reduce"]) as rivals:
        ours, theirs = in_turns(rivals, "all_reduce", 5)
    print_table(
        ["work", "eagerly", "gloo"], [["a 64 MiB all-reduce", f"{ours * 1e3:.0f} ms", f"{theirs * 1e3:.0f} ms"]]
    )
