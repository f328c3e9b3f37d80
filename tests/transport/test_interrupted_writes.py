"""A signal handler may run at any point of an op, a read or an agent's call. No op is then lost or repeated."""

import gc
import itertools
import signal

import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import LOCAL, W0, W1, cluster_of
from tests.support.certificates import issue
from tests.support.interrupts import Trigger, interrupt_everywhere
from tests.support.waiting import TEST_TIMEOUT_S


@pytest.mark.parametrize("task", [W0, LOCAL])
@pytest.mark.parametrize("error_class", [KeyboardInterrupt, TimeoutError])
def test_an_interrupted_read_loses_and_repeats_no_queued_op(ctx, task, error_class):
    with eg.device(task):
        count, expected = eg.Variable(0), itertools.count(2)
        count.assign_add(1)

        def check():
            count.assign_add(1)
            assert count.numpy(TEST_TIMEOUT_S) == next(expected) * 2 - 2
            count.assign_add(1)  # This op is still in the buffer when the next read is interrupted.

        assert interrupt_everywhere(count.numpy, check, error_class) > 50


def test_interrupted_copies_and_calls_leave_no_task_waiting(ctx):
    @eg.function
    def bounce(x):
        return x.to_device(W1).to_device(LOCAL) + 1

    def action():
        bounce(xp.asarray(np.ones(2), device=W0).to_device(W1).to_device(W0))

    def check():
        ctx.sync(TEST_TIMEOUT_S)
        assert ctx.cache_stats().open_transfers == 0

    assert interrupt_everywhere(action, check) > 100
    gc.collect()  # An interrupt's traceback can hold tensors in a reference cycle.
    assert [ctx.stats()[task].tensors for task in (W0, W1)] == [0, 0]


def test_an_interrupted_write_under_tls_resumes(serve, tmp_path):
    tls = issue(tmp_path, "127.0.0.1")
    with eg.connect(cluster_of(serve(tls=tls)), tls=tls):
        seven = xp.asarray(7, device=W0)

        def check():
            assert seven.numpy(TEST_TIMEOUT_S) == 7

        assert interrupt_everywhere(seven.numpy, check, stride=2) > 20


def test_an_interrupted_increment_takes_effect_at_most_once_and_the_member_stays_alive(join):
    agent, counts = join(0), [1]

    def check():
        counts.append(agent.increment("count", 0))
        assert counts[-1] - counts[-2] in (0, 1)

    assert interrupt_everywhere(lambda: agent.increment("count"), check, TimeoutError) > 50
    assert 1 < counts[-1] < len(counts)
    assert (agent.members()[W0].state, agent.incarnation) == ("alive", 1)


def test_a_signal_handler_can_read_a_tensor_wherever_it_interrupts_a_read(ctx):
    """A handler that saves a checkpoint on SIGTERM reads tensors in this way."""
    seven, trigger, number, seen = xp.asarray(7, device=W0), Trigger(), int(signal.SIGUSR1), []
    remaining = None

    def handler(*_):
        nonlocal remaining
        if remaining == 0:
            remaining = None
            seen.append(int((seven + 1).numpy(TEST_TIMEOUT_S)))
        elif remaining is not None:
            remaining -= 1
            trigger[number]

    previous = signal.signal(number, handler)
    try:
        for done in itertools.count():
            remaining = done * 5
            trigger[number]
            value = seven.numpy(TEST_TIMEOUT_S)
            remaining = None
            assert value == 7
            if len(seen) == done:
                break
    finally:
        signal.signal(number, previous)
    assert seen == [8] * done and done > 10


def test_no_signal_handler_is_ever_replaced(processes):
    output = processes.output_of(
        f"""
        import faulthandler
        signal.signal(signal.SIGUSR1, lambda *_: None)
        faulthandler.register(signal.SIGUSR1, chain=True)  # Setting the Python handler again would remove this hook.
        server_def = eg.ServerDef({{"worker": ["127.0.0.1:0"]}}, "worker")
        with eg.Coordinator() as coordinator, eg.Server(server_def) as worker:
            eg.Agent(coordinator.address).increment("count")
            with eg.connect({{"worker": [worker.address]}}):
                print(int(eg.xp.asarray(1, device="{W0}") + 1), int(eg.xp.asarray(2) + 1))
        signal.raise_signal(signal.SIGUSR1)
        """
    )
    assert output.startswith("2 3\n") and "most recent call first" in output
