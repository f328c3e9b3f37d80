import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import LOCAL, MM, W0, W1, W2, M, assert_close, assert_equals, cpu

LARGE = 100_003


@pytest.fixture
def pair(ctx):
    return eg.ParallelDevice([W0, W1])


def values(parallel, tensor):
    return [component.numpy().tolist() for component in parallel.unpack(tensor)]


@pytest.mark.parametrize("tasks", [(LOCAL, W0), (LOCAL, LOCAL), (W1, W2)])
def test_a_variable_has_a_component_on_each_device(either_mode, tasks):
    parallel = eg.ParallelDevice(tasks)
    with eg.device(parallel):
        variable = eg.Variable(20)
    before = parallel.unpack(variable)
    variable += parallel.pack([3, -2])
    assert (values(parallel, variable), list(map(int, before))) == ([23, 18], [20, 20])
    assert [component.device for component in parallel.unpack(variable)] == list(map(cpu, tasks))
    assert (variable.device, variable.shape) == (parallel.name, ())
    assert values(parallel, parallel.pack(range(2))) == [0, 1]


def test_misuse_is_an_invalid_argument(pair):
    packed = pair.pack([1, 2])
    for misuse in (
        lambda: pair.pack([1]),
        lambda: pair.pack([packed, packed]),
        lambda: pair.pack([1, 2.0]),
        lambda: pair.unpack(xp.asarray(1)),
        lambda: eg.all_reduce(xp.asarray(1)),
        lambda: eg.all_reduce(packed, "median"),
        lambda: eg.all_reduce(pair.pack([[1], [1, 2]])),
        lambda: eg.broadcast(packed, 2),
        lambda: eg.ParallelDevice(W0),
        lambda: eg.ParallelDevice(["/job:worker/task:9"]),
    ):
        with pytest.raises(eg.errors.InvalidArgumentError):
            misuse()


def test_an_ordinary_tensor_is_broadcast_and_only_one_component_can_be_read(pair):
    total = pair.pack([1, 2]) + xp.asarray(10, device=W2)
    assert values(pair, total) == [11, 12]
    assert "PARALLEL" in repr(total)
    for read in (total.numpy, lambda: total.to_device(W0)):
        with pytest.raises(NotImplementedError, match="unpack"):
            read()
    assert int(eg.ParallelDevice([W0]).pack([5])) == 5


def test_components_may_differ_in_length_or_rank(pair):
    uneven, ragged = pair.pack([[1, 2], [3, 4, 5]]), pair.pack([[1, 2], [[3], [4], [5]]])
    assert (uneven.shape, values(pair, eg.all_gather(uneven[uneven > 1]))) == ((None,), [[2, 3, 4, 5]] * 2)
    sizes = xp.sum(xp.ones_like(ragged * 2))
    assert (sizes.shape, values(pair, sizes)) == ((), [2, 3])
    with pytest.raises(ValueError, match="differ in rank"):
        ragged.shape  # noqa: B018


def test_parallel_devices_nest(pair):
    outer = eg.ParallelDevice([pair, W2])
    for triple in (lambda x: x * 3, eg.function(lambda x: x * 3)):
        inner, last = outer.unpack(triple(outer.pack([pair.pack([1, 2]), 3])))
        assert (values(pair, inner), int(last), inner.device, last.device) == ([3, 6], 9, pair.name, cpu(W2))


def test_collectives_work_eagerly_and_in_a_function(either_mode):
    pair = eg.ParallelDevice([W0, W1])
    assert values(pair, eg.all_reduce(pair.pack([1, 2]))) == [3, 3]
    with eg.device(pair):
        assert values(pair, eg.function(lambda x: eg.all_reduce(x, "prod"))(pair.pack([7, 9]))) == [63, 63]
    assert values(pair, eg.all_gather(pair.pack([1, 2]))) == [[1, 2]] * 2
    assert values(pair, eg.broadcast(pair.pack([1, 2]), source=1)) == [2, 2]


@pytest.mark.parametrize("count", [1, 2, 3, 5])
@pytest.mark.parametrize("length", [3, LARGE])
def test_every_reduction_is_the_same_bit_for_bit_on_every_component(ctx, count, length):
    parallel = eg.ParallelDevice([W0, W1, W2, LOCAL, W0][:count])
    data = np.random.default_rng(0).normal(size=(count, length, 1)).astype(np.float32)
    for op in ("sum", "mean", "prod", "min", "max"):
        first, *others = parallel.unpack(eg.all_reduce(parallel.pack(data), op))
        assert_close(first, getattr(np, op)(data, axis=0))
        for other in others:
            assert_equals(other, first.numpy())


def test_ring_all_reduce_sends_under_twice_the_tensor_between_workers_and_keeps_only_results(ctx):
    parallel = eg.ParallelDevice([W0, W1, W2])
    with eg.device(parallel):
        total = eg.all_reduce(xp.ones(3 * LARGE))
    stats = ctx.stats()
    assert [(stats[task].bytes_sent, stats[task].tensors) for task in (W0, W1, W2)] == [(4 * LARGE * 8, 1)] * 3
    assert stats[LOCAL].bytes_received == 0
    assert values(parallel, total[-1]) == [3, 3, 3]


@pytest.mark.parametrize("length", [2, LARGE])
@pytest.mark.parametrize("wrap", [lambda fn: fn, eg.function], ids=["eager", "traced"])
def test_one_components_failure_is_what_every_component_reports(pair, wrap, length):
    reduce = wrap(lambda x, index: eg.all_reduce(x[index]))
    with eg.device(pair):
        table = xp.ones((2, length))
    for part in pair.unpack(reduce(table, pair.pack([0, 7]))):
        with pytest.raises(IndexError, match=r"failed on /job:worker/task:1: index 7"):
            part.numpy(timeout=30)
    assert values(pair, reduce(table, pair.pack([0, 1]))[0]) == [2, 2]


def test_a_destroyed_variable_fails_and_the_next_op_works(pair):
    with eg.device(pair):
        variable = eg.Variable(1, name="doomed")
    variable.destroy()
    for part in pair.unpack(variable):
        with pytest.raises(eg.errors.NotFoundError):
            part.numpy()
    for _ in range(100):
        assert values(pair, xp.square(pair.pack([3, -2]))) == [9, 4]


def test_a_call_starts_immediately_can_be_cancelled_and_frees_its_components(ctx, pair):
    with eg.device(pair), eg.CancellationToken() as token:
        result = eg.function(lambda: eg.all_reduce(eg.keys.get("absent", (), xp.int64)))()
    assert result.shape == ()
    token.cancel()
    with pytest.raises(eg.errors.CancelledError):
        ctx.sync()
    del result
    assert [ctx.stats()[task].tensors for task in (W0, W1)] == [0, 0]


@pytest.mark.parametrize("caller", [LOCAL, W1])
def test_packed_variables_are_read_by_a_function_on_each_task(ctx, caller):
    tasks = eg.ParallelDevice([LOCAL, W1, W2])
    variables = [eg.Variable(xp.asarray(value, device=task)) for value, task in enumerate(tasks.devices, 1)]
    packed, total = tasks.pack(variables), eg.function(lambda tensor: sum(tasks.unpack(tensor)))
    with eg.device(caller):
        assert int(total(packed)) == 6
        variables[2].assign(10)
        assert int(total(packed)) == 13


def test_a_call_waits_for_a_component_that_is_still_in_transit(ctx):
    single, x = eg.ParallelDevice([W2]), xp.asarray(M)
    for _ in range(50):
        x = x.to_device(W0).to_device(W1)
    packed = single.pack([x])
    with eg.device(W1):
        assert_equals(eg.function(lambda tensor: single.unpack(tensor)[0].to_device(W2) @ M)(packed), MM)


def test_a_function_sees_a_change_to_a_parallel_tensor_that_it_captured(pair):
    captured = pair.pack([1, 2])
    doubled = eg.function(lambda: captured * 2)
    assert values(pair, doubled()) == [2, 4]
    captured += 1
    assert values(pair, doubled()) == [4, 6]


@pytest.mark.parametrize("wrap", [lambda fn: fn, eg.function], ids=["eager", "traced"])
def test_gradients_pass_through_components_broadcasts_and_collectives(pair, wrap):
    with eg.device(pair):
        weight = eg.Variable(2.0)

    def step(x, shared):
        with eg.GradientTape(persistent=True) as tape:
            tape.watch([x, shared])
            loss = weight * x * shared
            total = eg.all_reduce(loss)
        return *tape.gradient(loss, [weight, shared]), tape.gradient(total, x)

    by_weight, by_shared, by_x = wrap(step)(pair.pack([3.0, 4.0]), xp.asarray(10.0))
    assert (values(pair, by_weight), float(by_shared), values(pair, by_x)) == ([30, 40], 14, [40, 40])


@pytest.mark.parametrize("wrap", [lambda fn: fn, eg.function], ids=["eager", "traced"])
def test_the_first_components_condition_selects_the_branch(pair, wrap):
    assert values(pair, wrap(lambda x: eg.cond(x > 0, lambda: x * 2, lambda: x))(pair.pack([1, -1]))) == [2, -2]


@pytest.mark.parametrize("value", [np.int8(100), np.float16(40000)])
def test_a_mean_does_not_overflow(pair, value):
    assert values(pair, eg.all_reduce(pair.pack([value, value]), "mean")) == [value, value]
