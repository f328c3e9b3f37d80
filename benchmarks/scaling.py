"""Measure how eagerly scales with the number of workers, the number of clients and the size of a tensor."""

from concurrent.futures import ThreadPoolExecutor

import eagerly as eg
from benchmarks.contestants.measuring import require, seconds_each, timed
from benchmarks.harness import OURS, Contestant, ask_each, contestants, measure_interleaved, medians
from benchmarks.report import micros, millis
from benchmarks.transfers import DIRECTIONS
from eagerly import xp

COUNTS = [1, 2, 4, 8, 16]
SIZES = {"4 B": 4, "1 KiB": 1 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "1 GiB": 1 << 30}
CHAIN, FETCHES = 2000, 100


def workers():
    for count in COUNTS:
        start_s, cluster = timed(eg.LocalCluster, {"worker": count})
        with cluster, eg.connect(cluster):
            ones = [xp.ones((4, 4), dtype=xp.float32, device=f"/job:worker/task:{index}") for index in range(count)]
            chain_s, fetch_s = (_on_every_worker_s(ones, *workload) for workload in [(CHAIN, 1), (1, FETCHES)])
        yield {
            "workers": str(count),
            "starting them": millis(start_s),
            "chained adds on all, in total": f"{count * CHAIN / chain_s:,.0f} ops/s",
            "one op on each, and the results": micros(fetch_s),
        }


def _on_every_worker_s(ones, length, times):
    """Return the seconds to run `length` chained adds on each tensor's worker and fetch all of the results."""

    def chain(start):
        total = start
        with eg.device(start.device):
            for _ in range(length):
                total = total + start
        return total

    def take_sample(_):
        results = []
        elapsed = seconds_each(lambda: results.extend(result.numpy() for result in list(map(chain, ones))), times)
        require(all((result == length + 1).all() for result in results), results[0])
        return elapsed

    return medians({OURS: None}, take_sample, rounds=5)[OURS]


def clients():
    with eg.LocalCluster({"worker": 1}) as cluster, ThreadPoolExecutor(max(COUNTS)) as pool:
        command = f"EAGERLY_TOKEN={cluster.token} eagerly_client {cluster.coordinator_address} {cluster.run}"
        with contestants(dict.fromkeys(range(max(COUNTS)), command)) as processes:
            ask_each(processes, "one_op", 1)

            def at_once_s(*request):
                def take_sample(count):
                    return timed(lambda: list(pool.map(lambda index: processes[index].ask(*request), range(count))))[0]

                return medians({count: count for count in COUNTS}, take_sample, rounds=3)

            chain_s, fetch_s = at_once_s("chain", 5 * CHAIN), at_once_s("one_op", 3 * FETCHES)
    for count in COUNTS:
        yield {
            "clients of one worker": str(count),
            "chained adds, in total": f"{count * 5 * CHAIN / chain_s[count]:,.0f} ops/s",
            "ops with their results, in total": f"{count * 3 * FETCHES / fetch_s[count]:,.0f}/s",
        }


def sizes():
    with Contestant("eagerly_ops") as contestant:
        for name, size in SIZES.items():
            times, rounds = (20 if size <= 1 << 20 else 1), (5 if size < 1 << 30 else 1)
            seconds = measure_interleaved({OURS: contestant}, "transfers", size, times, rounds=rounds)[OURS]
            cells = [millis(elapsed) if elapsed >= 0.01 else micros(elapsed) for elapsed in seconds]
            yield {"tensor": name, **dict(zip(DIRECTIONS, cells, strict=True))}


TABLES = [workers, clients, sizes]
