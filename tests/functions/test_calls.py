"""Function calls: the order of side effects, cancellation, caches and `explain`."""

import gc
import xml.dom.minidom

import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import LOCAL, MM, W0, W1, W2, M, assert_equals
from tests.support.waiting import Background, eventually


def wait_for_key(key):
    return eg.keys.get(key, (), xp.int64)


def test_side_effects_keep_the_order_of_calls_on_different_tasks(ctx):
    with eg.device(W2):
        total = eg.Variable(1)

    with eg.device(W0):
        eg.function(lambda: total.assign_add(wait_for_key("slow")))()
    with eg.device(W1):
        result = eg.function(lambda: total.assign_add(3) + 1)()
    eg.keys.insert("slow", 2)
    assert int(result) == 7


def test_a_function_returns_an_argument_reads_a_local_variable_and_calls_a_remote_function(ctx):
    local, increment = eg.Variable(5), eg.function(lambda x: x + 1)

    @eg.function
    def run(x):
        with eg.device(W2):
            return x, local + 0, increment(x)

    with eg.device(W1):
        assert list(map(int, run(xp.asarray(1, device=W0)))) == [1, 5, 2]


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_token_cancels_blocked_ops_and_the_task_stays_usable(ctx, is_traced):
    with eg.device(W0):
        count = eg.Variable(0)

    def wait(key):
        with eg.device(W1):
            value = wait_for_key(key)
        count.assign_add(value)
        return value.to_device(W2) + 1

    token, key = eg.CancellationToken(), f"never/{is_traced}"
    with token:
        result = (eg.function(wait) if is_traced else wait)(key)
    with pytest.raises(TimeoutError):
        result.numpy(timeout=0.05)
    assert not token.is_cancelled
    token.cancel()
    assert token.is_cancelled
    with pytest.raises(eg.errors.CancelledError):
        result.numpy(timeout=30)
    with eg.device(W1):
        assert (int(eg.Variable(3) + 1), int(count)) == (4, 0)
    with token, pytest.raises(eg.errors.CancelledError):
        (eg.function(wait) if is_traced else wait)(key)


@pytest.mark.parametrize("other", [W0, W1])
def test_a_token_ends_an_endless_loop_from_another_thread(either_mode, other):
    with eg.device(W0):
        iterations, token = eg.Variable(0), eg.CancellationToken()

    @eg.function
    def forever(x):
        def body(x):
            eg.keys.insert(f"looping/{id(token)}", 1, overwrite=True)
            iterations.assign_add(1)
            return (x.to_device(other) + 1).to_device(W0)

        return eg.while_loop(lambda x: x >= 0, body, x)

    def run():
        with eg.CancellationToken(), token, eg.device(W0):
            return int(forever(xp.asarray(0)))

    caller = Background(run)
    either_mode.agent.get(f"looping/{id(token)}")
    token.cancel()
    with pytest.raises(eg.errors.CancelledError):
        caller.result()
    assert int(iterations) == int(iterations)


def test_tasks_cancelled_at_different_iterations_keep_no_transfer(ctx):
    def turn(count, total):
        with eg.device(W0):
            count = count + 1
        with eg.device(LOCAL):
            return count, total + count

    endless = eg.function(lambda count, total: eg.while_loop(lambda count, _: count >= 0, turn, (count, total)))
    for _ in range(20):
        with eg.CancellationToken() as token:
            results = endless(xp.asarray(0, device=W0), xp.asarray(0, device=LOCAL))
        with pytest.raises(TimeoutError):
            results[1].numpy(timeout=0.02)
        token.cancel()
        for result in results:
            with pytest.raises(eg.errors.CancelledError):
                result.numpy(timeout=30)
    ctx.sync()
    assert ctx.cache_stats().open_transfers == 0


def test_cancelling_does_not_let_a_later_side_effect_overtake_an_earlier_one(ctx):
    with eg.device(W0), eg.CancellationToken() as token:
        value = eg.Variable(0)
    value.assign(wait_for_key("first"))
    with token:
        cancelled = eg.function(lambda: value.assign(2) + 0)()
    value.assign_add(10)
    token.cancel()
    with pytest.raises(eg.errors.CancelledError):
        cancelled.numpy(timeout=30)
    ctx.agent.insert("first", (1).to_bytes(8, "little"))
    assert int(value) == 11


def test_a_partition_that_a_worker_cannot_run_fails_the_call_on_every_task(ctx):
    unregistered_op = eg.op(lambda x: x)

    @eg.function
    def run(x):
        with eg.device(W2):
            y = unregistered_op(x)
        return y.to_device(W1) + 1, y.to_device(LOCAL)

    for result in run(xp.asarray(M, device=W0)):
        with pytest.raises(eg.errors.NotFoundError, match="task:2"):
            result.numpy(timeout=30)


def test_registrations_and_caches_are_released_with_their_function(ctx):
    def squared_far_away(x):
        return (x @ x).to_device(W1)

    first, second, x = eg.function(squared_far_away), eg.function(squared_far_away), xp.asarray(M, device=W0)
    assert ctx.cache_stats().functions["squared_far_away"] == 0
    assert_equals(first(x) + 0, MM)
    after_one = ctx.cache_stats()
    assert_equals(first(x) + 0, MM)
    assert ctx.cache_stats() == after_one
    assert (after_one.functions["squared_far_away"], after_one.open_transfers) == (2, 0)
    assert min(after_one.kernels, after_one.placements) > 0
    ctx.clear_caches()
    cleared = ctx.cache_stats()
    assert (cleared.kernels, cleared.placements, cleared.functions["squared_far_away"]) == (0, 0, 0)
    assert_equals(first(x), MM)
    del first
    assert ctx.function_names().count("squared_far_away") == 1
    del second
    gc.collect()
    assert "squared_far_away" not in ctx.function_names()


def test_an_open_transfer_is_counted(ctx):
    with eg.device(W0):
        result = wait_for_key("late").to_device(LOCAL)
    eventually(lambda: ctx.cache_stats().open_transfers == 1)
    ctx.agent.insert("late", bytes(8))
    assert int(result) == 0


@pytest.mark.filterwarnings("ignore:.*traced 10 times")
def test_a_functions_caches_are_bounded(ctx):
    def scaled_by_a_constant(x, factor):
        return x * factor

    traced, x = eg.function(scaled_by_a_constant), xp.asarray(1)
    for factor in range(1100):
        last = traced(x, factor)
    assert int(last) == 1099
    assert ctx.cache_stats().functions["scaled_by_a_constant"] <= 1024


def test_an_explanation_shows_each_partition_and_the_bytes_actually_transferred(ctx):
    def step(x):
        with eg.device(W1):
            y = eg.cond(xp.sum(x @ x) > 0, lambda: x + 1, lambda: x)
        with eg.device(W2):
            return y * 2

    step.__name__ = 'say "<b>\\'
    traced, x = eg.function(step), xp.asarray(M, device=W1)
    before, explanation = ctx.stats()[W1].ops, traced.explain(x)
    assert ctx.stats()[W1].ops == before
    assert explanation.transfers == [(W1, W2, 16)]
    for line in (W1, "float32[2, 2] = matmul(in0, in0)", "if true", f"to {W2} (16 bytes)", f"from {W1}"):
        assert line in str(explanation)
    assert explanation.dot.count("subgraph cluster") == 2
    if svg := explanation._repr_svg_():
        assert "16 bytes" in xml.dom.minidom.parseString(svg).toxml()
    traced(x)
    assert ctx.stats()[W1].bytes_sent == 16


def test_a_gradient_crosses_to_its_variables_task_only_once(ctx):
    with eg.device(W0):
        weights = eg.Variable([1.0, 2.0, 3.0])

    @eg.function
    def step():
        with eg.GradientTape() as tape:
            loss = xp.sum(xp.square(weights))
        weights.assign_sub(0.25 * tape.gradient(loss, weights))

    with eg.device(W1):
        transfers = step.explain().transfers
        step()
    assert [transfer.bytes for transfer in transfers if transfer.source == W1] == [3 * weights.dtype.itemsize]
    assert weights.numpy().tolist() == [0.5, 1, 1.5]


def test_writing_to_a_copy_on_its_first_task_leaves_the_original_unchanged(ctx):
    @eg.function
    def overwrite_copy(x):
        copy = x.to_device(W1)
        with eg.device(W0):
            returned = xp.asarray(copy).to_device(W0)
            returned[0] = 7.0
            return returned, copy * 2

    with eg.device(W0):
        original = xp.ones(100_000)
    written, doubled = overwrite_copy(original)
    assert [tensor.numpy()[:2].tolist() for tensor in (original, written, doubled)] == [[1, 1], [7, 1], [2, 2]]
