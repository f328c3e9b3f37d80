"""The benchmarks' command line. Each suite is a module whose `TABLES` lists functions that yield table rows."""

import argparse
import importlib
import os

from benchmarks import baseline, report

DEFAULT_SUITES = [
    "execution",
    "transfers",
    "scaling",
    "large_ops",
    "torch_models",
    "small_tensors",
    "training",
    "tensorflow_clients",
    "memory",
    "coordination",
    "testing",
]
SUITES = [*DEFAULT_SUITES, "ten_thousand", "generation", "recovery"]

parser = argparse.ArgumentParser("python -m benchmarks", description="Measure eagerly beside its peers.")
parser.add_argument("suites", nargs="*", metavar="SUITE", default=DEFAULT_SUITES, help=f"any of {', '.join(SUITES)}")
parser.add_argument("--baseline", metavar="COMMIT", help="measure beside this commit instead, and only print")
parser.add_argument("--launches", type=int, default=3, metavar="N", help="with --baseline, launch each side N times")
arguments = parser.parse_args()
known = SUITES if arguments.baseline is None else list(baseline.SUITES)
if unknown := set(arguments.suites) - set(known):
    parser.error(f"Unknown suite {sorted(unknown)}. Choose from {known}.")
if arguments.launches < 1:
    parser.error("--launches must be at least 1.")
os.environ["EAGERLY_DIRECT"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise start-up times would include compiling the modules.
if arguments.baseline is None:
    for name in arguments.suites:
        report.run(name, importlib.import_module(f"benchmarks.{name}").TABLES)
else:
    baseline.compare(arguments.baseline, arguments.suites, arguments.launches)
