import importlib
import os
import sys

from benchmarks import report

USUAL = ["execution", "transfers", "scaling", "large_ops", "memory", "coordination", "testing"]
SUITES = [*USUAL, "ten_thousand", "generation"]

chosen = sys.argv[1:] or USUAL
if unknown := set(chosen) - set(SUITES):
    sys.exit(f"Unknown suite {sorted(unknown)}. Choose from {SUITES}.")
os.environ["EAGERLY_DIRECT"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or a start would be timed with the compiling of its modules.
for name in chosen:
    report.run(name, importlib.import_module(f"benchmarks.{name}").TABLES)
