"""Tensors larger than 2 GB, which is the limit of a protobuf message and of a signed 32-bit length."""

import numpy as np

import eagerly as eg
from eagerly import xp
from tests.support.arrays import W0, W1

SIZE = (1 << 31) + 12_345


def pattern():
    return np.resize(np.arange(251, dtype=np.uint8), SIZE)


def test_a_large_tensor_is_uploaded_copied_between_workers_and_fetched(ctx):
    fetched = xp.asarray(pattern(), device=W0).to_device(W1).numpy()
    assert np.array_equal(fetched, pattern())


def test_a_function_captures_a_large_constant(ctx):
    @eg.function
    def last():
        with eg.device(W0):
            constant = xp.asarray(pattern())
        with eg.device(W1):
            return constant[-1]

    assert int(last()) == (SIZE - 1) % 251
