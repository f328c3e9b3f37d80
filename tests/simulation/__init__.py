"""A seeded simulation of the real state machine, with lost, repeated and late messages, deaths and restarts.

`python -m tests.simulation --seeds 5000` runs many seeds, and `--first N --seeds 1 --trace` prints the steps of one.
"""
