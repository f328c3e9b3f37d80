"""An exception from a signal handler leaves no `with` block open, and reaches the user unchanged."""

import contextlib
import functools
import gc
import json
import random
import signal
import threading

import pytest

import eagerly as eg
from eagerly import xp
from eagerly.runtime import state
from eagerly_core.cluster.names import DeviceName
from tests.support.arrays import W0, W1, cpu
from tests.support.interrupts import Trigger, interrupt_everywhere
from tests.support.waiting import Background


@pytest.fixture
def nothing_is_open(ctx):
    """Yield a function that asserts that the thread's state is unchanged.

    Other tests' garbage is kept from being collected meanwhile, because its finalizers could swallow an interrupt.
    """
    before = state.CURRENT.get()

    def check():
        assert (state.CURRENT.get(), state.TAPES.get(), state.TOKENS.get()) == (before, (), ())
        assert not state.PASSES
        assert not state.PROFILING

    gc.collect()
    return check


def default_device():
    return xp.__array_namespace_info__().default_device()


@pytest.mark.parametrize("error_class", [KeyboardInterrupt, TimeoutError, ValueError])
def test_nested_blocks_exit_wherever_the_interrupt_arrives(nothing_is_open, error_class):
    def action():
        with eg.device(W0), eg.GradientTape(), eg.CancellationToken(), eg.device(W1), eg.GradientTape():
            pass

    assert interrupt_everywhere(action, nothing_is_open, error_class) > 20


def test_blocks_exit_when_the_interrupt_arrives_while_an_error_unwinds(nothing_is_open):
    def action():
        try:
            with eg.device(W0), eg.GradientTape(), eg.CancellationToken():
                raise LookupError
        except LookupError:
            return

    assert interrupt_everywhere(action, nothing_is_open) > 10


@pytest.mark.parametrize("error_class", [KeyboardInterrupt, TimeoutError])
def test_an_interrupted_trace_is_closed(nothing_is_open, error_class):
    x = xp.ones(())

    def body(x):
        with eg.device(W0):
            return eg.cond(x > 0, lambda: -x, lambda: x)

    assert interrupt_everywhere(lambda: eg.function(body).to_bytes(x), nothing_is_open, error_class, stride=7) > 100
    assert float(eg.function(body)(x)) == -1


def test_collecting_a_function_or_a_device_swallows_no_interrupt(nothing_is_open):
    class Model:
        @eg.function
        def step(self):
            return 1

    def action():
        assert Model().step
        eg.CustomDevice("/job:localhost/replica:0/task:0/device:BRIEF:0").close()

    def check():
        nothing_is_open()
        state.CUSTOM_DEVICES.discard(DeviceName.parse("/job:localhost/replica:0/task:0/device:BRIEF:0"))

    assert interrupt_everywhere(action, check) > 20


def test_a_profile_is_closed_when_the_interrupt_comes_as_its_block_ends(ctx, nothing_is_open, tmp_path):
    def action():
        with ctx.profile(tmp_path / "profile.json"):
            trigger[signal.SIGINT]  # The signal handler can next run inside the block's `__exit__`.

    trigger = Trigger()
    with pytest.raises(KeyboardInterrupt):
        action()
    nothing_is_open()
    with ctx.profile(tmp_path / "profile.json"):
        xp.ones(2, device=W0) + 1
    assert "add" in {event["name"] for event in json.loads((tmp_path / "profile.json").read_text())["traceEvents"]}


@pytest.mark.parametrize("error_class", [TimeoutError, ValueError, TypeError])
def test_a_signal_handlers_error_is_not_reported_as_bad_input(error_class):
    def handler(message, *_):
        raise error_class(message)

    class Signalling:
        def __array__(self, *_, **__):
            signal.raise_signal(signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, functools.partial(handler, "from the handler"))
    try:
        with pytest.raises(error_class, match=r"^from the handler$"):
            xp.asarray(Signalling())
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_signals_from_another_thread_leave_nothing_open(nothing_is_open):
    rng, main, device = random.Random(0), threading.get_ident(), eg.device(W0)
    for _ in range(40):
        timer = threading.Timer(rng.uniform(0, 1e-3), signal.pthread_kill, [main, signal.SIGINT])
        started = threading.Event()
        sender = Background(lambda timer=timer, started=started: started.wait() and timer.run())
        with pytest.raises(KeyboardInterrupt):
            started.set()
            while True:
                with device, eg.GradientTape(), eg.CancellationToken():
                    pass
        sender.result()
        nothing_is_open()


def test_blocks_work_with_exit_stacks_explicit_calls_and_generators(nothing_is_open):
    device, tape = eg.device(W0), eg.GradientTape()
    with contextlib.ExitStack() as stack:
        for block in (device, eg.device(W1), device, tape, eg.CancellationToken()):
            stack.enter_context(block)
        assert default_device() == cpu(W0)
    nothing_is_open()

    device.__enter__()
    tape.__enter__()
    assert device.__exit__(None, None, None) is None
    with pytest.raises(RuntimeError, match="recording already"):
        tape.__enter__()
    type(tape).__exit__(tape, None, None, None)
    nothing_is_open()

    def generate():
        with device:
            yield default_device()

    generator = generate()
    assert next(generator) == cpu(W0)
    generator.close()
    nothing_is_open()


def test_threads_enter_one_device_independently(nothing_is_open):
    device, inside = eg.device(W0), threading.Barrier(2)

    def visit(outer):
        with eg.device(outer):
            with device:
                inside.wait(60)
            return default_device()

    other = Background(visit, W1)
    assert (visit(W0), other.result()) == (cpu(W0), cpu(W1))
