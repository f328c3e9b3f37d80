"""Where optimisers run, what they touch and what they refuse. The slow tests check their values against torch."""

import dataclasses
import functools

import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from eagerly.optimizers import SGD, Adagrad, Adam, AdamW
from tests.support.arrays import W0, W1, W2, assert_close, assert_equals, cpu

MOMENTUM = functools.partial(SGD, momentum=0.9)
every_optimizer = pytest.mark.parametrize(
    "make", [SGD, MOMENTUM, Adagrad, Adam, AdamW], ids=["SGD", "momentum", "Adagrad", "Adam", "AdamW"]
)
eager_and_traced = pytest.mark.parametrize("wrap", [lambda fn: fn, eg.function], ids=["eager", "traced"])

TABLE = np.linspace(-1, 2, 12).reshape(6, 2)


def variable_on(device, value):
    with eg.device(device):
        return eg.Variable(value)


def lookup_step(table, optimizer, ids):
    with eg.GradientTape() as tape:
        loss = xp.sum(xp.sin(table[ids]))
    optimizer.apply(tape.gradient(loss, table))


def slots_of(optimizer):
    return {kind: by_name["0"] for kind, by_name in optimizer.state.items()}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (SGD, 1 - 0.2 + 0.4),
        (MOMENTUM, 1 - 0.2 + 0.22),
        (Adagrad, 1 - 0.1 + 0.4 / 20**0.5),
        (functools.partial(Adam, betas=(0.5, 0.5)), 1 - 0.1 + 0.2 / 12**0.5),
        (functools.partial(AdamW, betas=(0.5, 0.5), weight_decay=2), (0.8 - 0.1) * 0.8 + 0.2 / 12**0.5),
    ],
)
def test_two_updates_give_the_values_that_were_computed_by_hand(make, expected):
    weight = eg.Variable(1.0)
    optimizer = make(weight, learning_rate=0.1)
    for gradient in (2.0, -4.0):
        optimizer.apply(xp.asarray(gradient))
    assert float(weight) == pytest.approx(expected)


@every_optimizer
@eager_and_traced
def test_a_sparse_gradient_updates_its_rows_as_a_dense_one_does_and_no_others(ctx, make, wrap):
    table, dense = variable_on(W0, TABLE), eg.Variable(TABLE[[1, 5]])
    optimizer, dense_optimizer = make(table, 0.1), make(dense, 0.1)
    step = wrap(functools.partial(lookup_step, table, optimizer))
    for _ in range(3):
        with eg.device(W1):
            step(xp.asarray([[5, 1], [-1, 5]], dtype=xp.int8))
        dense_optimizer.apply(xp.cos(dense) * np.array([[1], [3]]))
    expected = TABLE.copy()
    expected[[1, 5]] = dense.numpy()
    assert_close(table, expected)

    before = [variable.numpy() for variable in (table, *slots_of(optimizer).values()) if variable.ndim]
    step(xp.asarray([0]))
    after = [variable.numpy() for variable in (table, *slots_of(optimizer).values()) if variable.ndim]
    for old, new in zip(before, after, strict=True):
        assert (old != new).any(axis=1).tolist() == [True] + [False] * 5


@every_optimizer
@eager_and_traced
def test_a_sharded_variable_is_trained_like_a_whole_one(ctx, make, wrap):
    whole, sharded = eg.Variable(TABLE), eg.ShardedVariable(TABLE, [W0, W1, W2])
    for table in (whole, sharded):
        optimizer = make(table, 0.1)
        step = wrap(functools.partial(lookup_step, table, optimizer))
        for ids in ([0, 2, 4], [1, 1, 0], [5, -1, 3], [1, 2, 2]):  # Some steps leave out a shard.
            step(xp.asarray(ids))
        optimizer.apply(TABLE)
    np.testing.assert_allclose(sharded.numpy(), whole.numpy())
    for kind, slot in slots_of(optimizer).items():
        if kind != "step":
            assert [shard.device for shard in slot.shards] == [cpu(W0), cpu(W1), cpu(W2)]


def test_a_vector_can_have_a_sparse_gradient_and_a_lookup_can_be_empty():
    biases = eg.Variable([0.0, 0.0, 0.0])
    optimizer = Adagrad(biases, 0.5)
    for ids in ([2, 2], []):
        lookup_step(biases, optimizer, xp.asarray(ids, dtype=xp.int64))
    assert_close(biases, [0, 0, -0.5])
    assert_equals(slots_of(optimizer)["sum_of_squares"], [0.0, 0, 4])


def test_state_and_updates_stay_on_the_task_of_each_variable(ctx):
    variables = {"a": variable_on(W0, TABLE), "b": [variable_on(W1, TABLE)]}
    with eg.device(W2):
        optimizer = AdamW(variables)
        plan = eg.function(lambda x: optimizer.apply({"a": -x, "b": [2 * x]})).explain(xp.asarray(TABLE))
    for state in optimizer.state.values():
        assert {name: variable.device for name, variable in state.items()} == {"a": cpu(W0), "b/0": cpu(W1)}
    assert [size for _, _, size in plan.transfers] == [TABLE.nbytes] * 2


def test_a_sparse_step_sends_only_rows(ctx):
    table = variable_on(W0, np.ones((1000, 2)))
    step = eg.function(functools.partial(lookup_step, table, AdamW(table)))
    with eg.device(W1):
        assert max(size for _, _, size in step.explain(xp.asarray([1, 2, 3])).transfers) <= 3 * 2 * 8


@eager_and_traced
def test_the_learning_rate_can_be_a_variable_on_another_task(cluster, wrap):
    with eg.connect(cluster, placement="explicit"):
        weight, rate = variable_on(W0, np.float32(0)), variable_on(W1, 1.0)
        optimizer = SGD(weight, rate)
        step = wrap(optimizer.apply)
        for value in (0.5, 0.25):
            rate.assign(value)
            step(xp.ones(()))
        assert_equals(weight, np.float32(-0.75))
        assert optimizer.learning_rate is optimizer.state["learning_rate"] is rate


@eager_and_traced
def test_a_mirrored_variable_has_mirrored_state(ctx, wrap):
    workers = eg.ParallelDevice([W0, W1])
    mirrored, single = variable_on(workers, TABLE), eg.Variable(TABLE)
    optimizer, single_optimizer = Adam(mirrored, eg.Variable(0.1)), Adam(single, 0.1)
    step = wrap(lambda gradient: optimizer.apply(eg.all_reduce(gradient, "mean")))
    for scale in (1, -3):
        step(workers.pack([TABLE * scale, TABLE + 1]))
        single_optimizer.apply((TABLE * scale + TABLE + 1) / 2)
    for component in workers.unpack(mirrored):
        assert_close(component, single.numpy())
    assert [moment.device for moment in workers.unpack(optimizer.state["first_moment"]["0"])] == [cpu(W0), cpu(W1)]


def test_updates_work_in_a_traced_loop_and_under_a_tape(on_a_worker):
    weight = eg.Variable(0.0)
    optimizer = Adam(weight, 0.5)

    def body(count):
        optimizer.apply(xp.ones(()))
        return (count + 1,)

    eg.function(lambda: eg.while_loop(lambda count: count < 3, body, (0,)))()
    with eg.GradientTape() as tape:
        loss = weight * weight
        optimizer.apply(xp.ones(()))
    assert (float(weight), float(tape.gradient(loss, weight))) == pytest.approx((-2, -3))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_precision_variable_has_float32_state(on_a_worker, dtype):
    table = eg.Variable(xp.zeros(3, dtype=getattr(xp, dtype)))
    optimizer = Adam(table, 0.5)
    lookup_step(table, optimizer, xp.asarray([0, 0]))
    assert table.numpy().tolist() == [-0.5, 0, 0]
    optimizer.apply(xp.asarray([2, 0, 1e-4], dtype=table.dtype))
    assert np.sign(table.numpy().astype(float)).tolist() == [-1, 0, -1]
    assert slots_of(optimizer)["second_moment"].dtype == xp.float32


def test_gradients_are_matched_by_name_and_none_is_skipped():
    @dataclasses.dataclass
    class Layer:
        weight: object
        bias: object = None

    first, second = eg.Variable(0.0), eg.Variable(0.0)
    optimizer = Adam({"first": Layer(first), "second": Layer(second)}, 1)
    optimizer.apply({"second": Layer(None), "first": Layer(xp.ones(()))})
    assert (float(first), float(second)) == pytest.approx((-1, 0))
    assert {name: int(step) for name, step in optimizer.state["step"].items()} == {
        "first/weight": 1,
        "second/weight": 0,
    }


@eager_and_traced
def test_a_gradient_that_fails_changes_neither_the_variable_nor_its_state(ctx, wrap):
    weights = variable_on(W0, TABLE)
    optimizer = AdamW(weights)
    with eg.device(W1):
        wrap(lambda ids: optimizer.apply(xp.asarray(TABLE)[ids]))(xp.full(6, 99))
    with pytest.raises(IndexError):
        ctx.sync()
    assert_equals(weights, TABLE)
    assert not any(slot.numpy().any() for slot in slots_of(optimizer).values())


def test_training_continues_from_a_checkpoint_on_another_number_of_shards(ctx, tmp_path):
    def start(devices):
        table = eg.ShardedVariable(TABLE, devices)
        return {"table": table, "optimizer": Adam(table, eg.Variable(0.1))}

    original, restored = start([W0, W1]), start([W0, W1, W2])
    original["optimizer"].learning_rate.assign(0.3)
    lookup_step(*original.values(), xp.asarray([0, 3, 5]))
    eg.save(str(tmp_path / "checkpoint"), original)
    eg.restore(str(tmp_path / "checkpoint"), restored)
    for training in (original, restored):
        lookup_step(*training.values(), xp.asarray([1, 3, 3]))
    np.testing.assert_allclose(restored["table"].numpy(), original["table"].numpy())


@pytest.mark.parametrize(
    ("gradients", "error", "message"),
    [
        ([np.ones(2)], ValueError, r"1 missing \['1'\], and 0 unexpected"),
        ([np.ones(2)] * 3, ValueError, r"1 unexpected \['2'\]"),
        ([np.ones(2), np.ones(1)], ValueError, r"'1' has the shape \(1,\), and the variable has \(2,\)"),
        ([np.ones(2), np.ones(2, complex)], TypeError, "'1' must be a tensor or an array of real numbers"),
        ([np.ones(2), "text"], TypeError, "'1' must be a tensor"),
        ([None, None], ValueError, "Every gradient is None"),
    ],
)
def test_bad_gradients_are_refused_before_anything_is_updated(gradients, error, message):
    variables = [eg.Variable(np.zeros(2)), eg.Variable(np.zeros(2))]
    with pytest.raises(error, match=message):
        SGD(variables).apply(gradients)
    assert_equals(variables[0], np.zeros(2))


@pytest.mark.parametrize(
    ("construct", "error", "message"),
    [
        (lambda v: SGD([]), ValueError, "at least one variable"),
        (lambda v: SGD({"a": v, "b": v}), ValueError, "'a' and 'b' are the same variable"),
        (lambda v: SGD({"a/0": v, "a": [eg.Variable(0.0)]}), ValueError, "Two variables have the name 'a/0'"),
        (lambda v: SGD([v, v.read()]), TypeError, "'1' is a Tensor"),
        (lambda v: SGD([eg.Variable(1)]), TypeError, "'0' is int64"),
        (lambda v: SGD(v, -1), ValueError, "learning_rate is -1"),
        (lambda v: SGD(v, float("nan")), ValueError, "learning_rate is nan"),
        (lambda v: SGD(v, "0.1"), TypeError, "learning_rate is a str"),
        (lambda v: SGD(v, eg.Variable([0.1])), TypeError, "scalar floating-point"),
        (lambda v: SGD(v, momentum=1), ValueError, "momentum is 1.* less than 1"),
        (lambda v: Adagrad(v, eps=0), ValueError, "eps is 0"),
        (lambda v: Adam(v, betas=0.9), TypeError, "pair of numbers"),
        (lambda v: Adam(v, betas=(0.9, 1)), ValueError, r"betas\[1\] is 1"),
        (lambda v: AdamW(v, weight_decay=-1), ValueError, "weight_decay is -1"),
        (lambda v: eg.function(lambda: Adam(v))(), eg.errors.FailedPreconditionError, "Create it outside"),
    ],
)
def test_bad_variables_and_settings_are_refused(construct, error, message):
    with pytest.raises(error, match=message):
        construct(eg.Variable(0.0))


@pytest.mark.parametrize("create", [eg.Variable, lambda value: eg.ShardedVariable(value, [W0, W1])])
def test_one_trace_applies_sparse_gradients_of_any_length(ctx, create):
    table, expected = create(TABLE), eg.Variable(TABLE)
    optimizer, expected_optimizer = AdamW(table, 0.1), AdamW(expected, 0.1)
    signature = [eg.TensorSpec((None,), xp.int64)]
    step = eg.function(lambda ids: lookup_step(table, optimizer, ids), input_signature=signature)
    for ids in ([4], [0, 4, 0], [5, 1]):
        step(xp.asarray(ids))
        lookup_step(expected, expected_optimizer, xp.asarray(ids))
    np.testing.assert_allclose(table.numpy(), expected.numpy())
