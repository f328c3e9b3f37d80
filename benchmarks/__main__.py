import importlib
import os
import platform
import sys

SUITES = ["execution", "all_reduce", "large_ops", "generation", "memory", "coordination", "testing"]

chosen = sys.argv[1:] or SUITES
if unknown := set(chosen) - set(SUITES):
    sys.exit(f"Unknown suite {sorted(unknown)}. Choose from {SUITES}.")
print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
for name in chosen:
    print(f"\n## {name}\n", flush=True)
    importlib.import_module(f"benchmarks.{name}").main()
