"""The operators that create, reshape, slice, join and pad tensors give torch's values and gradients."""

import pytest
import torch

import eagerly as eg
from tests.slow.torch_models.operators import (
    assert_same,
    booleans,
    check_operators,
    floats,
    in_groups,
    integers,
    sample,
)

END = 2**63 - 1

SAMPLES = {
    "alias": [sample(floats(2))],
    "clone": [sample(floats(2, 3))],
    "copy": [sample(floats(2, 3), floats(3)).without_gradient(), sample(integers(2), floats())],
    "view": [sample(floats(2, 3), [-1, 2]), sample(floats(1), []), sample(floats(0, 2), [2, 0])],
    "_unsafe_view": [sample(floats(2, 3), [6])],
    "view.dtype": [sample(integers(2, 3), torch.int16), sample(floats(), torch.int64)],
    "permute": [sample(floats(2, 3, 4), [-1, 0, 1]), sample(floats(), [])],
    "expand": [sample(floats(3, 1), [2, -1, 4]), sample(floats(2), [1, 2]), sample(floats(1), [0])],
    "unsqueeze": [sample(floats(2, 3), -1), sample(floats(), 0)],
    "squeeze.dim": [sample(floats(2, 1), -1), sample(floats(2, 1), 0), sample(floats(), 0)],
    "squeeze.dims": [sample(floats(1, 2, 1), [0, 1, -1])],
    "select.int": [sample(floats(2, 3), -1, -2), sample(floats(3), 0, 1)],
    "slice.Tensor": [sample(floats(2, 5), -1, -4, END, 2), sample(floats(3), 0, 0, END), sample(floats(3), 0, 2, 1)],
    "split_with_sizes": [sample(floats(2, 5), [2, 0, 3], -1)],
    "cat": [
        sample([floats(0), floats(2, 3), floats(2, 1)], -1),
        sample([integers(2), floats(3, dtype=torch.float32), booleans(1)]),
        sample([floats(0, 2), floats(0, 3)], 1),
    ],
    "repeat": [sample(floats(2, 3), [2, 1, 2]), sample(floats(2), [1, 1]), sample(floats(2), [0])],
    "flip": [sample(floats(2, 3), [0, -1]), sample(floats(2), [])],
    "roll": [sample(floats(2, 3), [1, -4], [0, -1]), sample(floats(2, 3), [2])],
    "tril": [sample(floats(2, 3, 4), 1)],
    "triu": [sample(booleans(3, 4), -1)],
    "diagonal": [sample(floats(3, 2, 4), 1, -1, 0), sample(floats(2, 2), 5)],
    "constant_pad_nd": [sample(floats(2, 3, 4), [2, -1, -1, 1], 1.5), sample(integers(2), [1, 0], 2.5)],
    "reflection_pad1d": [sample(floats(2, 4), [3, -1])],
    "reflection_pad2d": [sample(floats(1, 3, 4), [1, 2, 2, 0])],
    "reflection_pad3d": [sample(floats(1, 2, 3, 3), [1, 2, 2, 0, 1, 1])],
    "replication_pad1d": [sample(floats(2, 4), [-1, 5])],
    "replication_pad2d": [sample(floats(1, 3, 4), [1, 2, 2, 0])],
    "replication_pad3d": [sample(floats(1, 2, 3, 3), [1, 2, 2, 0, 1, 1])],
    "as_strided": [sample(floats(3, 4), [2, 3], [2, 1], 3), sample(floats(3), [], [])],
    "as_strided_scatter": [sample(floats(3, 4), floats(3), [3], [5], 1).without_gradient()],
    "resize": [sample(floats(3, 4), [2, 2]).without_gradient()],
    "unfold": [sample(floats(7, 2), 0, 3, 2), sample(floats(), 0, 1, 1)],
    "full": [sample([2, 3], 1.5), sample([], True), sample([2], -1, dtype=torch.uint8)],
    "full_like": [sample(integers(2), 2.5), sample(floats(2), -torch.inf, dtype=torch.float16)],
    "fill.Scalar": [sample(floats(2), 3)],
    "fill.Tensor": [sample(floats(2, 3), floats())],
    "scalar_tensor": [sample(2), sample(torch.finfo(torch.float32).min)],
    "arange.start_step": [
        sample(5, -3, -2),
        sample(0, 1, 0.1),
        sample(0, 3, dtype=torch.float16),
        sample(2, 2),
        sample(-0.9, 2.1, 2.0, dtype=torch.int32),
    ],
    "tril_indices": [sample(3, 4, -1)],
    "triu_indices": [sample(3, 4, 1)],
}


class Applies(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@in_groups(SAMPLES)
def test_an_operator_agrees_with_torch(samples, clusters):
    check_operators(samples, clusters)


def test_strides_refer_to_the_layout_that_torch_would_use(clusters):
    def views(x):
        transposed = x.permute(2, 0, 1) * 2
        written = x[0].t().clone()
        written.as_strided((3,), (5,)).zero_()
        return transposed.as_strided((3, 2), (5, 1), 2), x[1].as_strided((2,), (3,), 13), written

    x = floats(2, 3, 4)
    with eg.connect(clusters["numpy"]):
        for ours, theirs in zip(eg.torch.convert(Applies(views), (x,))(x), views(x), strict=True):
            assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("view", "message"),
    [(lambda x: x[:, :2].as_strided((2,), (1,)), "gaps"), (lambda x: x[1].as_strided((2,), (1,), 0), "outside")],
)
def test_strides_that_can_reach_outside_a_view_are_refused(view, message, clusters):
    x = floats(3, 4)
    with eg.connect(clusters["numpy"]), pytest.raises(eg.errors.UnimplementedError, match=message):
        eg.torch.convert(Applies(view), (x,))(x)


def test_lengths_may_depend_on_data(clusters):
    def select(x):
        rows = x[x[:, 0] > 0]
        pairs = rows.view(-1, 2, 2).unsqueeze(1).expand(-1, 3, -1, -1)
        return pairs, rows[:, 1:], rows[-3::2], torch.cat([rows, x]), torch.full_like(rows, 2), *torch.where(x > 0)

    with eg.connect(clusters["numpy"]):
        model = eg.torch.convert(Applies(select), (floats(9, 4),))
        for x in (floats(9, 4), floats(9, 4, high=-1)):
            for ours, theirs in zip(model(x), select(x), strict=True):
                assert_same(ours, theirs)
