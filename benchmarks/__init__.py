"""Benchmarks that compare eagerly with similar systems (its peers). Run `python -m benchmarks [SUITE...]`."""
