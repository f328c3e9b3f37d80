"""The engine overwrites a buffer only when nothing else refers to it."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eagerly as eg
from eagerly import xp
from tests.support.arrays import W0, W1, assert_equals

LENGTH = 1 << 15


def address(tensor):
    return int(eg.call(lambda array: array.ctypes.data, tensor))


def test_an_addition_overwrites_a_released_input_but_never_a_referenced_one(either_mode):
    @eg.function
    def add_twice(x):
        y = x + 1
        return buffer_address(y), y + 1

    buffer_address = eg.op(lambda y: y.ctypes.data, shape=lambda _: (), dtype=xp.int64)
    held = xp.ones(LENGTH)
    where_first, second = add_twice(held)
    assert address(second) == int(where_first) != address(held)
    assert_equals(held, np.ones(LENGTH))


def test_a_variable_is_updated_by_index_in_place_unless_a_read_is_held(either_mode):
    with eg.device(W0):
        variable = eg.Variable(xp.zeros((LENGTH, 2)))
        before = address(variable)
        variable[xp.asarray([1, 3])] = 5
        variable[xp.asarray(0), 1] = 6
        variable += 1
        assert address(variable) == before
        held = variable.read()
        variable[0] = 0
    assert_equals(held[:2], [[1.0, 7.0], [6.0, 6.0]])
    assert_equals(variable[:2], [[0.0, 0.0], [6.0, 6.0]])


STEPS = {
    "scale": lambda namespace, pool, x: pool.append(pool.pop(x) * 2),
    "add": lambda namespace, pool, x: pool[x].__iadd__(pool[0]),
    "write": lambda namespace, pool, x: pool[x].__setitem__(slice(x, None, 2), -x),
    "reshape": lambda namespace, pool, x: pool.append(namespace.reshape(pool[x], -1, copy=True)),
    "copy": lambda namespace, pool, x: pool.append(copy.copy(pool[x])),
    "move": lambda namespace, pool, x: pool.append(pool[x].copy() if namespace is np else pool[x].to_device(W1)),
    "drop": lambda namespace, pool, x: len(pool) > 1 and pool.pop(x),
}


@pytest.mark.parametrize("make", [xp.asarray, eg.Variable])
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9)), max_size=15))
def test_buffer_reuse_never_changes_a_programs_results(ctx, make, steps):
    arrays = [np.arange(LENGTH, dtype=float)]
    with eg.device(W0):
        tensors = [make(arrays[0])]
    for name, index in steps:
        for namespace, pool in [(np, arrays), (xp, tensors)]:
            STEPS[name](namespace, pool, index % len(pool))
    for tensor, array in zip(tensors, arrays, strict=True):
        assert_equals(tensor, array)
