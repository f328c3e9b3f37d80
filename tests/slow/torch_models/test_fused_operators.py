"""The operators that are kept whole give torch's values and gradients."""

import torch

from tests.slow.torch_models.operators import check_operators, floats, in_groups, sample

SAMPLES = {
    "linear": [
        sample(floats(2, 3, 4), floats(5, 4), floats(5)),
        sample(floats(4, dtype=torch.float32), floats(5, 4, dtype=torch.float32)),
        sample(floats(3, 4), floats(4)),
    ],
}


@in_groups(SAMPLES)
def test_an_operator_agrees_with_torch(samples, clusters):
    check_operators(samples, clusters)
