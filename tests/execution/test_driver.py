"""Which thread runs an op, and what the driver reports. The test's own thread acts as the I/O thread."""

import math
import queue
import threading

import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from eagerly_core.execution import programs
from eagerly_core.execution.programs import CALL, CANCEL_SCOPE, CLIENT, RECEIVE, SEND
from eagerly_core.ops.variables import NamedVariables
from eagerly_protos import worker_pb2 as pb
from eagerly_server.backends.base import Backend
from eagerly_server.driver import Driver
from eagerly_server.engine import limits
from eagerly_server.engine.events import Arrival

OP, LEFT, RIGHT, RESULT, TRANSFER = range(100, 105)
WAIT_S = 30


class Context:
    def __init__(self, host, number):
        self.backend, self.variables, self.run = host.backend, host.variables, f"run {number}"


class Host:
    """Runs a driver, and records the thread on which each value is sent."""

    allows_python = False

    def __init__(self):
        self.backend, self.variables = Backend(), NamedVariables()
        self.sent, self.errors, self.exited = queue.SimpleQueue(), [], threading.Event()
        self.driver = Driver("a task", self, on_error=self.errors.append, on_exit=self.exited.set)

    def kernel_context(self, number):
        return Context(self, number)

    def send(self, _peer, _key, value):
        self.sent.put((value, threading.current_thread()))

    def report_failure(self, failure):
        pass

    def report_finished(self, weight):
        pass

    def define(self, op, number=OP, context=0, **attributes):
        definition = pb.Definition(id=number, op=op, attributes=programs.pack_attributes(attributes), context=context)
        self.driver.submit(pb.Batch(program=pb.Program(definitions=[definition])), 0)
        self.settle()

    def run(self, *words):
        batch = pb.Batch()
        programs.pack(batch.program, words, [1])
        self.driver.submit(batch, 0)
        self.driver.run_inline()

    def store(self, number, value):
        self.driver.inbox.append(Arrival(CLIENT, (0, number), value))
        self.run(RECEIVE, 0, number, 2, CLIENT, 0)
        self.settle()

    def settle(self):
        """Wait until the engine is idle."""
        idle = threading.Event()
        self.driver.call_when_idle(idle.set)
        assert idle.wait(WAIT_S)

    def fetch(self, *words):
        """Run the instructions and send `RESULT`. Return its value, and whether everything ran inline."""
        self.run(*words, SEND, 0, TRANSFER, 2, CLIENT, RESULT, -RESULT)
        value, thread = self.sent.get(timeout=WAIT_S)
        self.settle()
        return value, thread is threading.current_thread()

    def can_run_inline(self, *words):
        # After a late wakeup the driver's thread may take cheap work, so one inline run among many is enough.
        return any(self.fetch(*words)[1] for _ in range(20))


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(limits, "STEP_S", math.inf)  # On a busy machine, a step could otherwise run out of time.
    host = Host()
    yield host
    host.driver.stop()
    assert host.exited.wait(WAIT_S)


@pytest.mark.parametrize(
    ("op", "attributes", "shapes", "is_cheap"),
    [
        ("add", {}, [(4, 4), (4, 4)], True),
        ("add", {}, [(4000,), (4000,)], True),
        ("add", {}, [(500, 1), (1, 500)], False),
        ("matmul", {}, [(32, 32), (32, 32)], True),
        ("matmul", {}, [(500, 0), (0, 500)], False),
        ("full", {"shape": [4], "dtype": "float64"}, [()], True),
        ("full", {"shape": [500, 500], "dtype": "float64"}, [()], False),
        ("sum", {}, [(500, 500)], False),
        ("svdvals", {}, [(64, 64)], False),
        ("unique_values", {}, [(4,)], False),
    ],
)
def test_the_sizes_of_operands_and_results_decide_whether_an_op_runs_inline(host, op, attributes, shapes, is_cheap):
    host.define(op, **attributes)
    operands = [LEFT, RIGHT][: len(shapes)]
    for number, shape in zip(operands, shapes, strict=True):
        host.store(number, np.ones(shape))
    words = (OP, 0, RESULT, len(operands), *operands)
    assert not isinstance(host.fetch(*words)[0], pb.Failure)
    assert host.can_run_inline(*words) is is_cheap


def test_an_inline_step_does_not_wait_for_a_variable_that_another_context_is_using(host):
    host.store(LEFT, np.arange(3))
    host.define("variable", name="shared", exist_ok=False, context=7)
    host.run(OP, 0, RIGHT, 1, LEFT, -OP)
    host.define("read")
    assert host.can_run_inline(OP, 0, RESULT, 1, RIGHT)
    is_held, may_finish = threading.Event(), threading.Event()

    def slow_update(held):
        is_held.set()
        assert may_finish.wait(WAIT_S)
        return held[0] + 10

    other = threading.Thread(target=host.variables.cells["run 7", "shared"].update, args=(slow_update, []))
    other.start()
    assert is_held.wait(WAIT_S)
    host.run(OP, 0, RESULT, 1, RIGHT, SEND, 0, TRANSFER, 2, CLIENT, RESULT)
    assert host.sent.empty()
    may_finish.set()
    other.join()
    assert host.sent.get(timeout=WAIT_S)[0].tolist() == [10, 11, 12]


class ActsWhenAdded:
    """An operand whose addition calls a function, as if another thread had acted during that kernel."""

    nbytes = 0

    def __init__(self, action):
        self.action = action

    def __array_ufunc__(self, *_):
        self.action()
        return np.zeros(1)


def test_a_stop_takes_effect_after_the_current_kernel_of_a_long_batch(host):
    host.define("add")
    host.store(LEFT, ActsWhenAdded(host.driver.stop))
    host.run(*[OP, 0, RESULT, 2, LEFT, -1] * 1000)
    assert host.exited.wait(WAIT_S)
    assert (host.driver.engine.ops, host.errors) == (1, [])


def test_a_cancellation_takes_effect_after_the_current_kernel_of_a_long_call(host):
    part = pb.Partition(id=OP, inputs=[LEFT], outputs=[RESULT])
    part.program.definitions.add(id=OP, op="add", attributes="{}")
    programs.pack(part.program, [OP, 0, RESULT, 2, LEFT, -1] * 1000, [1])
    host.driver.submit(pb.Batch(partitions=[part]), 0)
    notice = pb.Cancel(token=1, failure=pb.Failure(id=5))
    host.store(LEFT, ActsWhenAdded(lambda: host.driver.inbox.append(notice)))
    outcome, _ = host.fetch(CANCEL_SCOPE, 0, 0, 1, notice.token, CALL, 0, RIGHT, 3, OP, LEFT, RESULT)
    assert (host.driver.engine.ops, outcome) == (1, notice.failure)


def test_the_driver_is_not_idle_while_a_receive_is_parked(host):
    idle = threading.Event()
    host.run(RECEIVE, 0, LEFT, 2, CLIENT, 0)
    host.driver.call_when_idle(idle.set)
    host.run(SEND, 0, TRANSFER, 2, CLIENT, LEFT)
    assert not idle.is_set()
    host.driver.inbox.append(Arrival(CLIENT, (0, LEFT), np.ones(1)))
    host.driver.run_inline()
    assert idle.wait(WAIT_S)
    assert host.sent.get_nowait()[0].tolist() == [1]


def test_a_malformed_program_that_runs_inline_ends_the_engine_with_one_error(host):
    host.run(CALL, 0, RESULT, 1, OP)
    assert host.exited.wait(WAIT_S)
    assert [type(error) for error in host.errors] == [eg.errors.InvalidArgumentError]
    host.run(CALL, 0, RESULT, 1, OP)
    host.settle()
    assert not host.driver.inbox


def test_small_ops_that_fill_memory_behind_a_key_finish_once_it_is_inserted():
    length = 4096
    below_limit = limits.MAX_HELD_BYTES // (8 * length) - 50
    with eg.LocalCluster({"worker": 1}) as cluster, eg.connect(cluster) as context, eg.device("/job:worker/task:0"):
        gate, probe = eg.keys.get("gate", (), xp.float64), xp.zeros(())
        total = xp.zeros(length, dtype=xp.float64)
        for index in range(below_limit + 100):
            total = (total + gate if index == 0 else total) + xp.full(length, float(index), dtype=xp.float64)
            if index % 20 == 0 and index < below_limit:
                float(probe + 1)  # A round trip keeps each batch small enough to run inline.
        with pytest.raises(eg.errors.DeadlineExceededError):
            (probe + 2).numpy(timeout=0.3)  # The worker is holding back further instructions.
        context.agent.insert("gate", np.float64(1).tobytes())
        assert total.numpy(timeout=WAIT_S)[0] == 1 + sum(range(below_limit + 100))
