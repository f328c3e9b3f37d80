"""Compares functions that use tensor lists and optionals on our task with the same functions in TensorFlow itself."""

import numpy as np
import pytest
import tensorflow as tf

from tests.slow.tensorflow_ops.comparing import OURS, THEIRS, as_array, assert_same, compare, raises

ops = tf.raw_ops
X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)

TESTED = [
    "EmptyTensorList",
    "TensorListReserve",
    "TensorListLength",
    "TensorListElementShape",
    "TensorListResize",
    "TensorListPushBack",
    "TensorListPopBack",
    "TensorListGetItem",
    "TensorListSetItem",
    "TensorListStack",
    "TensorListGather",
    "TensorListConcatV2",
    "TensorListFromTensor",
    "TensorListScatter",
    "TensorListScatterV2",
    "TensorListScatterIntoExistingList",
    "TensorListSplit",
    "OptionalFromValue",
    "OptionalNone",
    "OptionalHasValue",
    "OptionalGetValue",
    "FakeParam",
]


def with_gradient(function):
    def differentiated(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
            loss = tf.reduce_sum(y * y)
        return y, tf.convert_to_tensor(tape.gradient(loss, x))

    differentiated.__name__ = function.__name__
    return differentiated


def repeat(count, body, value):
    return tf.while_loop(lambda step, _: step < count, lambda step, value: (step + 1, body(step, value)), (0, value))[1]


@with_gradient
def mapped(x):
    return tf.map_fn(lambda row: tf.tanh(row) * row[0], x)


@with_gradient
def branches_in_nested_loops(x):
    def inner(step, y):
        return tf.cond(step > 0, lambda: tf.tanh(y * x), lambda: y + x)

    return repeat(2, lambda step, y: repeat(step + 2, inner, y), x)


@with_gradient
def scattered_and_gathered(x):
    array = tf.TensorArray(tf.float32, 7).scatter([5, 0, 2, 3], x).write(1, x[0] * 2)
    return array.gather([0, 1, 4, 5]) + array.read(2) + array.read(6)


@with_gradient
def split_and_joined(x):
    array = tf.TensorArray(tf.float32, 3, infer_shape=False).split(x, [1, 0, 3])
    return array.concat() * array.read(0)


def joined_with_an_unset_item(x):
    items = ops.TensorListReserve(element_shape=[-1, 3], num_elements=2, element_dtype=tf.float32)
    items = ops.TensorListSetItem(input_handle=items, index=1, item=x)
    return ops.TensorListConcatV2(input_handle=items, element_shape=-1, leading_dims=[], element_dtype=tf.float32)


def growing(x):
    array = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    array = repeat(40, lambda step, array: array.write(step * 30, x[step % 4]), array)
    return array.stack(), array.size()


def strings(x):
    words = tf.gather(["a", "", "bc"], tf.argmax(x, 1))
    return tf.TensorArray(tf.string, 6).scatter([0, 1, 2, 4], words).stack()


def older_lists_are_unchanged(x):
    first = ops.TensorListScatter(tensor=x, indices=[0, 31, 32, 1024], element_shape=[-1])
    second = ops.TensorListSetItem(input_handle=first, index=31, item=x[0])
    cut = [ops.TensorListResize(input_handle=second, size=size) for size in (0, 31, 32, 33, 1024)]
    lists = [first, second, *(ops.TensorListResize(input_handle=each, size=1025) for each in cut)]
    lists += [ops.AddN(inputs=[first, second, lists[4]]), ops.ZerosLike(x=first)]
    stacked = [ops.TensorListStack(input_handle=each, element_shape=[3], element_dtype=tf.float32) for each in lists]
    return stacked, ops.TensorListElementShape(input_handle=first, shape_type=tf.int64)


def optionals(x):
    some, nothing = ops.OptionalFromValue(components=[x, x[0]]), ops.OptionalNone()
    total = ops.AddN(inputs=[some, some, ops.ZerosLike(x=some)])
    values = ops.OptionalGetValue(optional=total, output_types=[tf.float32] * 2, output_shapes=[[4, 3], [3]])
    return values, [ops.OptionalHasValue(optional=each) for each in (total, ops.AddN(inputs=[nothing, nothing]))]


def reading_past_the_end(x):
    return tf.TensorArray(tf.float32, 4).unstack(x).read(4)


def writing_past_the_end(x):
    return tf.TensorArray(tf.float32, 2).write(2, x).stack()


def stacking_different_shapes(x):
    return tf.TensorArray(tf.float32, 2, infer_shape=False).write(0, x).write(1, x[1:]).stack()


def joining_an_empty_list_of_scalars(x):
    # The shape is computed, because TensorFlow would refuse a constant one while it traces the function.
    shape = tf.where(x[0] > 100)[:, 0]
    items = ops.TensorListReserve(element_shape=shape, num_elements=0, element_dtype=tf.float32)
    return ops.TensorListConcatV2(input_handle=items, element_shape=-1, leading_dims=[], element_dtype=tf.float32)


def run(function, device):
    with tf.device(device):
        return [as_array(tensor) for tensor in tf.nest.flatten(function(tf.identity(X)))]


@pytest.mark.parametrize(
    "function",
    [
        mapped,
        branches_in_nested_loops,
        scattered_and_gathered,
        split_and_joined,
        joined_with_an_unset_item,
        growing,
        strings,
        older_lists_are_unchanged,
        optionals,
    ],
)
def test_a_function_agrees_with_tensorflow(function):
    traced = tf.function(function, autograph=False)
    for ours, theirs in zip(run(traced, OURS), run(traced, THEIRS), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    "function",
    [reading_past_the_end, writing_past_the_end, stacking_different_shapes, joining_an_empty_list_of_scalars],
)
@pytest.mark.parametrize("device", [OURS, THEIRS])
def test_misusing_a_list_is_an_error(function, device):
    with raises(tf.errors.InvalidArgumentError):
        run(tf.function(function, autograph=False), device)


def test_a_placeholder_for_the_other_branch_has_no_elements_on_unknown_axes():
    assert compare("FakeParam", dtype=tf.float32, shape=[None, 2])
