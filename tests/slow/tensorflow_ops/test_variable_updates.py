"""Variables are updated, and read in part, as in TensorFlow. A value that was read earlier never changes."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context, execute

from tests.slow.tensorflow_ops.comparing import OURS, THEIRS, Stored, as_array, assert_same, compare, raises

SCATTERS = [f"ResourceScatter{name}" for name in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max")]
ND_SCATTERS = [f"ResourceScatterNd{name}" for name in ("Update", "Add", "Sub", "Min", "Max")]
TESTED = [
    *SCATTERS,
    *ND_SCATTERS,
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    "DestroyResourceOp",
    "ResourceGather",
    "ResourceGatherNd",
    "ResourceStridedSliceAssign",
    "VarHandleOp",
    "VarIsInitializedOp",
    "VariableShape",
    "_ReadVariablesOp",
    "_VarHandlesOp",
]


@pytest.fixture
def draw():
    """Return a function that makes arrays of small integers other than 0, which every dtype holds exactly."""
    generator = np.random.default_rng(0)
    return lambda shape, dtype="float32": np.asarray(generator.choice([-9, -4, -2, 1, 3, 8], shape)).astype(dtype)


def compare_in_function(function, value):
    """Compare a traced function of a variable, and the variable's value afterwards.

    The client takes a remote variable for a scalar when it checks the shapes of a single op that indexes several axes,
    and refuses the op. It does so with TensorFlow's own tasks too, but not within a function.
    """
    outcomes = []
    for device in (OURS, THEIRS):
        with tf.device(device):
            variable = tf.Variable(value)
            outcomes.append([*tf.function(function, autograph=False)(variable), variable.value()])
    for ours, theirs in zip(*outcomes, strict=True):
        assert_same(as_array(ours), as_array(theirs))


@pytest.mark.parametrize("op", ["AssignAddVariableOp", "AssignSubVariableOp"])
def test_adding_and_subtracting(op, draw):
    for shape, dtype in [((), "int64"), ((2, 3), "bfloat16"), ((0, 2), "float64"), ((300, 300), "float32")]:
        assert compare(op, resource=Stored(draw(shape, dtype)), value=draw(shape, dtype))
    assert not compare(op, resource=Stored(draw((2, 3))), value=draw(3))


def test_gathering(draw):
    table = Stored(draw((3, 4, 2)))
    for indices, batch_dims in [(2, 0), ([[2, 0], [2, 2]], 0), ([], 0), ([3, 0, 1], 1), ([[[3, 1]] * 2] * 3, 1)]:
        indices = np.array(indices, "int64")
        assert compare("ResourceGather", resource=table, indices=indices, dtype=tf.float32, batch_dims=batch_dims)
    for indices in ([3], [-1]):
        assert not compare("ResourceGather", resource=table, indices=indices, dtype=tf.float32)
    assert compare("ResourceGather", resource=Stored([b"a", b"bc"]), indices=1, dtype=tf.string)


def test_gathering_by_several_axes(draw):
    all_indices = [[1, 2, 0], [[2], [0]], [[[1, 3]], [[2, 0]]], np.zeros((0, 2), "int32")]
    compare_in_function(lambda table: [table.gather_nd(indices) for indices in all_indices], draw((3, 4, 2)))


@pytest.mark.parametrize("op", SCATTERS)
def test_scattering(op, draw):
    cases = [((4, 3), [3, 1, 3, 3]), ((4,), [[0, 2], [2, 1]]), ((4, 2, 2), 1), ((4, 3), [])]
    for (shape, rows), dtype in zip(
        cases * 2, ["float32", "float64", "float16", "float32", *["int32"] * 4], strict=True
    ):
        rows, table = np.array(rows, "int32"), Stored(draw(shape, dtype) * 5)
        assert compare(op, resource=table, indices=rows, updates=draw(rows.shape + shape[1:], dtype))
    assert compare(op, resource=Stored(draw((4, 3), "int64")), indices=[2, 0, 2], updates=np.int64(-2))
    for rows, updates in [([4], draw((1, 3))), ([-1], draw((1, 3)))]:
        assert not compare(op, resource=Stored(draw((4, 3))), indices=rows, updates=updates)


@pytest.mark.parametrize(
    ("op", "updates"), [("ResourceScatterAdd", [[1, 2]]), ("ResourceScatterDiv", [[1, 0, 1]])], ids=["narrow", "zero"]
)
def test_a_refused_scatter_changes_nothing(op, updates):
    """These are not compared, because TensorFlow does not check the width of a row, and may crash on a zero."""
    with tf.device(OURS):
        table = tf.Variable([[4, 5, 6]])
        with raises(tf.errors.InvalidArgumentError):
            getattr(tf.raw_ops, op)(resource=table.handle, indices=[0], updates=updates)
            context.async_wait()
        assert table.numpy().tolist() == [[4, 5, 6]]


@pytest.mark.parametrize("op", ND_SCATTERS)
def test_scattering_by_several_axes(op, draw):
    all_indices = [np.array([[1], [0], [1]]), np.array([[[2, 3]], [[0, 1]]]), np.zeros((0, 1), "int32")]
    cases = [(indices, draw(indices.shape[:-1] + (3, 4, 2)[indices.shape[-1] :])) for indices in all_indices]

    def scatter_each(table):
        for indices, updates in cases:
            getattr(tf.raw_ops, op)(ref=table.handle, indices=indices, updates=updates)
        return []

    compare_in_function(scatter_each, draw((3, 4, 2)))
    assert compare(op, ref=Stored(draw((3, 4), "int32")), indices=[[1, 1], [2, 0], [1, 1]], updates=draw(3, "int32"))
    assert not compare(op, ref=Stored(draw((3, 4))), indices=[[0, 4]], updates=draw(1))


def test_assigning_to_a_slice(draw):
    def assign(begin, end, strides, value, **masks):
        arguments = {"begin": begin, "end": end, "strides": strides, "value": value}
        return compare("ResourceStridedSliceAssign", ref=Stored(draw((3, 4))), **arguments, **masks)

    assert assign([0, 3], [2, 0], [1, -2], draw((2, 2)))
    assert assign([1], [2], [1], draw(()), shrink_axis_mask=1)
    assert assign([0, 0, 1], [0, 0, 0], [1, 1, 1], draw((3, 1, 3)), ellipsis_mask=1, new_axis_mask=2, end_mask=4)
    assert assign([2], [1], [1], draw((0, 4)))
    assert not assign([0], [2], [1], draw((3, 4)))


@pytest.mark.parametrize("device", [THEIRS, OURS])
def test_the_life_of_named_variables(device):
    with tf.device(device):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[2], shared_name="life")
        assert not tf.raw_ops.VarIsInitializedOp(resource=handle)
        tf.raw_ops.AssignVariableOp(resource=handle, value=[4, 5])
        assert tf.raw_ops.VarIsInitializedOp(resource=handle)

        names = ("containers", [""], "shared_names", ["life"], "N", 1, "dtypes", [3], "shapes", [[2]])
        handles = execute.execute(b"_VarHandlesOp", 1, [], names, context.context())
        values = execute.execute(
            b"_ReadVariablesOp", 2, [handle, *handles], ("N", 2, "dtypes", [3, 3]), context.context()
        )
        assert [value.numpy().tolist() for value in values] == [[4, 5], [4, 5]]

        tf.raw_ops.DestroyResourceOp(resource=handle)
        assert not tf.raw_ops.VarIsInitializedOp(resource=handle)
        with raises(tf.errors.FailedPreconditionError):
            tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int32).numpy()


def test_the_shape_of_a_variable(draw):
    assert compare("VariableShape", input=Stored(draw((2, 0))))
    assert compare("VariableShape", input=Stored(draw(())), out_type=tf.int64)


def test_an_update_changes_no_earlier_read_and_no_other_variable():
    updates = [
        lambda variable: variable.assign_add(tf.ones((2, 2))),
        lambda variable: variable.scatter_sub(tf.IndexedSlices([[1.0, 1.0]], [0])),
        lambda variable: variable.scatter_nd_update([[0, 1]], [9.0]),
        lambda variable: variable[0].assign([7.0, 7.0]),
        lambda variable: tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=0.5, delta=variable),
    ]
    reads = [
        tf.identity,
        tf.transpose,
        tf.Variable,
        lambda variable: variable[0],
        lambda variable: tf.gather(variable, 0),
    ]
    with tf.device(OURS):
        for update, read in itertools.product(updates, reads):
            variable = tf.Variable(tf.ones((2, 2)) + 1)
            earlier = read(variable)
            update(variable)
            assert (as_array(variable) != 2).any()
            assert (as_array(earlier) == 2).all()
