"""The operators whose values are random or unspecified give torch's shapes, dtypes and distributions."""

import numpy as np
import pytest
import torch

import eagerly as eg

COUNT = 2000


class Draws(torch.nn.Module):
    def forward(self, x, weights):
        return {
            "rand": torch.rand(COUNT, dtype=torch.float16),
            "rand_like": torch.rand_like(x),
            "uniform": x.clone().uniform_(-2, 3),
            "randn": torch.randn(COUNT),
            "randn_like": torch.randn_like(x),
            "normal_": x.clone().normal_(1, 3),
            "normal": torch.normal(x, 2.0),
            "normal of a size": torch.normal(1.0, 2.0, (COUNT,)),
            "randint": torch.randint(3, (COUNT,)),
            "randint from": torch.randint(-2, 2, (COUNT,), dtype=torch.int8),
            "randint_like": torch.randint_like(x, 3),
            "randint_like from": torch.randint_like(x, 1, 3),
            "randperm": torch.randperm(COUNT),
            "bernoulli": torch.bernoulli(x),
            "bernoulli_": x.clone().bernoulli_(0.8),
            "exponential": x.clone().exponential_(2),
            "multinomial": torch.multinomial(weights.expand(COUNT, -1), 2)[:, 1],
            "multinomial with replacement": torch.multinomial(torch.stack([weights.flip(0), weights]), COUNT, True)[1],
        }


class Empties(torch.nn.Module):
    def forward(self, x):
        return x.new_empty(0, 2), torch.empty_strided((2, 3), (1, 2)), torch.empty_like(x.t()), x.clone().resize_(7)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_each_call_draws_new_numbers_from_the_distribution_of_torch(backend, clusters):
    arguments = (torch.full((COUNT,), 0.25), torch.tensor([6.0, 0.0, 1.0, 3.0]))
    with eg.connect(clusters[backend]):
        model = eg.torch.convert(Draws(), arguments, devices="/job:worker/task:0")
        first, second = model(*arguments), model(*arguments)
        for name, expected in Draws()(*arguments).items():
            ours, theirs = first[name].numpy(timeout=60), expected.numpy()
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
            assert not np.array_equal(ours, second[name].numpy(timeout=60)), name
            # For equal distributions, the cumulative frequencies differ by this much less than once in 10**12 times.
            points = np.union1d(ours, theirs)
            below = [np.searchsorted(np.sort(drawn), points, side="right") / COUNT for drawn in (ours, theirs)]
            assert np.abs(below[0] - below[1]).max() < 0.12, name
        assert sorted(first["randperm"].numpy(timeout=60)) == list(range(COUNT))
        assert 1 not in first["multinomial"].numpy(timeout=60)


def test_empty_tensors_have_the_shapes_and_dtypes_of_torch(clusters):
    x = torch.zeros((2, 3), dtype=torch.int32)
    with eg.connect(clusters["numpy"]):
        for ours, theirs in zip(eg.torch.convert(Empties(), (x,))(x), Empties()(x), strict=True):
            assert (ours.numpy(timeout=60).dtype, ours.shape) == (theirs.numpy().dtype, theirs.shape)
