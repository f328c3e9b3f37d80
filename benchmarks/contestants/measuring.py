"""The contestant's side of the harness. It does not import eagerly, so that peers' timings do not include that."""

import json
import os
import sys
import time

ANSWER = "answer: "


def serve(*measures, **by_name):
    """Answer the harness's requests until it closes the pipe. Each request names one of these functions to call."""
    by_name |= {measure.__name__: measure for measure in measures}
    for request in open(int(os.environ["ORDERS_FD"])):  # noqa: SIM115
        name, *arguments = json.loads(request)
        print(f"\n{ANSWER}{json.dumps(by_name[name](*arguments))}", flush=True)


def timed(action, *arguments):
    """Call the action, and return the elapsed seconds and its result."""
    start = time.perf_counter()
    result = action(*arguments)
    return time.perf_counter() - start, result


def seconds_each(action, times):
    """Call the action repeatedly, and return the mean seconds for one call."""
    start = time.perf_counter()
    for _ in range(times):
        action()
    return (time.perf_counter() - start) / times


def resident_mb(pid=None):
    import psutil

    return psutil.Process(pid).memory_info().rss / 1e6


def require(condition, message):
    if not condition:
        sys.exit(f"Wrong result: {message}")
