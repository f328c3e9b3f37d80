"""DistilGPT2's tokens a second: the example over two workers, beside the same model in one NumPy process."""

from benchmarks.contestants.measuring import require
from benchmarks.harness import OURS, ask_each, contestants, in_turns
from benchmarks.report import faster, row

PROMPT, COUNT = [464, 49823, 835, 284], 40
STEPS = len(PROMPT) + COUNT - 1
NUMPY = "local NumPy"


def tokens():
    with contestants({OURS: "eagerly_model", NUMPY: "numpy_model"}) as rivals:
        ours, theirs = ask_each(rivals, "tokens", PROMPT, COUNT).values()
        require(ours == theirs, "the tokens differ")
        seconds = in_turns(rivals, "seconds", PROMPT, COUNT, rounds=7)
    yield row("DistilGPT2, tokens a second", seconds, lambda it: f"{STEPS / it:.1f}", faster(0.8, seconds, NUMPY))


TABLES = [tokens]
