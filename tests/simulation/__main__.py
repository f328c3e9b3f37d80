"""Runs a range of seeds, and prints how often each fault and outcome occurred."""

import argparse
from collections import Counter

from tests.simulation.preemption import PreemptionWorld
from tests.simulation.world import World, simulate

WORLDS = {world_class.__name__: world_class for world_class in (World, PreemptionWorld)}

parser = argparse.ArgumentParser(prog="python -m tests.simulation")
parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
parser.add_argument("--first", type=int, default=0, help="the seed to start from")
parser.add_argument("--trace", action="store_true", help="print every step")
parser.add_argument("--world", choices=WORLDS, default="World", help="which workload to simulate")
options = parser.parse_args()

seen = Counter()
for seed in range(options.first, options.first + options.seeds):
    seen += simulate(seed, print if options.trace else None, WORLDS[options.world])
print(f"{options.seeds:,} seeds passed:", ", ".join(f"{count:,} {what}" for what, count in sorted(seen.items())))
