"""The optimisers compute the values that torch's do, on both backends."""

import numpy as np
import pytest
import torch

import eagerly as eg
from eagerly import xp
from tests.support.arrays import W0, cluster_of

STEPS = 20


@pytest.fixture(params=["numpy", "torch"], autouse=True)
def on_each_backend(request, serve):
    with eg.connect(cluster_of(serve(backend=request.param))), eg.device(W0):
        yield


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 2e-6)])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("Adagrad", {}),
        ("Adagrad", {"eps": 0.1}),
        ("Adam", {}),
        ("Adam", {"betas": (0.5, 0.9), "eps": 0.1}),
        ("AdamW", {}),
        ("AdamW", {"weight_decay": 0.3}),
    ],
)
def test_dense_updates_with_a_schedule_match_torch(name, settings, dtype, tolerance):
    random = np.random.default_rng(0)
    initial = random.normal(size=(4, 3)).astype(dtype)
    variable, parameter, rate = eg.Variable(initial), torch.tensor(initial), eg.Variable(0.0)
    step = eg.function(getattr(eg.optimizers, name)(variable, rate, **settings).apply)
    reference = getattr(torch.optim, name)([parameter], **settings)
    for count in range(1, STEPS):
        gradient = random.normal(size=initial.shape).astype(dtype)
        rate.assign(0.1 / count)
        step(gradient)
        reference.param_groups[0]["lr"], parameter.grad = 0.1 / count, torch.tensor(gradient)
        reference.step()
    np.testing.assert_allclose(variable.numpy(), parameter.numpy(), rtol=0, atol=tolerance, strict=True)


# SparseAdam adds eps before its bias correction and Adam after it, so the comparison uses a negligible eps.
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("name", "torch_name", "settings"),
    [("SGD", "SGD", {}), ("Adagrad", "Adagrad", {}), ("Adam", "SparseAdam", {"eps": 1e-20})],
)
def test_sparse_updates_with_repeated_rows_match_torch(name, torch_name, settings):
    random = np.random.default_rng(0)
    initial = random.normal(size=(10, 3))
    table, parameter = eg.Variable(initial), torch.tensor(initial, requires_grad=True)
    optimizer = getattr(eg.optimizers, name)(table, 0.1, **settings)
    reference = getattr(torch.optim, torch_name)([parameter], lr=0.1, **settings)
    for ids in random.integers(10, size=(STEPS, 6)):
        with eg.GradientTape() as tape:
            loss = xp.sum(xp.sin(table[ids]))
        optimizer.apply(tape.gradient(loss, table))
        reference.zero_grad()
        torch.nn.functional.embedding(torch.tensor(ids), parameter, sparse=True).sin().sum().backward()
        reference.step()
    np.testing.assert_allclose(table.numpy(), parameter.detach().numpy(), rtol=0, atol=1e-10)
