"""Dropout and attention. tests/slow/test_nn.py compares attention with torch."""

import numpy as np
import pytest

import eagerly as eg
from eagerly import nn, xp
from tests.support.arrays import assert_close, assert_equals

pytestmark = pytest.mark.usefixtures("on_a_worker")

QUERY, KEY, VALUE = (np.random.default_rng(0).normal(size=shape) for shape in [(4, 3, 5), (4, 6, 5), (4, 6, 2)])


def test_dropout_keeps_the_mean_and_its_gradient_uses_the_same_mask():
    x = xp.ones(20_000, dtype=xp.float32)
    with eg.GradientTape() as tape:
        tape.watch(x)
        dropped = nn.dropout(x, 0.75, seed=1)
    assert set(dropped.numpy().tolist()) == {0, 4}
    assert abs(float(xp.mean(dropped)) - 1) < 0.05
    assert_equals(tape.gradient(dropped, x), dropped.numpy())
    assert_equals(nn.dropout(x, 0.75, seed=xp.asarray(1)), dropped.numpy())


def test_dropout_without_a_seed_differs_at_each_use_in_a_trace_of_unknown_lengths():
    traced = eg.function(lambda x: [nn.dropout(x[x > 0]), nn.dropout(x[x > 0])])
    assert len({result.numpy().tobytes() for _ in range(2) for result in traced(xp.ones(200))}) == 4


def test_dropout_of_nothing_and_of_everything():
    assert_equals(nn.dropout(QUERY, 0), QUERY)
    assert_equals(nn.dropout(QUERY, training=False), QUERY)
    assert_equals(nn.dropout(QUERY, 1), np.zeros_like(QUERY))


def test_attention_agrees_with_its_formula():
    def expected(bias, scale=5**-0.5):
        weights = np.exp(QUERY @ KEY.mT * scale + bias)
        return weights / weights.sum(-1, keepdims=True) @ VALUE

    causal, bias = np.tri(3, 6, dtype=bool), np.arange(6.0)
    assert_close(nn.attention(QUERY, KEY, VALUE), expected(0))
    assert_close(nn.attention(QUERY, KEY, VALUE, bias, scale=0.3), expected(bias, 0.3))
    assert_close(nn.attention(QUERY, KEY, VALUE, causal), expected(np.where(causal, 0, -np.inf)))
    assert_close(nn.attention(QUERY, KEY, VALUE, bias, is_causal=True), expected(np.where(causal, bias, -np.inf)))
    assert_equals(nn.attention(QUERY, KEY, VALUE, dropout_p=1), np.zeros((4, 3, 2)))


@pytest.mark.parametrize(("is_causal", "scale"), [(False, 0.5), (True, 0.5), (True, -0.5), (True, 0)])
@pytest.mark.parametrize("mask_shape", [None, (), (700,), (2, 1, 800, 700)])
def test_attention_over_long_sequences_agrees_with_its_formula(is_causal, scale, mask_shape):
    random = np.random.default_rng(0)
    query, key, value = (random.normal(size=(2, 1, length, 4)) for length in (800, 700, 700))
    mask = None if mask_shape is None else random.normal(size=mask_shape)
    weights = np.exp(query @ key.mT * scale + (0 if mask is None else mask))
    weights = np.tril(weights) if is_causal else weights
    result = nn.attention(query, key, value, mask, is_causal=is_causal, scale=scale)
    assert_close(result, weights / weights.sum(-1, keepdims=True) @ value)


def test_attention_takes_empty_sequences_and_a_mask_with_the_axes_of_the_values():
    assert_equals(nn.attention(QUERY, KEY[:, :0], VALUE[:, :0]), np.zeros((4, 3, 2)))
    assert_equals(nn.attention(QUERY[:, :0], KEY, VALUE), np.zeros((4, 0, 2)))
    assert_close(
        nn.attention(QUERY[0, :1], KEY[0], VALUE, np.eye(4, 6, dtype=bool)[:, None]), VALUE[range(4), range(4), None]
    )


def test_grouped_queries_share_consecutive_heads():
    expected = nn.attention(QUERY, KEY[[0, 0, 1, 1]], VALUE[[0, 0, 1, 1]]).numpy()
    assert_close(nn.attention(QUERY, KEY[:2], VALUE[:2], enable_gqa=True), expected)


def test_a_fully_masked_query_gives_zeros_and_correct_gradients():
    def attend(query, key, value):
        return nn.attention(query, key, value, np.array([[False, False], [True, True]]))

    inputs = [xp.asarray(operand[0, :2, :2]) for operand in (QUERY, KEY, VALUE)]
    assert_equals(eg.function(attend)(*inputs)[0], np.zeros(2))
    eg.check_gradients(lambda *inputs: xp.sum(attend(*inputs) ** 2), inputs)


def test_half_precision_scores_do_not_overflow():
    large = np.full((2, 4), 300, np.float16)
    assert_equals(nn.attention(large, large, large), large)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.dropout(QUERY, 1.5), "from 0 to 1"),
        (lambda: nn.dropout(QUERY, "0.5"), "from 0 to 1"),
        (lambda: nn.dropout([1, 2]), "floating-point"),
        (lambda: nn.dropout(QUERY, seed=xp.asarray(0.5)), "A seed is made of integers"),
        (lambda: nn.attention(QUERY, VALUE, KEY), "attention takes the shapes"),
        (lambda: nn.attention(QUERY[0, 0], KEY, VALUE), "attention takes the shapes"),
        (lambda: nn.attention([[1]], [[1]], [[1]]), "floating-point"),
        (lambda: nn.attention(QUERY, KEY, VALUE, np.ones(6, int)), "boolean or floating-point"),
        (lambda: nn.attention(QUERY, KEY, VALUE, np.ones(5)), "does not broadcast"),
        (lambda: nn.attention(QUERY, KEY[:3], VALUE[:3], enable_gqa=True), "multiple of the 3 heads"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(call, message):
    with pytest.raises(eg.errors.InvalidArgumentError, match=message):
        call()
