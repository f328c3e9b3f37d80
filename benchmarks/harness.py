"""Each system runs in a process of its own, and they take turns, so that a noisy minute hits them all alike."""

import contextlib
import itertools
import json
import os
import statistics
import sys
import time
from queue import SimpleQueue

from eagerly.processes.children import Child, python_command, python_environment

ANSWER = "answer: "
PATIENCE_S = 600


class Contestant:
    """A module that calls `serve`. Its processes end with it."""

    def __init__(self, module, *arguments):
        self._answers = SimpleQueue()
        theirs, self._orders = os.pipe()
        env = {**python_environment(), "ORDERS_FD": str(theirs), "TF_CPP_MIN_LOG_LEVEL": "2"}
        command = python_command(f"benchmarks.contestants.{module}", *arguments)
        self._child = Child(command, env, self._hear, lambda _: self._answers.put(None), [theirs])
        os.close(theirs)

    def ask(self, measure, *arguments):
        os.write(self._orders, json.dumps([measure, *arguments]).encode() + b"\n")
        answer = self._answers.get(timeout=PATIENCE_S)
        if answer is None:
            raise RuntimeError(f"{measure} failed:\n{self._child.output}")
        return json.loads(answer)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        os.close(self._orders)

    def _hear(self, line):
        if line.startswith(ANSWER):
            self._answers.put(line.removeprefix(ANSWER))


def serve(*measures):
    by_name = {measure.__name__: measure for measure in measures}
    for order in open(int(os.environ["ORDERS_FD"])):  # noqa: SIM115
        name, *arguments = json.loads(order)
        print(f"\n{ANSWER}{json.dumps(by_name[name](*arguments))}", flush=True)


@contextlib.contextmanager
def contestants(*commands):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Contestant(*command)) for command in commands]


def in_turns(rivals, measure, *arguments, rounds=9):
    """Each one's median, after a round to warm up."""
    results = [[rival.ask(measure, *arguments) for rival in rivals] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*results[1:], strict=True)]


def first_answers_s(commands, measure, *arguments, rounds):
    """For each, the median time from launching its interpreter to its first answer."""

    def once(command):
        start = time.perf_counter()
        with Contestant(*command) as contestant:
            contestant.ask(measure, *arguments)
            return time.perf_counter() - start

    return [statistics.median(column) for column in zip(*[map(once, commands) for _ in range(rounds)], strict=True)]


def seconds_each(action, times):
    start = time.perf_counter()
    for _ in range(times):
        action()
    return (time.perf_counter() - start) / times


def require(condition, complaint):
    if not condition:
        sys.exit(f"Wrong result: {complaint}")


def print_table(headings, rows):
    for row in itertools.chain([headings, ["---"] * len(headings)], rows):
        print("| " + " | ".join(row) + " |", flush=True)


def verdict(target, is_met):
    return f"{target}: {'met' if is_met else 'MISSED'}"
