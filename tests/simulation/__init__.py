"""The real state machine, driven from a seed through lost, repeated and late messages, deaths and restarts.

`python -m tests.simulation --seeds 5000` runs many seeds, and `--first N --seeds 1 --trace` shows one.
"""
