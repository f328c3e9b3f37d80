"""Measure the resident memory of the client and a worker during a million ops."""

from benchmarks.harness import Contestant
from benchmarks.report import megabytes

STEP = 200_000


def growth():
    with Contestant("eagerly_ops") as contestant:
        for step in range(1, 6):
            contestant.ask("chain", STEP)
            used = {side: megabytes(contestant.ask(f"{side}_mb")) for side in ("client", "worker")}
            yield {"ops so far": f"{step * STEP:,}", **used}


TABLES = [growth]
