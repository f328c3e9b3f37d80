import eagerly as eg
from benchmarks.contestants.ops import serve_ops
from eagerly import xp

FIRST, SECOND = "/job:worker/task:0", "/job:worker/task:1"


@eg.function
def three_tasks(x):
    with eg.device(FIRST):
        y = x + x
    with eg.device(SECOND):
        y = y * y
    with eg.device("/job:localhost"):
        return y + 1


with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster):
    ones = xp.ones((4, 4), dtype=xp.float32, device=FIRST)
    serve_ops(ones, lambda: eg.device(FIRST), three_tasks, cluster.pid(FIRST))
