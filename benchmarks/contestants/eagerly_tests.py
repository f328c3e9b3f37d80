"""A three-process test under `eagerly.testing`, in fresh processes and in a pool."""

import eagerly as eg
from benchmarks.contestants.measuring import require, seconds_each, serve

JOBS = {"worker": 3}


def body(task):
    task.agent.barrier("all")
    return task.index


def timed(run):
    return seconds_each(lambda: require(sorted(run().values()) == [0, 1, 2], "not every task ran"), 1)


def fresh():
    return timed(lambda: eg.testing.run(body, JOBS))


def pooled():
    return timed(lambda: pool.run(body))


with eg.testing.Pool(JOBS) as pool:
    serve(fresh, pooled)
