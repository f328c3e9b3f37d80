"""Behaviour that is specific to the torch backend. `pytest tests/ops --backend torch` runs the op tests on it."""

import numpy as np
import pytest
import torch

import eagerly as eg
from eagerly import xp
from tests.support.arrays import W0, M, assert_equals, cluster_of


def test_torch_runs_the_ops_that_it_has_and_numpy_runs_the_rest(serve, caplog):
    caplog.set_level("DEBUG", "eagerly.worker")
    with eg.connect(cluster_of(serve(backend="torch", memory_limit="1MB"))) as ctx, eg.device(W0):
        assert any("GPU" in device for device in ctx.devices()) == torch.cuda.is_available()
        x = eg.Variable(M)
        x[0] = 1
        assert float(xp.sum(eg.nn.softmax(xp.exp(x @ x.T)[:, :1]))) == 2
        assert "NumPy computes" not in caplog.text
        assert_equals(x[::-1], np.float32([[3, 4], [1, 1]]))
        assert "NumPy computes getitem" in caplog.text
        with pytest.raises(MemoryError):
            xp.ones(1 << 20).numpy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_dlpack_shares_memory_with_torch(dtype):
    torch_tensor = torch.ones((2, 3), dtype=dtype).T
    tensor = xp.from_dlpack(torch_tensor)
    torch_tensor[0] = 5
    assert float(xp.sum(tensor)) == 14
    back = torch.from_dlpack(tensor)
    assert (back.dtype, back.data_ptr()) == (dtype, torch_tensor.data_ptr())
