import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import LOCAL, W0, cpu

pytestmark = pytest.mark.usefixtures("on_a_worker")


def ops_and_result(fn):
    graphs = []
    with eg.register_pass(graphs.append):
        result = eg.function(fn)()
    return [node.op for node in graphs[0].walk()], result


@pytest.mark.parametrize(
    "fn",
    [
        lambda: 1 / xp.sqrt(xp.full((), 3, dtype=xp.float32)) + xp.ones((2, 3), dtype=xp.float32),
        lambda: xp.astype(xp.full(2, 2.7), xp.int8) * 3 > 5,
        lambda: ~xp.zeros(2, dtype=xp.uint64),
        lambda: -xp.zeros(2),
        lambda: xp.ones(2, dtype=xp.complex64) * 2j,
    ],
)
def test_elementwise_ops_on_constants_become_one_constant(fn):
    ops, result = ops_and_result(fn)
    assert ops == ["full"]
    np.testing.assert_array_equal(result.numpy(), fn().numpy(), strict=True)
    assert result.numpy().tobytes() == fn().numpy().tobytes()


def test_an_op_that_fails_on_constants_still_fails_on_its_task():
    ops, result = ops_and_result(lambda: xp.full(2, 2) ** xp.full(2, -1))
    assert "pow" in ops
    with pytest.raises(eg.errors.EagerlyError, match="negative"):
        result.numpy()


def test_folding_does_not_move_an_op():
    with eg.device(LOCAL):
        _, result = ops_and_result(lambda: xp.ones(2, device=W0) + 1)
        assert result.device == (xp.ones(2, device=W0) + 1).device
    assert ops_and_result(lambda: xp.ones(2) + 1)[1].device == cpu(W0)
