"""Start the systems under test, and collect their measurements.

A contestant is a script in benchmarks/contestants that runs one system in its own process. The harness sends it the
name of a measurement to take, and reads back the result. Contestants are measured in alternation, so that a period of
noise on the machine affects all of them equally.
"""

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
ANSWER_TIMEOUT_S = 600
# The pause before each sample, because the previous contestant's threads may still be busy-polling.
PAUSE_S = 0.1
MAX_IDLE_CORES = 0.3
IDLE_SAMPLE_S = 0.5
# These variables turn off the peers' telemetry and cloud metadata look-ups, and keep their traffic on loopback.
OFFLINE_ENVIRONMENT = {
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
    """A running contestant script. Leaving the `with` block kills its processes and deletes its temporary files.

    `command` is the name of a module in benchmarks/contestants, followed by its arguments. As in a shell, it may begin
    with `NAME=value`. `environment` holds further environment variables.
    """

    def __init__(self, command, environment=()):
        words, settings = command.split(), dict(environment)
        while "=" in words[0]:
            name, value = words.pop(0).split("=", 1)
            settings[name] = value
        self._command, self._answers, self._folder = command, SimpleQueue(), tempfile.TemporaryDirectory()
        read_end, self._requests = os.pipe()
        env = {
            **python_environment(),
            **OFFLINE_ENVIRONMENT,
            **settings,
            "ORDERS_FD": str(read_end),
            "TMPDIR": self._folder.name,
        }
        program = python_command(f"benchmarks.contestants.{words[0]}", *words[1:])
        self._child = Child(program, env, self._on_output_line, lambda _: self._answers.put(None), [read_end])
        os.close(read_end)

    def ask(self, measure, *arguments):
        """Have the contestant call the function named `measure` with the arguments, and return its result."""
        with contextlib.suppress(BrokenPipeError):  # If the contestant has died, the error below shows its output.
            os.write(self._requests, json.dumps([measure, *arguments]).encode() + b"\n")
        answer = self._answers.get(timeout=ANSWER_TIMEOUT_S)
        if answer is None:
            raise RuntimeError(f"{self._command} failed at {measure}:\n{self._child.output}")
        return json.loads(answer)

    def cpu_s(self):
        """Return the CPU seconds that the contestant and its child processes have used."""
        root = psutil.Process(self._child.pid)
        return sum(sum(process.cpu_times()[:2]) for process in (root, *root.children(recursive=True)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        os.close(self._requests)
        self._folder.cleanup()

    def _on_output_line(self, line):
        if line.startswith(ANSWER):
            self._answers.put(line.removeprefix(ANSWER))


def on_both_links(command):
    """Return two commands for an eagerly contestant, keyed by column name: with and without the direct link."""
    return {OURS: f"EAGERLY_DIRECT=1 {command}", GRPC: f"EAGERLY_DIRECT=0 {command}"}


@contextlib.contextmanager
def contestants(commands):
    """Start a contestant for each command, and yield them in a dict with the same keys."""
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Contestant(command)) for name, command in commands.items()}


def only(systems, *names):
    return {name: systems[name] for name in names}


def ask_each(systems, measure, *arguments):
    return {name: system.ask(measure, *arguments) for name, system in systems.items()}


def measure_interleaved(systems, measure, *arguments, rounds):
    """Return each system's median result over the rounds, after one round to warm up."""
    ask_each(systems, measure, *arguments)
    if len(systems) > 1:
        _require_idle(systems)
    return medians(systems, lambda system: system.ask(measure, *arguments), rounds)


def _require_idle(systems):
    """Wait until no system is using the CPU, and raise if one never stops."""
    for _ in range(20):
        before = {name: system.cpu_s() for name, system in systems.items()}
        time.sleep(IDLE_SAMPLE_S)
        cores = {name: (system.cpu_s() - before[name]) / IDLE_SAMPLE_S for name, system in systems.items()}
        if not (busy := [name for name, used in cores.items() if used > MAX_IDLE_CORES]):
            return
    raise RuntimeError(f"These use a core while idle, which slows the others: {busy}. Measure them apart.")


def first_answers_s(commands, measure, *arguments, rounds):
    """Return each system's median time from launching its interpreter to its first answer."""

    def first_answer_s(command):
        start = time.perf_counter()
        with Contestant(command) as contestant:
            contestant.ask(measure, *arguments)
            return time.perf_counter() - start

    return medians(commands, first_answer_s, rounds)


def medians(systems, take_sample, rounds):
    """Sample the systems in alternation and return their medians. A sample is one number or a list of numbers."""
    results = {name: [] for name in systems}
    for _ in range(rounds):
        for name, system in systems.items():
            time.sleep(PAUSE_S)
            results[name].append(take_sample(system))
    return {name: np.median(figures, axis=0) for name, figures in results.items()}
