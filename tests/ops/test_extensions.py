"""`einsum`, `pad` and `split` agree with NumPy."""

import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import assert_equals

pytestmark = pytest.mark.usefixtures("on_a_worker")

X = np.arange(12.0).reshape(3, 4)

EXPRESSIONS = {
    "ij,jk->ik": [(2, 3), (3, 4)],
    "ba, aC": [(2, 3), (3, 4)],
    "ji": [(2, 3)],
    "ii": [(3, 3)],
    "ijii->ji": [(2, 3, 2, 2)],
    "ij->": [(2, 3)],
    "i,j": [(2,), (3,)],
    "i,i": [(3,), (3,)],
    ",i->i": [(), (3,)],
    "ij,ij->ji": [(2, 1), (2, 3)],
    "ij,jk": [(2, 1), (3, 2)],
    "ij,kl->ik": [(2, 3), (2, 2)],
    "bhqd,bkhd->bqhk": [(2, 3, 2, 4), (2, 5, 3, 4)],
    "...ij,...jk": [(2, 1, 2, 3), (4, 3, 2)],
    "i...,i...->...": [(2, 3), (2,)],
    "ab,cd,bc,d->a": [(2, 3), (4, 2), (3, 4), (2,)],
    "i,i,i->": [(3,), (3,), (3,)],
    "ij,jk->ki": [(2, 0), (0, 3)],
}


@pytest.mark.parametrize("subscripts", EXPRESSIONS)
def test_einsum_agrees_with_numpy(subscripts):
    random = np.random.default_rng(0)
    for dtype in ("float32", "int8", "bool"):
        operands = [random.integers(0, 4, shape).astype(dtype) for shape in EXPRESSIONS[subscripts]]
        assert_equals(xp.einsum(subscripts, *operands), np.einsum(subscripts, *operands))


def test_einsum_promotes_before_it_sums():
    assert_equals(xp.einsum("i,j->j", np.int8([100, 100]), np.float32([1])), np.float32([200]))
    halves = xp.ones((2, 2), dtype=xp.bfloat16)
    assert_equals(xp.einsum("ij,jk->i", halves, halves), np.full(2, 4, xp.bfloat16))


def test_einsum_avoids_a_huge_intermediate_result():
    vector = xp.ones(1_000_000)
    assert float(xp.einsum("i,j,i,j->", vector, vector, vector, vector)) == 1e12


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad_agrees_with_numpy(mode):
    for widths in (0, 1, (2, 0), [(0, 0), (5, 9)], [(1,), (2,)]):
        assert_equals(xp.pad(X, widths, mode), np.pad(X, widths, mode))


def test_pad_converts_its_constant_to_the_dtype():
    assert_equals(xp.pad(np.int8([1]), 1, constant_values=7), np.int8([7, 1, 7]))
    assert_equals(xp.pad(np.float32([]), (0, 1), constant_values=xp.asarray(-np.inf)), np.float32([-np.inf]))


@pytest.mark.parametrize("where", [1, 2, np.int64(4), [], [1, 3], (-1, 9), np.array([2]), range(1, 3)])
def test_split_agrees_with_numpy(where):
    for part, expected in zip(xp.split(X, where, axis=-1), np.split(X, where, axis=-1), strict=True):
        assert_equals(part, expected)


def test_no_result_is_a_view():
    x = xp.asarray(X)
    for result in (xp.split(x, 1)[0], xp.pad(x, 0, "edge"), xp.einsum("ij", x)):
        result[0] = -1
    assert_equals(x, X)


def test_a_trace_differentiates_them_without_knowing_the_number_of_rows():
    def gradient(x):
        rows = x[x[:, 0] > 0]
        with eg.GradientTape() as tape:
            tape.watch(rows)
            left, right = xp.split(xp.pad(xp.pad(rows, 1), [(0, 0), (1, 1)], "reflect"), 2, axis=1)
            total = xp.einsum("bi,bj->", left, right)
        return tape.gradient(total, rows)

    np.testing.assert_array_equal(eg.function(gradient)(xp.asarray(X)).numpy(), gradient(xp.asarray(X)).numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xp.einsum(X, [0, 1]), "must be a string"),
        (lambda: xp.einsum("i"), "from 1 to 32 operands"),
        (lambda: xp.einsum("ij,jk", X), "describes 2 operands"),
        (lambda: xp.einsum("i", X), "do not match"),
        (lambda: xp.einsum("ijk...", X), "do not match"),
        (lambda: xp.einsum("i1", X), "must consist of letters"),
        (lambda: xp.einsum("ij->k", X), "only letters of the operands"),
        (lambda: xp.einsum("ij->ii", X), "at most once"),
        (lambda: xp.einsum("i...->i", X), "must have '...'"),
        (lambda: xp.einsum("ij,jk", X, X), "'j' names axes of the lengths 4 and 3"),
        (lambda: xp.einsum("ii", X[:1]), "different lengths"),
        (lambda: xp.pad(X, -1), "negative"),
        (lambda: xp.pad(X, 0.5), "Give an integer"),
        (lambda: xp.pad(X, (1, 2, 3, 4)), "a pair for each of the 2 axes"),
        (lambda: xp.pad(X, 1, "mean"), "mode is 'mean'"),
        (lambda: xp.pad(X[:0], 1, "edge"), "is empty"),
        (lambda: xp.pad(X, 1, constant_values=X), "must be a scalar"),
        (lambda: xp.split(X, 2), "2 equal parts"),
        (lambda: xp.split(X, 0), "0 equal parts"),
        (lambda: eg.function(lambda x: xp.split(x[x > 0], 2))(xp.asarray(X)), "unknown in this trace"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(call, message):
    with pytest.raises(eg.errors.InvalidArgumentError, match=message):
        call()
