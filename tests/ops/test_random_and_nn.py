import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import LOCAL, W0, assert_close, assert_equals, cpu

pytestmark = pytest.mark.usefixtures("on_a_worker")

DRAWS = {
    "uniform": lambda **options: eg.random.uniform((50, 2), -1, 3, **options),
    "normal": lambda **options: eg.random.normal((50, 2), 1, 3, dtype=xp.float32, **options),
    "integers": lambda **options: eg.random.integers(100, -1, 3, dtype=xp.int8, **options),
    "permutation": lambda **options: eg.random.permutation(100, **options),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_seed_gives_the_same_numbers_on_any_device_and_no_seed_gives_new_ones(draw):
    local, traced = draw(seed=7, device=LOCAL).numpy(), eg.function(draw)
    assert draw(seed=7).device == cpu(W0)
    assert_equals(draw(seed=7), local)
    assert_equals(traced(seed=xp.asarray(7)), local)
    assert not np.array_equal(traced(seed=xp.asarray(8)), local)
    assert not np.array_equal(traced(), traced())


def test_samples_follow_their_distribution():
    uniform, normal = eg.random.uniform(20_000, 2, 6, seed=0).numpy(), eg.random.normal(20_000, 1, 3, seed=0).numpy()
    np.testing.assert_allclose([uniform.min(), uniform.mean(), uniform.max()], [2, 4, 6], atol=0.05)
    np.testing.assert_allclose([normal.mean(), normal.std()], [1, 3], atol=0.1)
    assert xp.max(eg.random.uniform(20_000, seed=0, dtype=xp.bfloat16)) < 1
    assert set(eg.random.integers(200, -1, 2, seed=0).numpy()) == {-1, 0, 1}
    assert sorted(eg.random.permutation(xp.arange(5) * 2, seed=0).numpy()) == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: eg.random.uniform(2, 1, 1),
        lambda: eg.random.normal(2, dtype=xp.int8),
        lambda: eg.random.integers(2, 0, 300, dtype=xp.int8),
        lambda: eg.random.normal(2, seed=0.5),
    ],
)
def test_bad_sampling_arguments_are_refused_at_their_line(draw):
    with pytest.raises(eg.errors.InvalidArgumentError):
        draw()


def test_nn_functions_do_not_overflow():
    x = xp.asarray([-1e4, 0.0, 1e4], dtype=xp.float32)
    assert_close(eg.nn.sigmoid(x), np.float32([0, 0.5, 1]))
    assert_close(eg.nn.softmax(x), np.float32([0, 0, 1]))
    assert_close(eg.nn.log_softmax(x), np.float32([-2e4, -1e4, 0]))
    assert_close(eg.nn.gelu(x, approximate=True), np.float32([0, 0, 1e4]))


def test_cross_entropy_takes_classes_or_probabilities():
    logits = xp.log(xp.asarray([[0.25, 0.75, 0], [0.5, 0.25, 0.25]]))
    assert_close(eg.nn.cross_entropy(logits, [1, 0], reduction="none"), -np.log([0.75, 0.5]))
    assert_close(eg.nn.cross_entropy(logits, np.eye(3)[[1, 0]]), -np.log([0.75, 0.5]).mean())
    with pytest.raises(ValueError, match=r"integer labels of shape \(2,\)"):
        eg.nn.cross_entropy(logits, [0.5, 1])
    for label in (-100, 3):
        with pytest.raises(IndexError, match=rf"label {label} at position \[1\], but the logits have 3 classes"):
            eg.nn.cross_entropy(logits, [0, label]).numpy()
