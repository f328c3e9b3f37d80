"""The operators that are kept whole give torch's values and gradients."""

import torch

from tests.slow.torch_models.operators import booleans, check_operators, floats, in_groups, sample


def _heads(key_heads=4, dtype=torch.float64):
    """Return a query with 4 heads and 3 positions, and keys and values with 5 positions."""
    return floats(2, 4, 3, 8, dtype=dtype), *[floats(2, key_heads, 5, 8, dtype=dtype) for _ in range(2)]


_HIDES_A_ROW = torch.tensor([[True, False, True, True, False], [False] * 5, [True] * 5])
_SOFTMAX_SAMPLES = [
    sample(floats(2, 3, 4), 1, False),
    sample(floats(3, 4, low=-200, high=200, dtype=torch.float32), -1, False),
    sample(floats(), -1, False),
    sample(floats(3, 0), 1, False),
    sample(floats(0, 3), 1, False),
    sample(floats(3, 4, dtype=torch.float16), 0, False),
    sample(floats(3, 4, dtype=torch.bfloat16), 1, False),
]

SAMPLES = {
    "linear": [
        sample(floats(2, 3, 4), floats(5, 4), floats(5)),
        sample(floats(4, dtype=torch.float32), floats(5, 4, dtype=torch.float32)),
        sample(floats(3, 4), floats(4)),
        sample(floats(3, 4), floats(5, 4), floats(3, 1)),
        sample(floats(2, 0, 4), floats(5, 4), floats(5)),
        sample(*[floats(*shape, dtype=torch.bfloat16) for shape in [(2, 3, 4), (5, 4), (5,)]]),
    ],
    "scaled_dot_product_attention": [
        sample(*_heads()),
        sample(*_heads(dtype=torch.float32), booleans(2, 1, 1, 5), scale=0.3),
        sample(*_heads(), _HIDES_A_ROW),
        sample(*_heads(), floats(4, 3, 5).masked_fill(~_HIDES_A_ROW, -torch.inf)),
        sample(*_heads(), is_causal=True),
        sample(*_heads(key_heads=2), is_causal=True, enable_gqa=True),
        sample(*_heads(key_heads=1)),
        sample(*_heads(), dropout_p=1.0),
        sample(*_heads(dtype=torch.float16), floats(3, 5, dtype=torch.float32)),
        sample(*_heads(dtype=torch.bfloat16), is_causal=True),
        sample(floats(3, 4), floats(5, 4), floats(5, 2)),
    ],
    "native_layer_norm": [
        sample(floats(2, 3, 4), [4], floats(4), floats(4), 1e-5),
        sample(floats(2, 3, 4, dtype=torch.float32), [3, 4], None, None, 1e-12),
        sample(floats(3, 4), [3, 4], floats(3, 4), None, 0.1),
        sample(floats(0, 4), [4], None, floats(4), 1e-5),
        sample(floats(3, 8, dtype=torch.bfloat16), [8], *floats(2, 8, dtype=torch.bfloat16), 1e-5),
    ],
    "gelu": [
        sample(floats(3, 4)),
        sample(floats(3, 4, dtype=torch.float32), approximate="tanh"),
        sample(floats(dtype=torch.float32)),
        sample(floats(0, 2)),
        sample(floats(5, dtype=torch.float16)),
    ],
    "_softmax": _SOFTMAX_SAMPLES,
    "_log_softmax": _SOFTMAX_SAMPLES,
}


@in_groups(SAMPLES)
def test_an_operator_agrees_with_torch(samples, clusters):
    check_operators(samples, clusters)
