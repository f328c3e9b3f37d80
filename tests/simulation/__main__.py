"""Runs a range of seeds, and prints how often each fault and outcome occurred."""

import argparse
from collections import Counter

from tests.simulation.world import simulate

parser = argparse.ArgumentParser(prog="python -m tests.simulation")
parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
parser.add_argument("--first", type=int, default=0, help="the seed to start from")
parser.add_argument("--trace", action="store_true", help="print every step")
options = parser.parse_args()

seen = Counter()
for seed in range(options.first, options.first + options.seeds):
    seen += simulate(seed, print if options.trace else None)
print(f"{options.seeds:,} seeds passed:", ", ".join(f"{count:,} {what}" for what, count in sorted(seen.items())))
