"""Compare `eagerly worker --tensorflow` with `tf.distribute.Server`, as a task of an unmodified TensorFlow program.

Both are ps tasks of one cluster, so the same client and the same workers use each in turn.
"""

import contextlib
import json
import socket
import sys
import time

import psutil

from benchmarks.contestants.embedding_model import WORKERS
from benchmarks.contestants.measuring import require, resident_mb
from benchmarks.harness import OFFLINE_ENVIRONMENT, OURS, Contestant, medians
from benchmarks.report import megabytes, micros, millis, row, within
from benchmarks.training import TENSORFLOW, precise_millis
from eagerly import ClusterSpec
from eagerly.processes.children import Child, python_command, python_environment

TENSORFLOW_SERVER = """
import tensorflow as tf
resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id).join()
"""
COMMANDS = {
    OURS: python_command("eagerly", "worker", "--tensorflow"),
    TENSORFLOW: [sys.executable, "-c", TENSORFLOW_SERVER],
}
PS_TASKS = {OURS: 0, TENSORFLOW: 1}
START_ROUNDS, ROUNDS = 3, 5


@contextlib.contextmanager
def task(system, jobs, job, index):
    """Start one of a system's servers, and yield its process."""
    config = json.dumps({"cluster": jobs, "task": {"type": job, "index": index}})
    environment = {**python_environment(), **OFFLINE_ENVIRONMENT, "TF_CONFIG": config, "EAGERLY_TOKEN": "benchmark"}
    child = Child(COMMANDS[system], environment, lambda _: None, lambda _: None)
    try:
        yield child
    finally:
        child.kill()


def await_listening(child, address):
    host, port = address.rsplit(":", 1)
    while True:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection((host, int(port))):
            return
        require(not child.wait(0.005), f"the server exited:\n{child.output}")


def ratio_row(work, figures, formatter, factor=None):
    """Return a row, with the target that eagerly's figure is at most `factor` times TensorFlow's."""
    targets = [within(factor, figures[OURS], figures[TENSORFLOW], "TensorFlow's")] if factor else []
    return row(work, figures, formatter, *targets)


def start_rows():
    def sample(system):
        jobs, start = ClusterSpec.local({"ps": 1}).as_dict(), time.perf_counter()
        with task(system, jobs, "ps", 0) as child:
            await_listening(child, jobs["ps"][0])
            return time.perf_counter() - start, resident_mb(child.pid)

    figures = medians({system: system for system in COMMANDS}, sample, START_ROUNDS)
    yield ratio_row("starting a task", {system: seconds for system, (seconds, _) in figures.items()}, millis, 0.1)
    yield ratio_row("an idle task", {system: size for system, (_, size) in figures.items()}, megabytes, 0.1)


def client_of(jobs):
    return Contestant(f"tensorflow_client {json.dumps(jobs, separators=(',', ':'))}")


def timing_rows(work, client, servers, measure, count, formatter, factor=None):
    """Yield a row with the elapsed time for one repetition, and a row with the task's CPU time for it."""

    def sample(system):
        process = psutil.Process(servers[system].pid)
        cpu_before_s = sum(process.cpu_times()[:2])
        seconds = client.ask(measure, PS_TASKS[system], count)
        return seconds, (sum(process.cpu_times()[:2]) - cpu_before_s) / count

    systems = {system: system for system in servers}
    medians(systems, sample, rounds=1)  # This round traces the functions and creates the variables.
    figures = medians(systems, sample, ROUNDS)
    yield ratio_row(work, {system: seconds for system, (seconds, _) in figures.items()}, formatter, factor)
    yield ratio_row("the task's CPU time for it", {system: cpu for system, (_, cpu) in figures.items()}, formatter)


def client_rows():
    jobs = ClusterSpec.local({"ps": len(PS_TASKS), "worker": WORKERS}).as_dict()
    with contextlib.ExitStack() as stack:
        servers = {system: stack.enter_context(task(system, jobs, "ps", index)) for system, index in PS_TASKS.items()}
        workers = [stack.enter_context(task(TENSORFLOW, jobs, "worker", index)) for index in range(WORKERS)]
        for child, address in zip([*servers.values(), *workers], jobs["ps"] + jobs["worker"], strict=True):
            await_listening(child, address)
        with client_of({"ps": jobs["ps"]}) as client:
            yield from timing_rows("one op and its result", client, servers, "round_trip", 250, micros, 1.2)
        with client_of(jobs) as client:
            work = "a step of the embedding model"
            yield from timing_rows(work, client, servers, "embedding_step", 50, precise_millis, 1.2)
            yield from timing_rows("a step with 81 small variables", client, servers, "deep_step", 6, millis)


def beside_tensorflows_server():
    yield from start_rows()
    yield from client_rows()


TABLES = [beside_tensorflows_server]
