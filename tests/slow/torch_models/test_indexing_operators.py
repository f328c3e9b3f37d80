"""The operators that gather and scatter by indices and masks give torch's values and gradients."""

import pytest
import torch
from torch.nn import functional

import eagerly as eg
from eagerly import xp
from tests.slow.torch_models.operators import (
    assert_same,
    booleans,
    check_operators,
    floats,
    in_groups,
    integers,
    sample,
)

IDS = torch.tensor([2, 0, 2, 1, 2])
REPEATED = torch.tensor([[0, 2], [0, 0], [2, 0]])
DISTINCT = torch.tensor([[0, 2], [3, 1]])
WITH_ZEROS = torch.tensor([[0.0, 0.0], [2.0, 3.0], [2.0, 3.0]], dtype=torch.float64)
REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")

SAMPLES = {
    "scatter.reduce": [sample(floats(3, 4), 0, REPEATED, floats(3, 2), reduce="add").without_gradient()],
    "scatter.value_reduce": [sample(floats(3, 4), 0, REPEATED, 2.5, reduce="multiply").without_gradient()],
    "_unsafe_index_put": [sample(floats(3, 2), [IDS], floats(5, 2), True)],
    "repeat_interleave.Tensor": [sample(IDS, output_size=7)],
    "index.Tensor": [
        sample(floats(3, 4, 3), [REPEATED - 1, None, torch.tensor([1, -1])]),
        sample(floats(2, 3, 4), [None, booleans(3, 4)]),
    ],
    "_unsafe_index.Tensor": [sample(floats(2, 3), [None, IDS])],
    "index_select": [sample(floats(2, 3), -1, IDS.int()), sample(floats(3, 2), 0, torch.tensor(1))],
    "gather": [sample(floats(4, 3), -1, REPEATED), sample(floats(), 0, torch.tensor([0, 0]))],
    "masked_select": [sample(floats(2, 3), torch.tensor([True, False, True]))],
    "nonzero": [sample(booleans(3, 4)), sample(floats())],
    "repeat_interleave.self_Tensor": [sample(floats(5, 2), IDS, 0, output_size=7)],
    "isin.Tensor_Tensor": [sample(integers(3, 4), IDS, invert=True)],
    "_unique2": [sample(integers(3, 4), True, True, True), sample(IDS, True, False, True)],
    "one_hot": [sample(IDS, 4)],
    "cross_entropy_loss": [sample(floats(5, 3), IDS, floats(3, low=1), 1, 0).without_gradient()],
    "embedding": [sample(floats(4, 2), REPEATED), sample(floats(4, 2), IDS, 1, True), sample(floats(4, 2), IDS[0])],
    "embedding_dense_backward": [sample(floats(5, 2), IDS, 4, 1, True).without_gradient()],
    "select_scatter": [sample(floats(2, 3), floats(2), -1, -1)],
    "slice_scatter": [sample(floats(2, 5), floats(2, 2), 1, 1, 2**63 - 1, 2), sample(floats(2), floats(2))],
    "diagonal_scatter": [sample(floats(3, 2, 4), floats(2, 2), 1, -1, 0)],
    "index_put": [
        sample(floats(2, 4), [None, DISTINCT - 4], floats(2)),
        sample(floats(3, 2), [IDS], floats(5, 2), True),
        sample(floats(3, 4), [booleans(3, 4)], floats()),
    ],
    "put": [sample(floats(2, 2), IDS, floats(5), True)],
    "masked_scatter": [sample(floats(3, 4), booleans(4), floats(2, 6))],
    "scatter.src": [sample(floats(3, 4), -1, DISTINCT, floats(2, 2)), sample(floats(), 0, IDS[1], floats())],
    "scatter.value": [sample(floats(3, 4), 0, REPEATED, 2.5), sample(floats(3), 0, IDS[:0], 1)],
    "scatter_add": [sample(floats(3, 4), 0, REPEATED, floats(3, 2)), sample(integers(3), 0, IDS, integers(7))],
    "scatter_reduce.two": [
        *[sample(floats(3, 3), 0, REPEATED, floats(3, 2), name) for name in REDUCTIONS],
        *[sample(floats(3, 3), 0, REPEATED, WITH_ZEROS, name, include_self=False) for name in REDUCTIONS],
        *[sample(integers(4), 0, IDS, integers(5), name, include_self=False) for name in ("mean", "amax")],
    ],
    "index_reduce": [sample(floats(2, 4), 1, IDS, floats(2, 5), "amin", include_self=False)],
}


class Bags(torch.nn.Module):
    def forward(self, weight, ids, offsets, scales):
        return torch.cat(
            [
                functional.embedding_bag(ids, weight, offsets, mode="sum", per_sample_weights=scales),
                functional.embedding_bag(ids, weight, offsets, mode="mean", padding_idx=0),
                functional.embedding_bag(ids, weight, offsets, mode="max", include_last_offset=True),
            ]
        )


@in_groups(SAMPLES)
def test_an_operator_agrees_with_torch(samples, clusters):
    check_operators(samples, clusters)


def test_bags_of_embeddings_agree_with_torch(clusters):
    arguments = (floats(4, 3).requires_grad_(), IDS, torch.tensor([0, 3, 3, 5]), floats(5).requires_grad_())
    expected = Bags()(*arguments)
    expected.square().sum().backward()
    with eg.connect(clusters["numpy"]):
        model = eg.torch.convert(Bags(), arguments, devices="/job:worker/task:0")
        weight, ids, offsets, scales = (xp.asarray(argument.detach().numpy()) for argument in arguments)
        with eg.GradientTape() as tape:
            tape.watch([weight, scales])
            result = model(weight, ids, offsets, scales)
            loss = xp.sum(result * result)
        found = [result, *tape.gradient(loss, [weight, scales])]
        for ours, theirs in zip(found, [expected, arguments[0].grad, arguments[3].grad], strict=True):
            assert_same(ours, theirs)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_an_id_outside_the_embedding_is_an_error(backend, clusters):
    with eg.connect(clusters[backend]):
        model = eg.torch.convert(torch.nn.Embedding(3, 2), (IDS,), devices="/job:worker/task:0")
        for ids in (IDS - 1, IDS + 1, IDS + 2**32):
            with pytest.raises(eg.errors.OutOfRangeError):
                model(ids).numpy(timeout=60)
