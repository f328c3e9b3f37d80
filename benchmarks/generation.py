"""Compare DistilGPT2's tokens per second on two workers with the same model in one NumPy process."""

from benchmarks.contestants.measuring import require
from benchmarks.harness import OURS, ask_each, contestants, measure_interleaved
from benchmarks.report import faster, headline

PROMPT, COUNT = [464, 49823, 835, 284], 40
STEPS = len(PROMPT) + COUNT - 1
NUMPY = "local NumPy"


def tokens():
    with contestants({OURS: "eagerly_model", NUMPY: "numpy_model"}) as systems:
        eagerly_tokens, numpy_tokens = ask_each(systems, "tokens", PROMPT, COUNT).values()
        require(eagerly_tokens == numpy_tokens, "the tokens differ")
        seconds = measure_interleaved(systems, "seconds", PROMPT, COUNT, rounds=7)
    target = faster(0.9, seconds, NUMPY)
    yield headline("DistilGPT2, tokens a second", seconds, lambda elapsed: f"{STEPS / elapsed:.1f}", [NUMPY], target)


TABLES = [tokens]
