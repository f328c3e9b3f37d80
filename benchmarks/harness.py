"""Each system runs in a process of its own, and they take turns, so that a noisy minute hits them all alike."""

import contextlib
import json
import os
import tempfile
import time
from queue import SimpleQueue

import numpy as np
import psutil

from benchmarks.contestants.measuring import ANSWER
from eagerly.processes.children import Child, python_command, python_environment

OURS, GRPC = "eagerly", "eagerly, gRPC alone"
PATIENCE_S = 600
# The last contestant's threads may still spin.
PAUSE_S = 0.1
MOST_IDLE_CORES = 0.3
IDLE_WATCH_S = 0.5
# No peer reports to anyone, looks for a cloud, or talks over anything but loopback.
QUIET = {
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "ENABLE_OTEL_METRICS": "false",
    "ENABLE_OTEL_TRACING": "false",
    "ENABLE_RECORDER_TRACING": "false",
    "ENABLE_SQLITE_TRACING": "false",
    "GLOO_SOCKET_IFNAME": "lo",
    "TP_SOCKET_IFNAME": "lo",
}


class Contestant:
    """A module that calls `serve`. Its processes and its temporary files end with it.

    As in a shell, the command may begin with `NAME=value`. `environment` holds further variables.
    """

    def __init__(self, command, environment=()):
        words, settings = command.split(), dict(environment)
        while "=" in words[0]:
            name, value = words.pop(0).split("=", 1)
            settings[name] = value
        self._command, self._answers, self._folder = command, SimpleQueue(), tempfile.TemporaryDirectory()
        theirs, self._orders = os.pipe()
        env = {**python_environment(), **QUIET, **settings, "ORDERS_FD": str(theirs), "TMPDIR": self._folder.name}
        program = python_command(f"benchmarks.contestants.{words[0]}", *words[1:])
        self._child = Child(program, env, self._hear, lambda _: self._answers.put(None), [theirs])
        os.close(theirs)

    def ask(self, measure, *arguments):
        with contextlib.suppress(BrokenPipeError):  # It has died, and its output says why.
            os.write(self._orders, json.dumps([measure, *arguments]).encode() + b"\n")
        answer = self._answers.get(timeout=PATIENCE_S)
        if answer is None:
            raise RuntimeError(f"{self._command} failed at {measure}:\n{self._child.output}")
        return json.loads(answer)

    def cpu_s(self):
        root = psutil.Process(self._child.pid)
        return sum(sum(it.cpu_times()[:2]) for it in (root, *root.children(recursive=True)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        os.close(self._orders)
        self._folder.cleanup()

    def _hear(self, line):
        if line.startswith(ANSWER):
            self._answers.put(line.removeprefix(ANSWER))


def on_both_links(command):
    return {OURS: f"EAGERLY_DIRECT=1 {command}", GRPC: f"EAGERLY_DIRECT=0 {command}"}


@contextlib.contextmanager
def contestants(commands):
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Contestant(command)) for name, command in commands.items()}


def only(rivals, *names):
    return {name: rivals[name] for name in names}


def ask_each(rivals, measure, *arguments):
    return {name: rival.ask(measure, *arguments) for name, rival in rivals.items()}


def in_turns(rivals, measure, *arguments, rounds):
    """Each one's median, after a round to warm up."""
    ask_each(rivals, measure, *arguments)
    if len(rivals) > 1:
        _require_quiet(rivals)
    return medians(rivals, lambda rival: rival.ask(measure, *arguments), rounds)


def _require_quiet(rivals):
    for _ in range(20):
        before = {name: rival.cpu_s() for name, rival in rivals.items()}
        time.sleep(IDLE_WATCH_S)
        cores = {name: (rival.cpu_s() - before[name]) / IDLE_WATCH_S for name, rival in rivals.items()}
        if not (busy := [name for name, used in cores.items() if used > MOST_IDLE_CORES]):
            return
    raise RuntimeError(f"These use a core while idle, which slows the others: {busy}. Measure them apart.")


def first_answers_s(commands, measure, *arguments, rounds):
    """For each, the median time from launching its interpreter to its first answer."""

    def once(command):
        start = time.perf_counter()
        with Contestant(command) as contestant:
            contestant.ask(measure, *arguments)
            return time.perf_counter() - start

    return medians(commands, once, rounds)


def medians(rivals, turn, rounds):
    """A turn gives one figure, or a list of them."""
    results = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, rival in rivals.items():
            time.sleep(PAUSE_S)
            results[name].append(turn(rival))
    return {name: np.median(figures, axis=0) for name, figures in results.items()}
