"""Ops on a worker behind a relay that adds latency. The argument is the delay in each direction, in seconds."""

import sys

import eagerly as eg
from benchmarks.contestants.ops import chained, serve_ops
from eagerly import xp
from tests.support.relay import Relay

with (
    eg.LocalCluster({"worker": 1}) as cluster,
    Relay(cluster.spec.as_dict()["worker"][0], float(sys.argv[1])) as relay,
    eg.connect({"worker": [relay.address]}, token=cluster.token, run=cluster.run),
    eg.device("/job:worker/task:0"),
):
    ones = xp.ones((4, 4), dtype=xp.float32)
    serve_ops(add_up=lambda length: chained(ones, length).numpy())
