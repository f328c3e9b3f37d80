"""Random programs from several threads, checked against NumPy, while faults hit workers and their connections.

`python -m tests.failures.chaos SEED...` runs it. The seed fixes the programs and the faults, but not their timing.
"""

import contextlib
import gc
import random
import re
import sys
import threading
import time
from collections import Counter

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors, xp
from tests.support.arrays import LOCAL, W0, W1, W2
from tests.support.relay import Relay
from tests.support.waiting import TEST_TIMEOUT_S, Background, eventually

WORKERS = [W0, W1, W2]
LENGTHS = [3, 3, 3, 200_000]
THREADS = 3


@eg.function
def across(x, y, first, second):
    with eg.device(first):
        total = x + y
    with eg.device(second):
        return total * 3 - x


class Program:
    """Holds tensors and variables, each with its expected NumPy value. Integer values make the match exact."""

    def __init__(self, seed, killed):
        self._random = random.Random(seed)
        self._killed = killed
        self._tensors, self._variables = [], []
        self.outcomes = Counter()

    def run(self, done):
        steps = [self._create, self._compute, self._compute, self._copy, self._call, self._assign, self._read]
        while not done.is_set():
            try:
                self._random.choice(steps if self._tensors else [self._create])()
            except (errors.UnavailableError, errors.AbortedError) as error:
                assert self._killed & set(re.findall(r"/job:worker/task:\d", str(error))), error
                self.outcomes["lost"] += 1
                self._forget_some()
            del self._tensors[:-8], self._variables[:-3]
        self._tensors = self._variables = []

    def _task(self):
        return self._random.choice([*WORKERS, LOCAL])

    def _pair(self):
        x, a = self._random.choice(self._tensors)
        return x, a, *self._random.choice([pair for pair in self._tensors if pair[1].shape == a.shape])

    def _create(self):
        values = np.arange(self._random.choice(LENGTHS)) + self._random.randrange(1000)
        self._tensors.append((xp.asarray(values, device=self._task()), values))

    def _compute(self):
        x, a, y, b = self._pair()
        with eg.device(self._task()):
            self._tensors.append((x * 7 + y, a * 7 + b))

    def _copy(self):
        x, a = self._random.choice(self._tensors)
        self._tensors.append((x.to_device(self._task()), a))

    def _call(self):
        x, a, y, b = self._pair()
        self._tensors.append((across(x, y, self._task(), self._task()), (a + b) * 3 - a))

    def _assign(self):
        """Add only Python numbers to a variable, because an assignment with a lost tensor operand would be skipped."""
        if not self._variables or self._random.random() < 0.1:
            self._variables.append([eg.Variable(xp.zeros(3, dtype=xp.int64, device=self._task())), 0])
        entry = self._random.choice(self._variables)
        for _ in range(20):
            entry[0].assign_add(1)
            entry[1] += 1
        self._tensors.append((entry[0].read(), np.full(3, entry[1])))

    def _read(self):
        x, a = self._random.choice(self._tensors)
        assert np.array_equal(x.numpy(timeout=TEST_TIMEOUT_S), a)
        self.outcomes["right"] += 1

    def _forget_some(self):
        for kept in (self._tensors, self._variables):
            kept[:] = self._random.sample(kept, len(kept) // 2)


def run(seed, faults=12):
    rng, killed, done, outcomes = random.Random(seed), set(), threading.Event(), Counter()
    with eg.LocalCluster({"worker": 3}) as cluster, contextlib.ExitStack() as stack:
        relays = [stack.enter_context(Relay(address)) for address in cluster.spec.as_dict()["worker"]]
        ctx = stack.enter_context(eg.connect({"worker": [relay.address for relay in relays]}, token=cluster.token))
        programs = [Program(f"{seed}/{index}", killed) for index in range(THREADS)]
        running = [Background(program.run, done) for program in programs]
        try:
            for fault in rng.sample(["cut", "cut", "cut", "pause", "lose replies", "restart"] * faults, faults):
                index = rng.randrange(3)
                with _checking_a_tensor(WORKERS[index], fault, outcomes):
                    _inject_fault(fault, cluster, index, relays[index], killed, rng.uniform(0, 0.3))
                    _await_progress(programs, running)
        finally:
            done.set()
        for program in running:
            program.result()
        with contextlib.suppress(errors.UnavailableError, errors.AbortedError):
            ctx.sync(TEST_TIMEOUT_S)
        for task in WORKERS:
            assert int(xp.asarray(1, device=task)) == 1
        gc.collect()
        assert [ctx.stats()[task].tensors for task in WORKERS] == [0, 0, 0]
    return sum((program.outcomes for program in programs), outcomes)


@contextlib.contextmanager
def _checking_a_tensor(task, fault, outcomes):
    """Check that a tensor on the task is lost in a restart, and survives any other fault.

    Whether the random programs use a lost tensor depends on timing, so they alone might never see a loss.
    """
    tensor = xp.asarray(1, device=task) + 1
    assert int(tensor) == 2
    yield
    if fault == "restart":
        with pytest.raises((errors.UnavailableError, errors.AbortedError), match=task):
            int(tensor + 1)
        outcomes["lost"] += 1
    else:
        assert int(tensor + 1) == 3


def _inject_fault(fault, cluster, index, relay, killed, length_s):
    task = WORKERS[index]
    if fault == "restart":
        killed.add(task)
        cluster.restart(task)
        relay.target = cluster.spec.as_dict()["worker"][index]
    elif fault == "pause":
        cluster.pause(task)
        time.sleep(length_s)
        cluster.resume(task)
    else:
        if fault == "lose replies":
            relay.lose_replies()
            time.sleep(length_s)
        relay.cut()


def _await_progress(programs, running):
    goals = [program.outcomes["right"] + 5 for program in programs]
    for program, goal, thread in zip(programs, goals, running, strict=True):
        eventually(lambda: program.outcomes["right"] >= goal or thread.done())  # noqa: B023


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(argument, dict(run(int(argument), faults=30)), flush=True)
