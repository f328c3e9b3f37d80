"""Measure the working tree beside an earlier commit, and print the ratios.

Each side runs its own commit's contestant scripts on its own commit's packages. The two sides take turns, and swap
their order in every round. A process can be fast or slow for its whole life, so both are launched several times. A
ratio is the median of the ratios of the rounds, which cancels noise that lasts longer than a round.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

import numpy as np

from benchmarks.baseline_measures import SUITES, Side
from benchmarks.harness import PAUSE_S
from tests.support import revisions

LINKS = {"direct": "1", "gRPC alone": "0"}
ALLOWED_RATIO = 1.1
# This script only calls a commit's own suites, so a commit that predates it is given a copy.
_ADAPTER = "benchmarks/contestants/eagerly_suites.py"


def compare(commit, suites, launches):
    """Print a table for each suite, with the working tree's cost as a multiple of the commit's."""
    with tempfile.TemporaryDirectory() as folder:
        baseline = revisions.export(commit, folder)
        if not (baseline / _ADAPTER).exists():
            shutil.copy(revisions.WORKING_TREE / _ADAPTER, baseline / _ADAPTER)
        trees = baseline, revisions.WORKING_TREE
        for tree in trees:
            _check_imports(tree)
        for suite in suites:
            start = time.monotonic()
            print(f"\n## {suite}\n\n| work | link | {commit} | now | now / {commit} | 95% interval | |")
            print("| --- " * 7 + "|", flush=True)
            for group in SUITES[suite]:
                for link, direct in LINKS.items():
                    for (label, formatter), pairs in _measure(group, trees, direct, launches).items():
                        print(f"| {label} | {link} | {' | '.join(_cells(np.array(pairs), formatter))} |", flush=True)
            print(f"\n{suite} took {time.monotonic() - start:.0f} s.", flush=True)


def _environment(tree):
    return {"PYTHONPATH": revisions.python_path(tree, scripts=tree)}


def _check_imports(tree):
    """Raise unless a process with this tree's environment imports the packages and the contestants from the tree."""
    expected = {**revisions.package_folders(tree), "benchmarks": str(tree / "benchmarks")}
    source = "import json, sys; print(json.dumps({name: __import__(name).__path__[0] for name in sys.argv[1:]}))"
    command = [sys.executable, "-P", "-c", source, *expected]
    found = json.loads(subprocess.check_output(command, env={**os.environ, **_environment(tree)}))
    if found != expected:
        raise RuntimeError(f"A process that should import eagerly from {tree} imported {found}.")


def _measure(group, trees, direct, launches):
    """Return a (baseline, current) pair of figures from every round, keyed by the figure's label and formatter."""
    pairs, order = defaultdict(list), [0, 1]
    for _ in range(launches):
        with contextlib.ExitStack() as stack:
            sides = [Side({**_environment(tree), "EAGERLY_DIRECT": direct}, stack.enter_context) for tree in trees]
            for measures in zip(*map(group, sides), strict=True):
                labels, _, formatter, rounds = measures[0]
                if rounds > 1:
                    for measure in measures:
                        measure.take()
                for _ in range(rounds):
                    figures = {}
                    for side in order:
                        time.sleep(PAUSE_S)
                        figures[side] = np.atleast_1d(measures[side].take())
                    order.reverse()
                    for label, *pair in zip(labels, figures[0], figures[1], strict=True):
                        pairs[label, formatter].append(pair)
    return pairs


def _cells(pairs, formatter):
    """Return the two medians, their ratio, its bootstrapped interval and a verdict."""
    ratios = pairs[:, 1] / pairs[:, 0]
    resampled = np.random.default_rng(0).choice(ratios, (2000, len(ratios)))
    low, high = np.percentile(np.median(resampled, axis=1), [2.5, 97.5])
    verdict = "WORSE" if low > ALLOWED_RATIO else "unsure" if high > ALLOWED_RATIO else "ok"
    return [*map(formatter, np.median(pairs, axis=0)), f"{np.median(ratios):.2f}", f"{low:.2f} to {high:.2f}", verdict]
