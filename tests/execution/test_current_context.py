"""Which context a thread's or an asyncio task's ops use."""

import asyncio
import threading

import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import W0
from tests.support.waiting import Background

double = eg.function(lambda x: x * 2)


def owner(*contexts):
    """Return the context that gets this thread's ops, after checking that a function call goes there too."""
    before = [context.stats()[W0].ops for context in contexts]
    with eg.device(W0):
        assert float(double(xp.ones(()) + xp.ones(()))) == 4
    (found,) = [context for context, ops in zip(contexts, before, strict=True) if context.stats()[W0].ops != ops]
    return found


def test_a_thread_keeps_its_context_and_a_new_thread_uses_the_latest(cluster, ctx):
    assert owner(ctx) is ctx
    later = Background(eg.connect, cluster).result()
    try:
        for _ in range(2):  # The second round uses cached plans.
            assert owner(ctx, later) is ctx
            assert Background(owner, ctx, later).result() is later
    finally:
        later.close()
    assert Background(owner, ctx).result() is ctx


def test_contexts_close_in_any_order_and_from_any_thread(cluster, ctx):
    second, third, fourth = (eg.connect(cluster) for _ in range(3))
    second.close()
    assert owner(ctx, third, fourth) is fourth
    Background(fourth.close).result()
    assert owner(ctx, third) is third
    third.close()
    assert owner(ctx) is ctx


def test_entering_an_older_context_makes_it_current(cluster):
    first, second = eg.connect(cluster), eg.connect(cluster)
    with second:
        with first:
            assert owner(first, second) is first
        assert owner(second) is second
    with pytest.raises(eg.errors.InvalidArgumentError, match="No worker is connected"):
        xp.ones(1, device=W0)


def test_a_context_outlives_the_device_block_that_created_it(cluster, ctx):
    with eg.device("/job:localhost"):
        inner = eg.connect(cluster)
    try:
        assert owner(ctx, inner) is inner
    finally:
        inner.close()


def test_another_threads_context_does_not_set_this_threads_mode(cluster, ctx):
    entered, done = threading.Event(), threading.Event()

    def strict():
        with eg.connect(cluster, placement="explicit"):
            entered.set()
            done.wait(60)

    other = Background(strict)
    entered.wait(60)
    try:
        assert float(xp.ones(()) + xp.ones((), device=W0)) == 2
    finally:
        done.set()
    other.result()


def test_asyncio_tasks_have_their_own_contexts(cluster):
    async def main():
        contexts, barrier = [], asyncio.Barrier(2)

        async def work():
            with eg.connect(cluster) as context:
                contexts.append(context)
                await barrier.wait()
                found = owner(*contexts)
                await barrier.wait()
                return found is context

        return await asyncio.gather(work(), work())

    assert asyncio.run(main()) == [True, True]
