"""Measures eagerly beside its peers, in one run. `python -m benchmarks [SUITE...]`."""
