"""Runs a random program on several real engines, with one seed deciding every order of events and every fault.

The world plays the client, the links, the drivers and the clock. It repeatedly performs one of the actions that are
possible, and ends when none is. It steps an engine only when a real driver would, so a wrong status shows as a hang.
"""

import math
import weakref
from collections import Counter, deque
from functools import partial
from random import Random
from unittest.mock import patch

import numpy as np

from eagerly_core import errors
from eagerly_core.execution import programs
from eagerly_core.execution.transfers import new_failure
from eagerly_core.ops.variables import NamedVariables
from eagerly_protos import worker_pb2 as pb
from eagerly_server.backends.base import Backend
from eagerly_server.engine import limits
from eagerly_server.engine.engine import Engine, Status
from eagerly_server.engine.events import Arrival, RunBatch, Stop
from eagerly_server.engine.memory import MemoryCounter
from tests.engine_simulation.programs import DEFINITIONS, FAILED, GATE_VALUE, LITERALS, Program

MAX_ACTIONS = 100_000
MAX_CLOCK_READS_PER_STEP = 5_000
INLINE_ELEMENTS = 100


class Violation(BaseException):
    """A violated invariant. It is not an Exception, because the engine would turn that into the failure of an op."""


class WouldBlock(BaseException):
    """Raised through a blocking op whose key does not exist. The world keeps the op waiting."""


def require(condition, message):
    if not condition:
        raise Violation(message)


class Task(Backend):
    """One engine, with its host, its key-value store, and a NumPy backend that checks when kernels run."""

    allows_python, run, operation_timeout_s = False, "simulation", math.inf

    def __init__(self, world, number):
        self.world, self.number, self.backend, self.variables = world, number, self, NamedVariables()
        self.blocking_ops, self.stuck_ops, self.inserted = [], [], []
        self.engine = Engine(f"task {number}", self, self.blocking_ops.append, self.clock)
        self.status, self.is_woken, self.is_inline, self.is_lost = Status.IDLE, False, False, False
        self.unsent_words, self.from_client = [], deque()
        self.issued = self.finished = self.clock_reads = 0
        self.now = 1.0

    def clock(self):
        self.clock_reads += 1
        require(self.clock_reads < MAX_CLOCK_READS_PER_STEP, f"a step of task {self.number} does not return")
        self.now += self.world.random.random() * self.world.tick_s
        return self.now

    def post(self, event):
        """Append an event. Then step inline, as the I/O thread does, or wake the driver, as any other thread does."""
        self.engine.inbox.append(event)
        if self.world.random.random() < self.world.inline_share:
            self.step(inline=True)
        else:
            self.is_woken = True

    def step(self, inline=False):
        self.is_woken &= inline
        if self.status is Status.STOPPED:
            return
        self.is_inline, self.clock_reads = inline, 0
        self.status = self.engine.step(inline)
        self.world.note(f"{self.status.name} {'inline' if inline else 'in the background'}", self.number)
        require(inline or self.status is not Status.TOO_COSTLY, "a background step refused work")
        self.is_woken |= self.status in (Status.MORE_WORK, Status.TOO_COSTLY)
        if self.status is Status.STOPPED:
            self.blocking_ops.clear()
            self.stuck_ops.clear()
            self.engine.close()

    def flush(self):
        self.issued += len(self.unsent_words)
        batch = pb.Batch(issued=self.issued)
        programs.pack(batch.program, self.unsent_words, LITERALS)
        self.unsent_words = []
        self.from_client.append(RunBatch(batch))

    def finish_blocking_op(self):
        run_kernel = self.blocking_ops.pop(self.world.random.randrange(len(self.blocking_ops)))
        try:
            self.engine.inbox.append(run_kernel())
        except WouldBlock:
            self.stuck_ops.append(run_kernel)
        else:
            self.is_woken = True
            self.world.note("blocking op", self.number)

    def kernel(self, op, attributes, device, widens):
        kernel = super().kernel(op, attributes, device, widens)

        def checked_kernel(*operands):
            require(not self.engine.inbox, "a kernel started while an event was waiting")
            self.world.failing_kernels += op.name == "take"
            if self.from_client and self.world.random.random() < 0.1:
                self.engine.inbox.append(self.from_client.popleft())
                self.is_woken = True
                self.world.note("event during a kernel", self.number)
            result = kernel(*operands)
            largest = max(map(np.size, (result, *operands)))
            require(not self.is_inline or largest <= INLINE_ELEMENTS, f"a large {op.name} ran inline")
            return self.world.track(result)

        return checked_kernel

    def kernel_context(self, _number):
        return self

    def keys(self):
        return self

    def get(self, key, _timeout):
        if key == "gate":
            return GATE_VALUE.tobytes()
        raise errors.DeadlineExceededError("The key never came.") if self.world.is_over else WouldBlock

    def insert(self, _key, value, overwrite):
        self.inserted.append(value)

    def send(self, peer, key, value):
        if peer == programs.CLIENT:
            self.world.receive_answer(self.number, key[1], value)
        elif (self.number, peer) not in self.world.cut_links:
            copy = value if isinstance(value, pb.Failure) else self.world.track(np.array(value))
            self.world.in_transit.append((peer, Arrival(self.number, key, copy)))

    def report_failure(self, failure):
        self.world.reported.add(failure.id)

    def report_finished(self, cost):
        self.finished = cost


class World:
    """The client, the links and the tasks of one run."""

    def __init__(self, random, trace):
        self.random, self.trace, self.seen = random, trace, Counter()
        self.tick_s = limits.STEP_S / random.choice([2, 20, 500])
        self.inline_share = random.choice([0, 0.5, 1])
        self.faults = [fault for fault in (self.cut_link, self.cut_link, self.lose_task) if random.random() < 0.15]
        cancels = random.random() < 0.4
        self.tasks = {number: Task(self, number) for number in range(1, random.randint(2, 3) + 1)}
        self.program = Program(random, list(self.tasks), bool(self.faults) or cancels, cancels)
        self.seen += self.program.features
        # Each kind of action has its own speed in a run, so that some runs have slow links and others a slow client.
        kinds = ("issue", "flush", "client link", "peer link", "step", "blocking op", "notice", "fault")
        self.speeds = {kind: random.choice([1, 5, 25]) for kind in kinds}
        self.unissued, self.next_id = deque(self.program.statements), 0
        self.in_transit, self.cut_links, self.notices = [], set(), []
        self.answers, self.reported, self.injected, self.arrays = {}, set(), set(), []
        self.failing_kernels, self.is_over = 0, False
        for number, task in self.tasks.items():
            batch = pb.Batch(
                partitions=self.program.parts[number], program=pb.Program(definitions=DEFINITIONS.values())
            )
            task.from_client.append(RunBatch(batch))

    def note(self, event, *details):
        self.seen[event] += 1
        if self.trace:
            self.trace(" ".join(map(str, (event, *details))))

    def track(self, value):
        if isinstance(value, np.ndarray):
            self.arrays.append(weakref.ref(value))
        return value

    def possible_actions(self):
        if self.unissued:
            yield "issue", self.issue
        if self.in_transit:
            yield "peer link", self.deliver
        if self.notices:
            yield "notice", lambda: self.notices.pop(self.random.randrange(len(self.notices)))()
        if self.faults and self.random.random() < 0.05:
            yield "fault", lambda: self.faults.pop()()
        for task in self.tasks.values():
            if task.is_woken:
                yield "step", task.step
            if task.unsent_words:
                yield "flush", task.flush
            if task.from_client:
                yield "client link", lambda task=task: task.post(task.from_client.popleft())
            if task.blocking_ops:
                yield "blocking op", task.finish_blocking_op

    def run_until_quiet(self):
        for _ in range(MAX_ACTIONS):
            if not (actions := list(self.possible_actions())):
                return
            self.random.choices(actions, [self.speeds[kind] for kind, _ in actions])[0][1]()
        raise Violation("the run does not end")

    def issue(self):
        statement = self.unissued.popleft()
        self.next_id = statement.next_id
        for number, words in statement.words.items():
            self.tasks[number].unsent_words += words
        if statement.token:
            self.notices.append(partial(self.cancel, statement.token))

    def deliver(self):
        """Deliver any transfer that is in transit, so that transfers overtake each other and the client's batches."""
        peer, arrival = self.in_transit.pop(self.random.randrange(len(self.in_transit)))
        self.tasks[peer].post(arrival)

    def new_fault(self, event, *details):
        self.note(event, *details)
        failure = new_failure(errors.UnavailableError(event))
        self.injected.add(failure.id)
        return failure

    def cancel(self, token):
        notice = pb.Cancel(token=token, failure=self.new_fault("cancellation", token))
        for task in self.tasks.values():
            task.from_client.append(notice)

    def cut_link(self):
        """Drop every transfer from one task to another, until the client notices and abandons those transfers."""
        source, target = link = tuple(self.random.sample(list(self.tasks), 2))
        failure = self.new_fault("cut link", source, target)
        self.cut_links.add(link)
        self.in_transit = [(peer, arrival) for peer, arrival in self.in_transit if (arrival.source, peer) != link]

        def repair():
            self.cut_links.discard(link)
            self.tasks[target].from_client.append(pb.Abandon(source=source, below=self.next_id, failure=failure))

        self.notices.append(repair)

    def lose_task(self):
        lost = self.random.choice(list(self.tasks.values()))
        notice = pb.Abandon(
            source=lost.number, below=programs.EVERY_ID, failure=self.new_fault("lost task", lost.number)
        )
        lost.is_lost = True
        lost.from_client.appendleft(Stop())
        self.notices += [partial(task.from_client.append, notice) for task in self.tasks.values()]

    def receive_answer(self, task, number, value):
        require((task, number) not in self.answers, f"task {task} answered {number} twice")
        if isinstance(value, pb.Stats):
            earlier = self.program.syncs[task, number]
            require(all(key in self.answers for key in earlier), f"a sync on task {task} overtook earlier work")
        self.answers[task, number] = value if isinstance(value, pb.Stats | pb.Failure) else np.array(value)

    def check_results(self):
        expected = self.program.expected
        for key in (*expected.fetched, *self.program.syncs):
            require(
                key in self.answers or self.tasks[key[0]].is_lost, f"deadlock: task {key[0]} never answered {key[1]}"
            )
        for key, wanted in expected.fetched.items():
            if isinstance(answer := self.answers.get(key), pb.Failure):
                require(wanted is FAILED or answer.id in self.injected, f"{key} failed: {answer.error}")
                require(answer.id in self.reported | self.injected, f"the failure of {key} was never reported")
                self.note("failed result")
            elif answer is not None:
                require(wanted is not FAILED and np.array_equal(answer, wanted), f"{key} is {answer}, not {wanted}")
                self.note("correct result")
        # A fault may skip side effects and failing kernels, but it never adds or repeats one.
        require(self.failing_kernels <= expected.failing_kernels, "a failing kernel ran more than once")
        for number, task in self.tasks.items():
            require(Counter(task.inserted) <= Counter(expected.inserted[number]), "a wrong value was inserted")
            require(self.injected or task.inserted == expected.inserted[number], "inserts were lost or out of order")

    def check_nothing_is_held(self):
        for task in self.tasks.values():
            engine, name = task.engine, f"task {task.number}"
            require(task.status is (Status.STOPPED if task.is_lost else Status.IDLE), f"{name} is {task.status}")
            require(not engine.open_transfers, f"{name} has open transfers")
            require(not engine.describe(MemoryCounter(task)).tensors, f"{name} holds tensors")
            require(not engine.cached().total(), f"{name} holds definitions")
            require(task.is_lost or task.finished == task.issued, f"{name} did not return all of the client's credit")
            engine.inbox.clear()  # A stopped engine's driver discards late events.
        require(all(array() is None for array in self.arrays), "an array is still referenced")

    def run(self):
        self.run_until_quiet()
        self.check_results()
        self.is_over, self.faults = True, []
        for task in self.tasks.values():  # The kernels of cancelled ops finally time out.
            task.blocking_ops += task.stuck_ops
            task.stuck_ops.clear()
        self.run_until_quiet()
        self.check_nothing_is_held()


def simulate(seed, trace=None):
    """Run one seed, and return how often each kind of event occurred. Raise AssertionError if a rule is broken."""
    random = Random(seed)
    # The limits are scaled down, so that programs of a few small vectors reach them.
    small_limits = {
        "IN_PLACE_BYTES": 0,
        "MAX_HELD_BYTES": random.choice([0, 100, 1 << 30]),
        "MIN_HELD_ARRAYS": random.choice([0, 2]),
        "SMALL_BYTES": 16,
        "SLICE_WORDS": random.choice([1, 20, 1024]),
        "INLINE_ELEMENTS": INLINE_ELEMENTS,
    }
    with patch.multiple(limits, **small_limits), patch.object(programs, "WINDOW", 4), np.errstate(all="ignore"):
        world = World(random, trace)
        try:
            world.run()
        except (Violation, Exception) as error:
            raise AssertionError(f"Seed {seed}: {error}") from error
    return world.seen
