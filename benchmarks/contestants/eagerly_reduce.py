"""A 64 MiB all-reduce between two eagerly workers."""

import eagerly as eg
from benchmarks.contestants.measuring import require, seconds_each, serve
from eagerly import xp


def all_reduce(times):
    def once():
        ends = workers.unpack(eg.all_reduce(ones)[:: ones.size - 1])
        require(all((component.numpy() == 2).all() for component in ends), ends)

    return seconds_each(once, times)


with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster):
    workers = eg.ParallelDevice(["/job:worker/task:0", "/job:worker/task:1"])
    ones = xp.ones(16 << 20, dtype=xp.float32, device=workers)
    serve(all_reduce)
