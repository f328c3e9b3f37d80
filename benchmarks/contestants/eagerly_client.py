"""One of several clients that share a worker. The arguments are the coordinator's address and the run."""

import sys

import eagerly as eg
from benchmarks.contestants.ops import chained, serve_ops
from eagerly import xp

with eg.connect(sys.argv[1], run=sys.argv[2], wait_for={"worker": 1}), eg.device("/job:worker/task:0"):
    ones = xp.ones((4, 4), dtype=xp.float32)
    serve_ops(add_up=lambda length: chained(ones, length).numpy(), add=lambda: (ones + ones).numpy())
