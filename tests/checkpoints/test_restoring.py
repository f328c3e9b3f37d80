"""Saving nested training state, and restoring it in place."""

import collections
import contextlib
import dataclasses
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

import eagerly as eg
from eagerly import errors, xp
from tests.support.arrays import LOCAL, W0, W1, W2, M, assert_equals, cpu

TABLE = np.arange(20, dtype=np.float32).reshape(10, 2)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Layer:
    weights: eg.Variable
    bias: None = None


class Stateful:
    def __init__(self, state):
        self.state = state


def test_a_nested_structure_is_restored_in_place(ctx, tmp_path):
    variables = [eg.Variable(xp.asarray(M + index, device=[W0, W1][index % 2])) for index in range(5)]
    a, b, c, d, e = variables
    state = {"layers": [Layer(a), (b,)], "pair": Pair(c, SimpleNamespace(x=d)), "own": Stateful({"e": e}), "none": []}
    total = eg.function(lambda: sum(variables))
    before = total().numpy()
    eg.save(tmp_path, state, metadata={"step": 7})
    names = ["layers/0/weights", "layers/1/0", "none", "own/e", "pair/left", "pair/right/x"]
    assert eg.CheckpointReader(tmp_path).names() == names
    for variable in variables:
        variable.assign(0)
    assert eg.restore(tmp_path, state) == {"step": 7}
    for index, variable in enumerate(variables):
        assert_equals(variable, M + index)
    assert_equals(total(), before)


def test_a_list_of_numbers_or_arrays_is_one_tensor_and_a_ragged_list_of_tensors_is_several(tmp_path):
    eg.save(tmp_path, {"numbers": [[1, 2]], "arrays": (M, M), "tensors": [xp.ones(1), xp.ones(2)]})
    shapes = {name: tensor.shape for name, tensor in eg.load(tmp_path).items()}
    assert shapes == {"numbers": (1, 2), "arrays": (2, 2, 2), "tensors/0": (1,), "tensors/1": (2,)}


def test_a_dict_value_that_numpy_can_convert_is_saved_as_one_tensor(ctx, tmp_path):
    class ArrayLike(Stateful):
        def __array__(self, dtype=None, copy=None):
            return M

    tensor, variable = xp.asarray(M, device=W0), eg.Variable(xp.asarray(M + 1, device=W1))
    values = {
        "list": [tensor, variable],
        "named": Pair(tensor, variable),
        "nested": [[tensor], (variable,)],
        "mixed": [tensor, M.astype(int), M.tolist()],
        "scalars": [xp.asarray(1), 2.5],
        "single": [eg.ParallelDevice([W0]).pack([tensor])],
        "array_like": ArrayLike({"x": 1}),
    }
    eg.save(tmp_path, values | {"deeper": {"list": [tensor]}, "ragged": [[tensor], [tensor, tensor]]})
    loaded = eg.load(tmp_path)
    assert loaded.keys() == {*values, "deeper/list/0", "ragged/0/0", "ragged/1/0", "ragged/1/1"}
    for name, value in values.items():
        np.testing.assert_array_equal(loaded[name].numpy(), np.array(value), strict=True)


def test_a_stacked_list_is_restored_in_place_and_its_mismatches_are_listed(ctx, tmp_path):
    arrays = [M, M + 1, M.astype(np.int32) + 2, M + 3j, np.float32(4), np.float32(5)]
    variables = [eg.Variable(xp.asarray(array, device=[W0, W1][index % 2])) for index, array in enumerate(arrays)]
    state = {"grid": [variables[:2], tuple(variables[2:4])], "scalars": variables[4:]}
    eg.save(tmp_path, state)
    for variable in variables:
        variable.assign(0)
    with pytest.raises(errors.InvalidArgumentError, match=r"(?s)'grid' is .* stacked list.*'scalars' is .* stacked"):
        eg.restore(tmp_path, {"grid": variables[:2], "scalars": variables[5:]})
    with pytest.raises(errors.InvalidArgumentError, match="'scalars' contains a float"):
        eg.restore(tmp_path, state | {"scalars": [variables[4], 1.0]})
    assert not any(variable.numpy().any() for variable in variables)
    eg.restore(tmp_path, state)
    for variable, array in zip(variables, arrays, strict=True):
        np.testing.assert_array_equal(variable.numpy(), array, strict=True)


def test_a_list_restores_whether_or_not_it_was_stacked(ctx, tmp_path):
    replicas, plain = eg.ParallelDevice([W0, W1]), [eg.Variable(TABLE), eg.Variable(TABLE + 1)]
    with eg.device(replicas):
        mirrored = eg.Variable(0 * TABLE)
    distributed = [mirrored, eg.ShardedVariable(0 * TABLE, [W0, W1])]
    eg.save(tmp_path, {"list": plain})
    eg.restore(tmp_path, {"list": distributed})
    eg.save(tmp_path, {"list": distributed, "mirrored": [mirrored]})
    assert eg.CheckpointReader(tmp_path).names() == ["list/0", "list/1", "mirrored/0"]
    eg.restore(tmp_path, {"list": plain[::-1]}, allow_unused=True)
    assert_equals(plain[0], TABLE + 1)
    assert_equals(plain[1], TABLE)


def test_every_mismatch_is_listed_and_nothing_changes(tmp_path):
    eg.save(tmp_path, {"good": M, "shape": M, "dtype": M, "extra": M})
    good = eg.Variable(0 * M)
    state = {"good": good, "shape": eg.Variable(M[0]), "dtype": eg.Variable(M.astype(int)), "new": eg.Variable(1)}
    with pytest.raises(errors.InvalidArgumentError, match=r"(?s)'shape'.*'dtype'.*'new'.*'extra'.*allow_unused"):
        eg.restore(tmp_path, state)
    with pytest.raises(errors.InvalidArgumentError, match="'extra' is a Tensor"):
        eg.restore(tmp_path, {"good": good, "extra": xp.asarray(M)}, allow_unused=True)
    with pytest.raises(errors.InvalidArgumentError, match="There are 14 more differences"):
        eg.restore(tmp_path, [good] * 60)
    with pytest.raises(errors.FailedPreconditionError, match="cannot restore"):
        eg.function(lambda: eg.restore(tmp_path, state))()
    assert_equals(good, 0 * M)
    eg.restore(tmp_path, {"good": good}, allow_unused=True)
    assert_equals(good, M)


def test_a_damaged_checkpoint_or_a_destroyed_variable_changes_nothing(ctx, tmp_path):
    state = [eg.Variable(xp.asarray(M, device=task)) for task in (W0, W1)]
    eg.save(tmp_path, state)
    state[0].assign(0)
    path = next(tmp_path.glob("shard-*-1.safetensors"))
    good = path.read_bytes()
    path.write_bytes(good[:-1] + b"\1")
    with pytest.raises(errors.DataLossError, match=path.name):
        eg.restore(tmp_path, state)
    path.write_bytes(good)
    state[1].destroy()
    with pytest.raises(errors.NotFoundError, match="destroyed"):
        eg.restore(tmp_path, state)
    assert_equals(state[0], 0 * M)
    ctx.sync()


def test_ambiguous_and_circular_structures_are_refused(ctx, tmp_path):
    circular, table = {}, eg.ShardedVariable(M, [W0])
    circular["self"] = [circular]
    for structure, message in [
        ({"a/b": M, "a": {"b": M}}, "both have the name 'a/b'"),
        ({"t": table, "t[0:2]": M}, "both have the name"),
        (circular, "contains itself"),
        (table, "Put it in a dict"),
        ({"a": {"b": "text"}}, "'a/b' cannot be saved"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=message):
            eg.save(tmp_path, structure)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("saved_on", [None, [W0], [W0, W1, W1]])
def test_a_table_restores_onto_any_number_of_shards(ctx, tmp_path, saved_on):
    eg.save(tmp_path, {"table": eg.ShardedVariable(TABLE, saved_on) if saved_on else TABLE})
    assert_equals(eg.load(tmp_path)["table"], TABLE)
    tables = [eg.ShardedVariable(0 * TABLE, [W2, W1, W0, W2][:count]) for count in (1, 2, 3, 4)]
    for table in (*tables, eg.Variable(0 * TABLE)):
        eg.restore(tmp_path, {"table": table})
        assert_equals(table, TABLE)


def test_a_sharded_variable_restores_from_a_safetensors_file(ctx, tmp_path):
    eg.save(tmp_path, {"table": TABLE})
    table = eg.ShardedVariable(0 * TABLE, [W0, W1, W2])
    eg.restore(next(tmp_path.glob("*.safetensors")), {"table": table})
    assert_equals(table, TABLE)


def test_a_large_shard_is_stored_in_blocks_that_bypass_the_client(ctx, tmp_path):
    def numbered(rows):
        return xp.arange(rows.start, rows.stop, dtype=xp.uint8)[:, None] + xp.zeros(1 << 20, dtype=xp.uint8)

    eg.save(tmp_path, {"table": eg.ShardedVariable(numbered, [W0], rows=18)})
    index = json.loads((tmp_path / "eagerly.index.json").read_text())
    assert (index["version"], index["joined"]) == (1, {"table": ["table[0:16]", "table[16:18]"]})
    table = eg.ShardedVariable(lambda rows: numbered(rows) * 0, [W1, W2], rows=18)
    eg.restore(tmp_path, {"table": table})
    assert [int(row) for shard in table.shards for row in shard[:, -1].numpy()] == list(range(18))
    assert all(stats.bytes_sent + stats.bytes_received < 10_000 for stats in ctx.stats().values())


def test_a_mirrored_variable_is_saved_once_and_restored_to_every_component(ctx, tmp_path):
    with eg.device(eg.ParallelDevice([W0, W1])):
        eg.save(tmp_path, {"weights": eg.Variable(M)})
    assert_equals(eg.load(tmp_path)["weights"], M)
    replicas = eg.ParallelDevice([W0, W1, W2])
    with eg.device(replicas):
        weights = eg.Variable(0 * M)
        eg.restore(tmp_path, {"weights": weights})
    for component in replicas.unpack(weights):
        assert_equals(component, M)


def test_a_variable_on_a_custom_device_that_is_not_mirrored_is_refused(tmp_path, keep):
    custom = keep(contextlib.closing(eg.CustomDevice("/job:localhost/replica:0/task:0/device:UNMIRRORED:0")))
    with eg.device(custom):
        wrapped = eg.Variable(M)
    ragged = eg.ParallelDevice([LOCAL, LOCAL]).pack([eg.Variable([1]), eg.Variable([1, 2])])
    for variable, action in itertools.product([wrapped, ragged], [eg.save, eg.restore]):
        with pytest.raises(errors.InvalidArgumentError, match="'v' is on a custom device"):
            action(tmp_path, {"v": variable})


def test_variables_of_a_closed_context_are_created_in_the_current_one(cluster, tmp_path):
    with eg.connect(cluster):
        state = {"plain": eg.Variable(xp.asarray(M, device=W1)), "stacked": [eg.Variable(xp.asarray(M, device=W1))]}
        eg.save(tmp_path, state)
    with eg.connect(cluster):
        eg.restore(tmp_path, state)
        assert_equals(state["plain"], M)
        assert_equals(state["stacked"][0], M)


def test_variables_that_were_lost_with_a_task_are_created_again(tmp_path):
    with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster, keep_alive=0.5) as ctx:
        replicas = eg.ParallelDevice([W1, W0])
        with eg.device(replicas):
            mirrored = eg.Variable(M)
        with eg.device(W1):
            plain, named = eg.Variable(M), eg.Variable(M, name="named")
        survivor, table = eg.Variable(xp.asarray(M, device=W0)), eg.ShardedVariable(TABLE, [W0, W1])
        state = [mirrored, plain, named, survivor, table]

        @eg.function
        def step(ids):
            mirrored.assign_add(1)
            survivor.assign_add(plain + named + table[ids])

        eg.save(tmp_path / "all", state)
        step(np.array([0, 9]))
        ctx.sync()
        after_one_step = survivor.numpy()

        cluster.kill(W1)
        with pytest.raises(errors.UnavailableError, match=W1):
            eg.restore(tmp_path / "all", state)
        assert_equals(survivor, after_one_step)
        eg.save(tmp_path / "mirrored", [mirrored])
        assert_equals(eg.load(tmp_path / "mirrored")["0"], M + 1)

        cluster.restart(W1)
        eg.restore(tmp_path / "all", state)
        step(np.array([0, 9]))
        ctx.sync()
        assert plain.device == cpu(W1)
        assert_equals(survivor, after_one_step)
        assert_equals(eg.Variable.open("named", W1), M)
        for component in replicas.unpack(mirrored):
            assert_equals(component, M + 1)
