"""Ops in local NumPy, which is the lower bound for the time of a remote op."""

import numpy as np

from benchmarks.contestants.ops import chained, serve_ops

ones = np.ones((4, 4), np.float32)
serve_ops(add_up=lambda length: chained(ones, length), add=lambda: ones + ones)
