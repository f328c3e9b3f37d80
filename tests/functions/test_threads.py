"""Tracing on several threads at once."""

import sys
import threading

import eagerly as eg
from eagerly import xp
from tests.support.waiting import Background


def test_threads_trace_nested_branches_at_once():
    def inner(x):
        return eg.cond(x > 0, lambda: x + 1, lambda: x)

    def body(x):
        for _ in range(5):
            x = eg.cond(x > 0, inner, lambda y: y, x)
        return x

    def work():
        return {int(eg.function(body)(xp.asarray(1))) for _ in range(15)}

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        assert [thread.result() for thread in [Background(work) for _ in range(4)]] == [{6}] * 4
    finally:
        sys.setswitchinterval(interval)


def test_two_traces_look_up_each_others_methods():
    both_tracing = threading.Barrier(2)

    class Model:
        @eg.function
        def first(self, x):
            both_tracing.wait(60)
            return x + bool(Model().second)

        @eg.function
        def second(self, x):
            both_tracing.wait(60)
            return x - bool(Model().first)

    threads = [Background(method, None, xp.asarray(1)) for method in (Model.first, Model.second)]
    assert [int(thread.result()) for thread in threads] == [2, 0]
