"""DistilGPT2's tokens a second: the example over two workers, beside the same model in one NumPy process."""

from benchmarks.harness import contestants, in_turns, print_table, require, verdict

PROMPT, COUNT = [464, 49823, 835, 284], 40


def main():
    with contestants(["eagerly_model"], ["numpy_model"]) as rivals:
        require(len({tuple(rival.ask("tokens", PROMPT, COUNT)) for rival in rivals}) == 1, "the tokens differ")
        ours, theirs = ((len(PROMPT) + COUNT - 1) / it for it in in_turns(rivals, "seconds", PROMPT, COUNT, rounds=7))
    row = ["DistilGPT2, tokens a second", f"{ours:.1f}", f"{theirs:.1f}", verdict("80%", ours >= 0.8 * theirs)]
    print_table(["work", "eagerly", "NumPy", "target"], [row])
