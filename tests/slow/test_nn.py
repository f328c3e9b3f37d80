"""Convolution, pooling, attention, `einsum`, `pad` and `split` give torch's values and gradients, on both backends."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import eagerly as eg
from eagerly import nn, xp
from tests.support.arrays import W0, assert_close, cluster_of

TRIALS = 40


@pytest.fixture(params=["numpy", "torch"], autouse=True)
def backend(request, serve):
    with eg.connect(cluster_of(serve(backend=request.param))), eg.device(W0):
        yield request.param


@pytest.fixture
def random():
    return np.random.default_rng(0)


def compare(ours, theirs, arrays, **options):
    """Assert that two functions give the same result, and the same gradients for unequal weights on that result."""
    peers, inputs = [torch.tensor(array, requires_grad=True) for array in arrays], list(map(xp.asarray, arrays))
    expected = theirs(*peers, **options)
    weights = np.cos(np.arange(expected.numel())).reshape(expected.shape).astype(arrays[0].dtype)
    with eg.GradientTape() as tape:
        tape.watch(inputs)
        result = ours(*inputs, **options)
        loss = xp.sum(result * weights)
    assert_close(result, expected.detach().numpy())
    gradients = torch.autograd.grad(expected, peers, torch.tensor(weights))
    for found, gradient in zip(tape.gradient(loss, inputs), gradients, strict=True):
        assert_close(found, gradient.numpy())


def per_axis(random, rank, low, high):
    return tuple(random.integers(low, np.add(high, 1), rank).tolist())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolution(rank, random):
    for trial in range(TRIALS):
        groups, inputs, outputs = per_axis(random, 3, 1, 3)
        size, stride, dilation = (per_axis(random, rank, 1, high) for high in (4, 3, 2))
        padding = per_axis(random, rank, 0, 3)
        spatial = np.maximum(np.multiply(size, dilation) - np.multiply(padding, 2), 1) + per_axis(random, rank, 0, 3)
        if trial % 4 == 0:
            stride, padding = 1, "same"
        shapes = [(2, groups * inputs, *spatial), (groups * outputs, inputs, *size), (groups * outputs,)]
        arrays = [random.normal(size=shape) for shape in shapes]
        theirs = getattr(functional, f"conv{rank}d")
        compare(nn.conv, theirs, arrays, stride=stride, padding=padding, dilation=dilation, groups=groups)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pooling_with_ties(rank, random):
    for trial in range(TRIALS):
        size, stride, dilation = (per_axis(random, rank, 1, high) for high in (4, 3, 2))
        x = random.integers(-2, 2, (2, 2, *np.multiply(size, dilation) + per_axis(random, rank, 0, 4))).astype(float)
        options = {
            "kernel_size": size,
            "stride": stride if trial % 5 else None,
            "padding": per_axis(random, rank, 0, np.floor_divide(size, 2)),
            "ceil_mode": trial % 2 == 0,
        }
        compare(nn.max_pool, getattr(functional, f"max_pool{rank}d"), [x], dilation=dilation, **options)
        options["stride"] = options["stride"] or size
        compare(nn.avg_pool, getattr(functional, f"avg_pool{rank}d"), [x], count_include_pad=trial % 4 < 2, **options)


def test_attention(random):
    theirs = functional.scaled_dot_product_attention
    query, key, value, bias = (
        random.normal(size=shape) for shape in [(2, 4, 3, 5), (2, 4, 6, 5), (2, 4, 6, 2), (4, 3, 6)]
    )
    for options in [{}, {"is_causal": True}, {"scale": 0.7}]:
        compare(nn.attention, theirs, [query, key, value], **options)
    compare(nn.attention, theirs, [query, key, value, bias])
    compare(nn.attention, theirs, [query, key[:, :2], value[:, :2]], enable_gqa=True, is_causal=True)
    mask = np.tri(3, 6, -1, dtype=bool)  # The first query may attend to no key.
    compare(lambda *xs: nn.attention(*xs, mask), lambda *xs: theirs(*xs, torch.tensor(mask)), [query, key, value])


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bhqd,bkhd->bqhk", [(2, 3, 2, 4), (2, 5, 3, 4)]),
        ("...ij,...jk", [(2, 1, 2, 3), (4, 3, 2)]),
        ("ij,jk", [(2, 1), (3, 2)]),
        ("iji,k,jl,l->ki", [(2, 3, 2), (4,), (3, 2), (2,)]),
        ("ij,kl->ik", [(2, 3), (2, 2)]),
    ],
)
def test_einsum(subscripts, shapes, random):
    arrays = [random.normal(size=shape) for shape in shapes]
    compare(lambda *xs: xp.einsum(subscripts, *xs), lambda *xs: torch.einsum(subscripts, *xs), arrays)


def test_pad_and_split(random):
    arrays, widths = [random.normal(size=(2, 4, 6))], [(0, 0), (3, 0), (1, 2)]
    for ours, theirs in {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}.items():
        compare(
            lambda x, mode=ours: xp.pad(x, widths, mode),
            lambda x, mode=theirs: functional.pad(x[None], (1, 2, 3, 0), mode)[0],
            arrays,
        )
    compare(lambda x: xp.multiply(*xp.split(x, 2, axis=-1)), lambda x: torch.mul(*x.chunk(2, -1)), arrays)


def test_a_float32_network_needs_no_fallback_to_numpy(random, caplog):
    def ours(x, weight):
        features = nn.avg_pool(nn.max_pool(nn.conv(xp.pad(x, [(0, 0)] * 2 + [(1, 1)] * 2), weight), 2), 2)
        return xp.einsum("nchw,mchw->nm", features, features)

    def theirs(x, weight):
        features = functional.avg_pool2d(functional.max_pool2d(functional.conv2d(x, weight, padding=1), 2), 2)
        return torch.einsum("nchw,mchw->nm", features, features)

    caplog.set_level("DEBUG", "eagerly.worker")
    compare(ours, theirs, [random.normal(0, 0.3, shape).astype(np.float32) for shape in [(3, 2, 8, 8), (4, 2, 3, 3)]])
    assert "NumPy computes" not in caplog.text


def test_dropout_drops_the_same_elements_as_the_local_task():
    with eg.device("/job:localhost"):
        expected = nn.dropout(xp.ones(100), seed=3).numpy()
    assert_close(nn.dropout(xp.ones(100), seed=3), expected)
