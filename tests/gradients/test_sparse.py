"""Lookups in variables, their sparse gradients, and updates of rows."""

import tracemalloc

import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from eagerly.tensors.sparse import sparse_parts
from eagerly.tensors.variable import rebind

TABLE = np.arange(12.0).reshape(6, 2)
FIRST, SECOND = "/job:worker/task:0", "/job:worker/task:1"

eager_and_traced = pytest.mark.parametrize("wrap", [lambda fn: fn, eg.function], ids=["eager", "traced"])


def gradient_of(loss, table):
    with eg.GradientTape() as tape:
        value = xp.sum(loss(table))
    return tape.gradient(value, table)


def dense_gradient_of(loss):
    table = xp.asarray(TABLE)
    with eg.GradientTape() as tape:
        tape.watch(table)
        value = xp.sum(loss(table))
    return tape.gradient(value, table).numpy()


@eager_and_traced
@pytest.mark.parametrize("key", [np.array([5, 1, 5]), 7, slice(2, 4)], ids=["rows", "row", "slice"])
def test_a_lookup_sends_only_its_rows(ctx, wrap, key):
    with eg.device(FIRST):
        table = eg.Variable(xp.ones((1000, 8)))

    def step():
        with eg.device(SECOND):
            return xp.sum(table[key])

    before = ctx.stats()[FIRST].bytes_sent
    assert float(wrap(step)()) == np.ones((1000, 8))[key].sum()
    assert 0 < ctx.stats()[FIRST].bytes_sent - before < 1000


@eager_and_traced
@pytest.mark.parametrize(
    ("loss", "is_sparse"),
    [
        (lambda table: table[[4, 1, 4, -2]] ** 2, True),
        (lambda table: table[np.array([[0, 1], [1, 1]], np.uint8), :] ** 2, True),
        (lambda table: table[xp.asarray(3)] * table[[3, 0]], True),
        (lambda table: table[[]], True),
        (lambda table: table[[1, 1]] * xp.sum(table), False),
        (lambda table: table[[1, 1], ::-1] * table[2], False),
        (lambda table: table[1:3] * table[[0, 5], [1, 1]], False),
        (lambda table: table[xp.asarray(TABLE > 4)], False),
    ],
)
def test_the_gradient_of_a_lookup_equals_the_dense_one(wrap, loss, is_sparse):
    def compute(table):
        gradient = gradient_of(loss, table)
        assert (sparse_parts(gradient) is not None) == is_sparse
        return gradient

    np.testing.assert_array_equal(wrap(compute)(eg.Variable(TABLE)).numpy(), dense_gradient_of(loss))


def test_a_tape_around_a_traced_function_gets_rows_counted_from_the_front():
    gradient = gradient_of(eg.function(lambda table: table[[-1, 5]]), eg.Variable(TABLE))
    assert gradient.numpy()[5].tolist() == [2, 2]
    assert [part.numpy().tolist() for part in sparse_parts(gradient)] == [[5, 5], [[1, 1], [1, 1]]]


def test_a_sparse_gradient_behaves_as_a_tensor():
    gradient = gradient_of(lambda table: table[[4, 1, 4]] ** 2, table := eg.Variable(TABLE))
    dense = dense_gradient_of(lambda table: table[[4, 1, 4]] ** 2)
    assert (gradient.shape, gradient.dtype, gradient.device) == (table.shape, table.dtype, table.device)
    for compute in (lambda g: -g, lambda g: 2 * g / 4 + g, lambda g: g * eg.Variable(3.0), lambda g: xp.asarray(3) * g):
        assert sparse_parts(compute(gradient))
        np.testing.assert_array_equal(compute(gradient), compute(xp.asarray(dense)))
    for compute in (lambda g: g + 1, lambda g: g * g, lambda g: g[1:].T, eg.function(xp.exp)):
        np.testing.assert_array_equal(compute(gradient), compute(xp.asarray(dense)))
    doubled = eg.function(lambda: gradient * 2)
    np.testing.assert_array_equal(doubled(), dense * 2)
    gradient[0] = dense[0] = 7
    assert sparse_parts(gradient) is None
    np.testing.assert_array_equal(doubled(), dense * 2)


def test_a_sparse_gradient_is_differentiable():
    table = eg.Variable(TABLE)
    with eg.GradientTape() as outer:
        first = gradient_of(lambda table: table[[1, 1]] ** 3, table)
    assert outer.gradient(first, table).numpy()[:2].tolist() == [[0, 0], [24, 36]]
    with eg.GradientTape() as tape:
        tape.watch(first)
        tripled = first * 3
    np.testing.assert_array_equal(tape.gradient(tripled, first), np.full((6, 2), 3))


def test_lookups_and_sparse_gradients_work_in_branches_and_loops():
    table = eg.Variable(TABLE)

    def descend(count):
        table.assign_sub(gradient_of(lambda table: table[[0]], table))
        return count + 1

    @eg.function
    def run(flag):
        sparse = gradient_of(lambda table: table[[2]], table)
        both = eg.cond(flag, lambda: sparse + 1, lambda: sparse - 1) + xp.abs(sparse)
        branch = gradient_of(lambda table: eg.cond(flag, lambda: table[[1, 1]], lambda: table[[2, 3]]), table)
        eg.while_loop(lambda count: count < 3, descend, 0)
        return both[:, 0], branch[:, 0]

    assert [result.numpy().tolist() for result in run(xp.asarray(True))] == [[1, 1, 3, 1, 1, 1], [0, 2, 0, 0, 0, 0]]
    assert table.numpy()[0].tolist() == [-3, -2]


@eager_and_traced
@pytest.mark.parametrize("rows", [[4, 1, 4, -2], [[0, 0], [0, 5]], 3, [], np.array([5, 5], np.uint64)])
@pytest.mark.parametrize("values", [2, [1.0, 10.0]])
def test_scatter_add_sums_repeated_rows(wrap, rows, values):
    table, expected = eg.Variable(TABLE), TABLE.copy()
    snapshot = table.read()
    wrap(lambda: table.scatter_add(rows, values))()
    np.add.at(expected, np.asarray(rows, int), values)
    np.testing.assert_array_equal(table.numpy(), expected)
    np.testing.assert_array_equal(snapshot.numpy(), TABLE)


def test_scatter_add_refuses_bad_arguments_and_changes_nothing(ctx):
    with eg.device(FIRST):
        table = eg.Variable(np.zeros((6, 2), int))
    for rows, values, error, message in [
        ([0.5], 1, TypeError, "takes integers"),
        ([True], 1, TypeError, "takes integers"),
        ([6], 1, eg.errors.OutOfRangeError, "6 is out of range"),
        ([0], [1, 2, 3], eg.errors.InvalidArgumentError, "does not broadcast"),
        ([0], 0.5, TypeError, "does not fit"),
    ]:
        with pytest.raises(error, match=message):
            table.scatter_add(rows, values)
    table.scatter_add(xp.asarray([0, -7]), 1)
    with pytest.raises(eg.errors.OutOfRangeError, match="-7 is out of bounds"):
        ctx.sync()
    assert not table.numpy().any()


@eager_and_traced
def test_queued_steps_never_copy_the_table(ctx, wrap):
    table = eg.Variable(xp.zeros((100_000, 8)))  # It is local, so that this process's allocations include its copies.

    @wrap
    def step(start):
        with eg.device(FIRST):
            rows = start + xp.arange(4)
        table[rows] -= 1
        with eg.GradientTape() as tape:
            found = table[rows + 4]
            table.scatter_add([9], 1)
            loss = xp.sum(found)
        table.assign_sub(0.5 * tape.gradient(loss, table))

    start = xp.asarray(0)
    step(start)
    ctx.sync()
    tracemalloc.start()
    try:
        for _ in range(9):
            step(start)
        ctx.sync()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100_000 * 8 * 4
    assert table[:10, 0].numpy().tolist() == [-10] * 4 + [-5] * 4 + [0, 10]


def test_a_traced_function_follows_a_variable_that_was_rebound(ctx):
    with eg.device(FIRST):
        table = eg.Variable(TABLE)
    first_row = eg.function(lambda: table[[0]])
    assert first_row().numpy().tolist() == [[0, 1]]
    with eg.device(SECOND):
        rebind(table, other := eg.Variable(TABLE + 10))
    assert (first_row().numpy().tolist(), table.device) == ([[10, 11]], other.device)
    with pytest.raises(eg.errors.InvalidArgumentError, match="cannot become"):
        rebind(table, eg.Variable(1))


def test_one_trace_looks_up_and_updates_any_number_of_rows():
    table = eg.Variable(np.zeros((6, 2)))

    @eg.function
    def step(rows):
        pairs = rows[rows[:, 0] >= 0]
        table.assign_add(gradient_of(lambda table: table[pairs], table))

    step(np.array([[0, 1], [-1, 3]]))
    step(np.array([[1, 1], [5, 1]]))
    assert table.numpy()[:, 0].tolist() == [1, 4, 0, 0, 0, 1]


def test_a_loaded_function_that_looks_up_rows_has_its_gradient_inside_a_traced_branch():
    table = eg.Variable(TABLE)
    loaded = eg.Function.from_bytes(eg.function(lambda variable: xp.sum(variable[[1, 1]])).to_bytes(table))

    @eg.function
    def gradient(condition):
        with eg.GradientTape() as tape:
            total = eg.cond(condition, lambda: loaded(table), lambda: xp.sum(table))
        return tape.gradient(total, table)

    assert gradient(xp.asarray(True)).numpy()[:, 0].tolist() == [0, 2, 0, 0, 0, 0]
    assert gradient(xp.asarray(False)).numpy()[:, 0].tolist() == [1] * 6
