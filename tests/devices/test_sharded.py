"""`ShardedVariable` behaves as one array, and moves only the rows that are asked for."""

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors, xp
from eagerly.devices.sharded import from_shards, shard_gradients
from eagerly.tensors.sparse import SparseRows, sparse_parts
from tests.support.arrays import W0, W1, W2, assert_close, assert_equals, cpu

TABLE = np.arange(20, dtype=np.float32).reshape(10, 2)
IDS = [[9, 0, 4, 4, -1, 3], [[7, 6], [-10, 7]], 5, [1], np.zeros(0, np.int64), np.array([8, 2], np.uint8)]


@pytest.fixture
def table(ctx):
    return eg.ShardedVariable(TABLE, [W0, W1, W2])


@pytest.fixture(params=["host", "tensor", "traced"])
def call(request):
    """Return a function that calls `fn(ids, ...)` on a worker, with the ids in one of three forms."""

    def run(fn, ids, *args):
        with eg.device(W1):
            if request.param == "host":
                return fn(ids, *args)
            return (eg.function(fn) if request.param == "traced" else fn)(xp.asarray(ids), *args)

    return run


def test_rows_are_split_evenly_from_any_kind_of_initial_value(ctx):
    for initial in (TABLE, xp.asarray(TABLE, device=W1), eg.Variable(TABLE), lambda rows: TABLE[rows]):
        table = eg.ShardedVariable(initial, [W0, W1, W2], rows=10)
        assert [(len(shard), shard.device) for shard in table.shards] == [(4, cpu(W0)), (3, cpu(W1)), (3, cpu(W2))]
        assert_equals(table, TABLE)
        assert_equals(table.read(), TABLE)
    assert_equals(eg.ShardedVariable([True, False, True], [W0, W1])[xp.asarray([2, 1])], [True, False])


def test_lookups_and_updates_match_numpy(table, call):
    expected = TABLE.copy()
    for ids in IDS:
        assert_equals(call(lambda ids: table[ids], ids), expected[ids])
        for values in (1.0, np.float32([1, 2]), expected[ids] + 1):
            call(lambda ids, values: table.scatter_add(ids, values), ids, values)
            np.add.at(expected, ids, values)
        assert_equals(table, expected)

    def subtract(ids):
        table[ids] -= 1

    call(subtract, [9, 0, 9])
    expected[[9, 0]] -= 1
    assert_equals(table, expected)


def test_assignments_broadcast(table):
    others = eg.ShardedVariable(TABLE, [W2, W1, W0]), xp.asarray(TABLE, device=W2)
    for value in (3, [1, 2], TABLE[:1], TABLE[:, :1], *others):
        expected = np.broadcast_to(value.numpy() if hasattr(value, "numpy") else np.float32(value), (10, 2))
        assert_equals(table.assign(value), expected)
        table += value
        table -= 1
        assert_equals(table, 2 * expected - 1)


@pytest.mark.parametrize("bad", [10, -11])
def test_an_id_that_is_out_of_range_is_named_and_changes_no_shard(ctx, table, call, bad):
    for use in (lambda ids: table[ids], lambda ids: table.scatter_add(ids, 1.0)):
        with pytest.raises(IndexError, match=str(bad)):
            call(use, [0, bad, 9])
            ctx.sync()
    assert_equals(table, TABLE)


def test_the_gradient_of_a_lookup_is_sparse_on_each_shard(table, call):
    def step(ids, table):
        with eg.GradientTape() as tape:
            loss = xp.sum(table[ids] ** 2) + xp.sum(table[[0]])
        gradient = tape.gradient(loss, {"table": table})["table"]
        assert all(sparse_parts(part) for part in shard_gradients(table, -gradient * 2 / 3))
        table.assign_sub(0.5 * gradient)
        return gradient

    expected = np.zeros_like(TABLE)
    np.add.at(expected, [9, 0, 9], 2 * TABLE[[9, 0, 9]])
    expected[0] += 1
    assert_equals(call(step, [9, 0, 9], table), expected)
    assert_equals(table, TABLE - expected / 2)


def test_a_gradient_behaves_as_a_tensor(table):
    unused = eg.ShardedVariable(TABLE, [W0])
    with eg.GradientTape(persistent=True) as tape:
        tape.watch(table)
        whole, one_shard = xp.sum(table.read() ** 2), xp.sum(table.shards[1])
        traced = eg.function(lambda ids: xp.sum(table[ids]))(xp.asarray([4, 5, 6]))
    gradient, none = tape.gradient(whole, [table, unused])
    assert none is None
    assert_equals(gradient + gradient[0], 2 * TABLE + 2 * TABLE[0])
    gradient *= 2
    gradient[9] = 0
    assert_equals(gradient, np.concat([4 * TABLE[:9], 0 * TABLE[9:]]))
    for target in (one_shard, traced):
        assert_equals(tape.gradient(target, table), np.float32([[0, 0]] * 4 + [[1, 1]] * 3 + [[0, 0]] * 3))


def test_a_traced_function_sees_a_write_to_a_gradient_that_it_captured(table):
    with eg.GradientTape() as tape:
        loss = xp.sum(table[[0, 9]])
    gradient = tape.gradient(loss, table)
    total = eg.function(lambda: xp.sum(gradient * 2))
    assert float(total()) == 8
    gradient *= 3
    assert float(total()) == 24


@pytest.mark.parametrize("wrap", [lambda fn: fn, eg.function], ids=["eager", "traced"])
def test_each_component_of_a_parallel_device_looks_up_its_own_ids(table, wrap):
    replicas = eg.ParallelDevice([W1, W2])

    def step(ids):
        with eg.device(replicas):
            with eg.GradientTape() as tape:
                rows = table[ids] + table[[1]]
            gradient = tape.gradient(rows, table)
            assert all(map(sparse_parts, shard_gradients(table, gradient)))
            table.assign_sub(gradient)
            table.scatter_add([5], 1.0)
        return rows

    first, second = replicas.unpack(wrap(step)(replicas.pack([np.array([0, 9]), np.array([9, 2])])))
    assert_equals(first, TABLE[[0, 9]] + TABLE[1])
    assert_equals(second, TABLE[[9, 2]] + TABLE[1])
    assert_equals(table, TABLE - np.float32([1, 4, 1, 0, 0, -1, 0, 0, 0, 2])[:, None])


def test_explicit_placement_allows_the_transfers_to_and_from_shards(cluster):
    with eg.connect(cluster, placement="explicit"), eg.device(W2):
        table, ids = eg.ShardedVariable(xp.asarray(TABLE), [W0, W1]), xp.asarray([0, 9])
        with eg.GradientTape() as tape:
            rows = table[ids]
        table.assign_sub(tape.gradient(rows, table))
        table.scatter_add(ids, xp.ones_like(rows))
        table += xp.asarray(TABLE)
        assert_equals(table, 2 * TABLE)


def test_a_trace_need_not_know_the_number_of_ids(table):
    @eg.function
    def step(padded):
        ids = padded[padded >= 0]
        with eg.GradientTape() as tape:
            loss = xp.sum(table[ids] ** 2)
        table.assign_sub(tape.gradient(loss, table) / 2)
        table.scatter_add(ids, table[ids] + 1)

    step(xp.asarray([9, -1, 2]))
    assert_equals(table, np.where(np.isin(np.arange(10), [9, 2])[:, None], 1, TABLE))


def test_second_derivatives(table):
    with eg.GradientTape() as outer:
        with eg.GradientTape() as inner:
            loss = xp.sum(table[xp.asarray([8, 1])] ** 3)
        total = xp.sum(inner.gradient(loss, table))
    assert_close(outer.gradient(total, table), 6 * TABLE * np.isin(np.arange(10), [8, 1])[:, None])


def test_other_gradients_are_split_by_shard(table):
    sparse = SparseRows(xp.asarray([9, 0, 9]), xp.ones((3, 2), dtype=xp.float32), (10, 2))
    parts = shard_gradients(table, sparse)
    assert [sparse_parts(part)[0].numpy().tolist() for part in parts] == [[0], [], [2, 2]]
    assert_equals(xp.concat(parts), sparse.numpy())
    assert_equals(shard_gradients(table, xp.asarray(TABLE))[1], TABLE[4:7])
    assert shard_gradients(table, None) == [None] * 3
    assert_equals(from_shards(table.shards[1:]), TABLE[4:])


def test_the_table_never_crosses_the_network(ctx):
    table = eg.ShardedVariable(lambda rows: xp.ones((len(rows), 16)), [W0, W1], rows=100_000)

    def step(ids):
        with eg.GradientTape() as tape:
            loss = xp.sum(table[ids])
        table.assign_sub(0.5 * tape.gradient(loss, table))

    with eg.device(W2):
        for run in (step, eg.function(step)):
            run(xp.asarray([5, 99_999]))
    assert table[[5, 6, 99_999]][:, 0].numpy().tolist() == [0, 1, 0]
    assert all(stats.bytes_sent + stats.bytes_received < 50_000 for stats in ctx.stats().values())


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda _: eg.ShardedVariable(TABLE, W0), "list of one or more devices"),
        (lambda _: eg.ShardedVariable(1.0, [W0]), "cannot be split"),
        (lambda _: eg.ShardedVariable(TABLE, [W0], rows=3), "cannot be split into 3 rows"),
        (lambda _: eg.ShardedVariable([1], [W0, W1]), "too few"),
        (lambda _: eg.ShardedVariable(lambda rows: TABLE, [W0]), "needs rows="),
        (lambda _: eg.ShardedVariable(lambda rows: TABLE, [W0, W1], rows=10), "Return 5 rows"),
        (lambda _: eg.ShardedVariable(lambda rows: np.ones((1, rows.stop)), [W0, W1], rows=2), "one dtype and shape"),
        (lambda _: eg.ShardedVariable(TABLE, [eg.ParallelDevice([W0, W1])]), "custom device"),
        (lambda table: table[1:3], "row numbers alone"),
        (lambda table: table[1, 0], "row numbers alone"),
        (lambda table: table[[True] * 10], "integers, not bool"),
        (lambda table: table[xp.ones(1)], "integers, not float"),
        (lambda table: table.assign(TABLE[:4]), "does not broadcast"),
        (lambda table: table.scatter_add([0, 9], TABLE[:3]), "broadcast"),
        (lambda table: xp.sum(table), r"\.read\(\)"),
    ],
)
def test_misuse_is_explained_and_changes_nothing(table, misuse, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        misuse(table)
    assert_equals(table, TABLE)
