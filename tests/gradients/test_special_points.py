"""Derivatives at zeros, ties, infinities and masked entries, against values that are worked out by hand."""

import numpy as np
import pytest

import eagerly as eg
from eagerly import nn, xp
from eagerly.xp import linalg

INF = np.inf


def gradient(fn):
    def differentiated(x):
        with eg.GradientTape() as tape:
            tape.watch(x)
            target = fn(x)
        return tape.gradient(target, x)

    return differentiated


def partial(fn, position):
    return lambda x: gradient(fn)(x)[position]


def power(x):
    return x[0] ** x[1]


def chained_logaddexp(x):
    return xp.logaddexp(xp.logaddexp(x[0], x[1]), x[2])


def norm(order):
    return lambda x: linalg.vector_norm(x, ord=order)


CASES = {
    "pow by the base, then the exponent": (partial(power, 0), [8.0, 0.0], [0, 0.125]),
    "pow by the exponent, then the base": (partial(power, 1), [8.0, 0.0], [0.125, np.log(8) ** 2]),
    "pow at the origin": (power, [0.0, 0.0], [0, 0]),
    "pow of infinity": (power, [INF, -1.0], [0, 0]),
    "pow with unsigned exponents": (lambda x: x ** np.uint8([0, 0, 2]), [0.0, 1e3, 3.0], [0, 0, 6]),
    "a polynomial, twice": (gradient(lambda x: x ** xp.asarray([0.0, 1.0, 2.0, 0.0])), [0.0, 0, 0, -2], [0, 0, 2, 0]),
    "asin at its ends": (xp.asin, np.float32([-1, 1]), [INF, INF]),
    "acos at its ends": (xp.acos, np.float32([-1, 1]), [-INF, -INF]),
    "atan2 at the origin": (lambda x: xp.atan2(x[0], x[1]), [0.0, 0.0], [0, 0]),
    "atan2 near the origin": (lambda x: xp.atan2(x[0], x[1]), np.float32([0, 1e-30]), [1e30, 0]),
    "atan2 at infinity": (lambda x: xp.atan2(x, INF), [1.0], [0]),
    "hypot at the origin, twice": (gradient(lambda x: xp.hypot(x, 0)), [0.0], [0]),
    "masked logaddexp": (chained_logaddexp, [-INF, -INF, -3.0], [0, 0, 1]),
    "masked logaddexp, twice": (partial(chained_logaddexp, 2), [-INF, -INF, -3.0], [0, 0, 0]),
    "logaddexp at a tie, twice": (partial(lambda x: xp.logaddexp(x[0], x[1]), 0), [2.0, 2.0], [0.25, -0.25]),
    "logaddexp at infinity": (chained_logaddexp, [INF, INF, 1.0], [0.5, 0.5, 0]),
    "gelu far from 0": (nn.gelu, [-INF, INF], [0, 1]),
    "approximate gelu in half precision": (lambda x: nn.gelu(x, approximate=True), np.float16([-2e3, 2e3]), [0, 1]),
    "a norm below order 1": (norm(0.5), [9.0, 0.0, -1.0], [4 / 3, 0, -4]),
    "a norm below order 1, twice": (partial(norm(0.5), 0), [1.0, 0.0, 1.0], [-0.5, 0, 0.5]),
    "a norm of negative order": (norm(-1), [0.0, 2.0], [0, 0]),
    "a norm of negative order with a masked entry, twice": (partial(norm(-1), 1), [INF, 2.0], [0, 0]),
    "the 2-norm at 0, twice": (gradient(norm(2)), [0.0, 0.0], [0, 0]),
    "std of a constant, twice": (partial(xp.std, 0), [3.0, 3.0], [0, 0]),
    "more ties than half precision can count": (lambda x: xp.max(x) * 1024, np.ones(2**17, np.float16), 2.0**-7),
    "cumulative_prod with infinity": (xp.cumulative_prod, [1.0, 2.0, INF], [INF, INF, 2]),
    "det of a singular matrix": (linalg.det, [[1.0, 2.0], [3.0, 6.0]], [[6, -3], [-2, 1]]),
    "det of a singular complex matrix": (linalg.det, [[1j, 2], [0, 0]], [[0, 0], [-2, -1j]]),
    "det of a mixed stack": (linalg.det, [[[0.0]], [[5.0]]], [[[1]], [[1]]]),
    "det of zeros, twice": (partial(linalg.det, (0, 1)), np.zeros((2, 2)), [[0, 0], [-1, 0]]),
    "cross_entropy by a probability of 0": (lambda x: nn.cross_entropy(xp.zeros(2), x), [0.0, 1.0], np.log(2)),
    "cross_entropy with a masked class": (lambda x: nn.cross_entropy(x, [0.0, 0, 1]), [-INF, 1, 1], [0, 0.5, -0.5]),
    "an op without a rule after stop_gradient": (
        lambda x: x * abs(xp.linalg.eigvals(eg.stop_gradient(x)[None])),
        [2.0],
        [2],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_derivative_has_the_right_value_eagerly_and_in_a_trace(name):
    fn, point, expected = CASES[name]
    for differentiated in (gradient(fn), eg.function(gradient(fn))):
        np.testing.assert_allclose(differentiated(xp.asarray(point)).numpy(), expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("rank", range(4))
def test_det_agrees_with_central_differences_to_the_second_order_at_any_rank(rank):
    random = np.random.default_rng(rank)
    matrix, weights = random.integers(1, 5, (4, 4)) * (np.arange(4) < rank) * 1.0, random.normal(size=(4, 4))
    eg.check_gradients(linalg.det, [matrix])
    eg.check_gradients(lambda x: gradient(linalg.det)(x) * weights, [matrix])
