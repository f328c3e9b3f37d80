import gc
import weakref

import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from tests.ops.cases import EVERY
from tests.support.arrays import W0, M, assert_equals, cpu

writes_through_numpy = pytest.mark.skipif(
    not np.from_dlpack(np.zeros(1)).flags.writeable, reason="this NumPy makes all that it imports read-only"
)


class Exporter:
    """Wraps a tensor, so that `from_dlpack` treats it as an array of another library."""

    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__


@pytest.mark.parametrize(
    ("shape", "strides"),
    [((), ()), ((4,), (1,)), ((4, 3, 2), (6, 2, 1)), ((4, 1, 2), (2, 0, 1)), ((4, 0, 2), (0, 2, 0)), ((3, 2), (1, 5))],
)
def test_any_layout_round_trips_unchanged(shape, strides):
    array = np.lib.stride_tricks.as_strided(np.arange(24, dtype=np.float32), shape, [4 * stride for stride in strides])
    tensor = xp.from_dlpack(array)
    assert_equals(tensor, array)
    np.testing.assert_array_equal(np.from_dlpack(tensor), array, strict=True)


@pytest.mark.parametrize("name", EVERY)
def test_every_dtype_is_exported_and_imported(name):
    tensor = xp.asarray(M, dtype=getattr(xp, name))
    assert_equals(xp.from_dlpack(Exporter(tensor)), M.astype(tensor.dtype))


@writes_through_numpy
def test_an_export_shares_memory_only_with_its_tensor_and_its_views():
    tensor = xp.asarray(M)
    earlier, row = xp.reshape(tensor, -1), tensor[0]
    exported = np.from_dlpack(tensor)
    later, kept, traced = xp.reshape(tensor, -1), eg.Variable(tensor), eg.function(lambda x: x)(tensor)
    assert np.shares_memory(exported, np.from_dlpack(row))
    exported[0, 0] = 9
    assert float(tensor[0, 0]) == float(row[0]) == 9
    for other in (earlier, later, kept, traced):
        assert_equals(xp.reshape(other, (2, 2)), M)


def test_an_op_sees_shared_memory_as_it_was_when_it_was_issued(ctx):
    array = np.zeros(1 << 16)
    tensor, sums = xp.from_dlpack(array), []
    for step in range(20):
        array[:] = step
        sums += [xp.sum(tensor), xp.sum(tensor.to_device(W0))]
    assert [float(total) / array.size for total in sums] == [step // 2 for step in range(40)]


def test_the_engine_never_writes_into_shared_memory():
    imported, tensor = np.ones(1 << 17), xp.ones(1 << 17)
    exported = np.from_dlpack(tensor)
    for alias in (tensor, xp.from_dlpack(imported)):
        alias += 1
        assert float(alias[0]) == 2
    assert imported[0] == exported[0] == 1


def test_producer_and_consumer_keep_shared_memory_alive_while_they_use_it(ctx):
    array = np.arange(3.0)
    producer, tensor = weakref.ref(array), xp.from_dlpack(array)
    exported = np.from_dlpack(tensor)
    del array, tensor
    ctx.sync()
    assert producer() is not None
    assert exported.tolist() == [0, 1, 2]
    del exported
    ctx.sync()
    gc.collect()
    assert producer() is None


@writes_through_numpy
def test_what_cannot_be_shared_is_copied_if_the_consumer_allows(ctx):
    for tensor in (xp.asarray(M, device=W0), eg.Variable(M)):
        np.from_dlpack(tensor)[:] = 0
        np.testing.assert_array_equal(np.from_dlpack(tensor), M)
        with pytest.raises(BufferError, match="only as a copy"):
            np.from_dlpack(tensor, copy=False)
    assert xp.from_dlpack(M, device=W0).device == cpu(W0)
    with pytest.raises(BufferError):
        xp.from_dlpack(M, device=W0, copy=False)


@pytest.mark.parametrize("bad", [None, np.array(["text"]), np.zeros(2, np.longdouble)])
def test_what_dlpack_cannot_carry_is_an_invalid_argument(bad):
    with pytest.raises(eg.errors.InvalidArgumentError):
        xp.from_dlpack(bad)
