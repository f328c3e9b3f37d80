"""The floor of an op: no other process."""

import numpy as np

from benchmarks.contestants.ops import chained, serve_ops

ones = np.ones((4, 4), np.float32)
serve_ops(add_up=lambda length: chained(ones, length), add=lambda: ones + ones)
