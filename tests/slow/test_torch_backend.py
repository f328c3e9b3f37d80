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
        assert "NumPy computes gather" in caplog.text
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


def test_rows_are_updated_in_place_unless_an_earlier_read_is_in_use(serve, monkeypatch):
    copies, clone = [], torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda x, **options: copies.append(x.shape) or clone(x, **options))
    with eg.connect(cluster_of(serve(backend="torch"))), eg.device(W0):
        table = eg.Variable(np.zeros((10_000, 4)))
        for _ in range(5):
            table.scatter_add([1, 1, -1], 1)
            table[[2]] -= 1
        assert table[[1, 2, -1], 0].numpy().tolist() == [10, -5, 5]
        assert copies == [table.shape]  # The first write moves the table out of NumPy's memory.
        for read in (table.read, lambda: table[:5000], lambda: table.T.T):
            before, earlier = float(table[1, 0]), read()
            table.scatter_add(1, 1)
            assert (float(earlier[1, 0]), float(table[1, 0])) == (before, before + 1)
