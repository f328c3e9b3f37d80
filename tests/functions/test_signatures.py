"""`input_signature` and `TensorSpec`: one trace for all lengths."""

import collections
import pickle

import numpy as np
import pytest

import eagerly as eg
from eagerly import nn, xp
from tests.support.arrays import W0, W1

ROWS, VECTOR, SCALAR = (eg.TensorSpec(shape, xp.float64) for shape in [(None, 2), (None,), ()])


def counted(fn, *signature):
    """Return a traced function, and a list that gets one item for each trace."""
    traces = []
    return eg.function(lambda *args: traces.append(1) or fn(*args), input_signature=signature), traces


def random(*shape):
    return xp.asarray(np.random.default_rng(shape).normal(size=shape))


def assert_same(result, expected):
    assert result.shape == expected.shape
    np.testing.assert_allclose(result.numpy(), expected.numpy(), atol=1e-12, strict=True)


def gradient_of(fn):
    def gradient(x, *others):
        with eg.GradientTape() as tape:
            tape.watch(x)
            y = xp.sin(fn(x, *others)).sum()
        return tape.gradient(y, x)

    return gradient


EXPRESSIONS = [
    "x - x.mean(0)",
    "x @ x.T",
    "x.prod(-1)",
    "x[:, 1] * x[-1, 0]",
    "x[None, ..., ::-1]",
    "x[:, [1, 1, 0]]",
    "x[x[:, 0] > 0]",
    "x[:, xp.asarray([True, False])]",
    "x.reshape(-1).cumsum()",
    "(x @ x.T).ravel()",
    "xp.concat([x, xp.ones((3, 2)), x * x])",
    "xp.concat([x, x * x], axis=1)",
    "xp.concat([x, x[0]], axis=None)",
    "xp.stack([x, x]).max(1)",
    "xp.sort(x, axis=0)",
    "xp.einsum('ij,kj,k->i', x, x, x[:, 0])",
    "xp.pad(x, 1)",
    "nn.attention(x, x, x)",
    "nn.max_pool(nn.conv(x[:, None], xp.ones((2, 1, 2)), padding=1), 2)",
    "xp.linalg.slogdet(x[:, None] * x[..., None] + xp.eye(2)).logabsdet",
    "nn.cross_entropy(nn.layer_norm(x) * x, x.argmin(1))",
    "eg.cond(x.sum() > 0, lambda: x * x, lambda: -x)",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_one_trace_gives_the_eager_values_and_gradients_for_every_length(on_a_worker, expression):
    def fn(x):
        return eval(expression, {"x": x, "xp": xp, "nn": nn, "eg": eg})

    (forward, traces), (backward, backward_traces) = counted(fn, ROWS), counted(gradient_of(fn), ROWS)
    for x in random(1, 2), random(2, 2), random(7, 2):
        assert_same(forward(x), fn(x))
        assert_same(backward(x), expected := gradient_of(fn)(x))
        assert_same(gradient_of(forward)(x), expected)
    assert len(traces) == len(backward_traces) == 1


def test_all_lengths_share_one_registration_and_no_call_waits(ctx):
    @eg.function(input_signature=[ROWS])
    def shifted(x):
        with eg.device(W0):
            late = x[:, 0] + eg.keys.get("shift", (), xp.float64)
        with eg.device(W1):
            return eg.while_loop(lambda y: y.sum() < 0, lambda y: y * y, xp.concat([late, late]))

    results = [shifted(np.ones((length, 2))) for length in range(12)]  # These would never return if they waited.
    assert [result.shape for result in results] == [(2 * length,) for length in range(12)]
    assert ctx.cache_stats().functions["shifted"] == 2
    eg.keys.insert("shift", xp.asarray(2.0))
    assert results[2].tolist() == [3] * 4


def test_a_loop_may_change_an_unknown_length():
    grow, traces = counted(lambda x: eg.while_loop(lambda y: y.sum() < 10, lambda y: xp.concat([y, y]), x), VECTOR)
    assert [grow(xp.ones(length)).shape for length in (1, 3, 11)] == [(16,), (12,), (11,)]
    assert len(traces) == 1


def test_a_batch_of_unknown_length_is_not_moved_to_a_small_operand(ctx):
    weights, batch = xp.ones((2, 3)), xp.ones((100, 2), device=W0)
    assert counted(lambda x: x @ weights, ROWS)[0](batch).device == batch.device


def test_lengths_that_disagree_are_refused_before_anything_runs():
    calls = eg.Variable(0)
    add, _ = counted(lambda x, y: (calls.assign_add(1), x + y), VECTOR, VECTOR)
    with pytest.raises(ValueError, match=r"(?s)Cannot run add on the shapes \(3,\), \(4,\).*test_signatures.py"):
        add(xp.ones(3), xp.ones(4))
    assert calls.item() == 0


def test_a_branch_that_is_not_taken_need_not_fit():
    pick, _ = counted(lambda x, y: eg.cond(x[0] > 0, lambda: x, lambda: x + y), VECTOR, VECTOR)
    assert pick(xp.ones(3), xp.ones(4)).shape == (3,)
    assert pick(-xp.ones(1), xp.ones(4)).shape == (4,)


def test_a_training_step_with_an_embedding_is_traced_once(ctx):
    def train(traced):
        with eg.device(W0):
            table = eg.Variable(random(6, 3))
        optimizer = eg.optimizers.Adam([table], learning_rate=0.1)

        def step(ids, labels):
            with eg.device(W1), eg.GradientTape() as tape:
                loss = nn.cross_entropy(table[ids].mean(1), labels)
            optimizer.apply(tape.gradient(loss, [table]))

        run, traces = counted(step, eg.TensorSpec((None, None), int), eg.TensorSpec((None,), int))
        for batch, length in [(3, 2), (1, 4), (5, 1)]:
            (run if traced else step)(np.arange(batch * length).reshape(batch, length), np.arange(batch) % 3)
        assert len(traces) == traced
        return table

    assert_same(train(traced=True), train(traced=False))


def assigned(x, y):
    y = y.copy()
    y[:] = x
    return y


@pytest.mark.parametrize(
    "fn", [xp.multiply, assigned, lambda x, y: xp.einsum("i,i", x, y), lambda x, y: x[:, None, None] @ y[:, None, None]]
)
def test_a_gradient_is_summed_where_an_unknown_length_of_one_is_broadcast(fn):
    traced, traces = counted(gradient_of(fn), VECTOR, VECTOR)
    for length, other, trace_count in [(3, 3, 1), (1, 1, 1), (1, 4, 2), (5, 5, 2), (1, 4, 2)]:
        assert_same(traced(random(length), random(other)), gradient_of(fn)(random(length), random(other)))
        assert len(traces) == trace_count


def test_an_argument_that_is_changed_in_place_keeps_its_shape():
    add_to, _ = counted(lambda x, y: x.__iadd__(y).sum(), VECTOR, VECTOR)
    x = xp.ones(3)
    add_to(x, xp.ones(1))
    assert x.tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match=r"cannot turn float64\[1\] into float64\[3\]"):
        add_to(xp.ones(1), x)


def test_keywords_defaults_structures_and_python_numbers_share_the_trace():
    traces, pair = [], collections.namedtuple("pair", "first second")

    @eg.function(input_signature=[None, {"x": ROWS, "more": (VECTOR, SCALAR)}, SCALAR])
    def total(weights, batch, scale=1, *, name="total"):
        traces.append(name)
        return ((batch["x"] * weights[0]).sum() + batch["more"].first.sum() + batch["more"].second) * scale

    weights = [eg.Variable([1.0, 2.0]), xp.ones(3)]
    assert total(weights, {"x": [[1, 1]], "more": pair([], 1)}).item() == 4
    assert total(weights, scale=0.5, batch={"more": pair(xp.ones(4), True), "x": np.ones((3, 2))}).item() == 7
    assert total(weights, {"x": [xp.ones(2)], "more": pair([2], np.float64(0))}, 2, name="other").item() == 10
    assert traces == ["total", "other"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.ones((4, 3))}, r"x of fn is float64\[4, 3\], but its input_signature requires float64\[\?, 2\]"),
        ({"x": np.ones(2)}, r"x of fn is float64\[2\]"),
        ({"x": np.ones((1, 2), "float32")}, r"x of fn is float32\[1, 2\]"),
        ({"x": "text"}, "x of fn is of type str"),
        ({"x": None}, "x of fn is None"),
        ({"x": [[1], [1, 2]]}, "x of fn is a sequence of length 2"),
        ({"more": {"id": [1]}}, r"more of fn is a dict with the keys \['id'\]"),
        ({"more": {"ids": [1, 2]}}, r"more\['ids'\] of fn is a sequence of length 2, but .* of length 1"),
        ({"more": {"ids": [1.5]}}, r"more\['ids'\]\[0\] of fn is float64\[\]"),
        ({"more": {"ids": [300]}}, r"more\['ids'\]\[0\] of fn is 300, but .* int8"),
    ],
)
def test_an_argument_that_does_not_fit_is_refused_by_name(arguments, message):
    @eg.function(input_signature=[ROWS, {"ids": [eg.TensorSpec((), xp.int8)]}])
    def fn(x, more):
        return x

    arguments = {"x": np.ones((1, 2)), "more": {"ids": [1]}} | arguments
    for call in fn, fn.explain, eg.function(lambda **keywords: fn(**keywords)):
        with pytest.raises(eg.errors.InvalidArgumentError, match=message):
            call(**arguments)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: eg.TensorSpec(None, xp.int8), "shape is None"),
        (lambda: eg.TensorSpec((-1,), xp.int8), "a length is negative"),
        (lambda: eg.TensorSpec((1.5,), xp.int8), "Give an integer"),
        (lambda: eg.TensorSpec((), None), "needs a dtype"),
        (lambda: eg.function(lambda x: x, input_signature=ROWS), "Give a list"),
        (lambda: eg.function(lambda x: x, input_signature=[(None, 2)]), "holds 2"),
        (lambda: eg.function(lambda x: x, input_signature=[ROWS, ROWS]), "has 2 entries"),
        (lambda: eg.function(lambda x: x, input_signature=[ROWS])(), "x of <lambda> is missing"),
        (lambda: eg.function(lambda x: len(x), input_signature=[ROWS])(xp.ones((1, 2))), "None in an input_signature"),
        (lambda: eg.function(lambda x: x / x.shape[0], input_signature=[ROWS])([[1, 2]]), "leaves a length unknown"),
    ],
)
def test_a_mistake_in_a_signature_is_explained(mistake, message):
    with pytest.raises(eg.errors.InvalidArgumentError, match=message):
        mistake()


def test_the_signature_of_a_method_leaves_out_self():
    class Model:
        traces = 0

        @eg.function(input_signature=[VECTOR])
        def total(self, x):
            Model.traces += 1
            return x.sum()

    model = Model()
    with pytest.raises(ValueError, match="The argument x of total"):
        model.total(1.0)
    assert [model.total([1]).item(), model.total(x=[1, 2]).item(), Model.traces] == [1, 3, 1]
    assert Model.total(model, [4]).item() == 4


def test_a_variable_or_a_parallel_tensor_can_be_a_declared_argument(ctx):
    double, _ = counted(lambda x: x.__iadd__(x).sum(), VECTOR)
    variable = eg.Variable([1.0, 2.0])
    assert (double(variable).item(), variable.tolist()) == (6, [2, 4])
    parallel = eg.ParallelDevice([W0, W1])
    total, _ = counted(lambda x, y: x.sum() + y.sum(), VECTOR, VECTOR)
    packed = parallel.pack([xp.ones(2), xp.zeros(2)])
    with eg.device(parallel):
        result = total(packed, [1, 2, 3])
    assert [component.item() for component in parallel.unpack(result)] == [8, 6]


def test_a_stored_or_pickled_function_keeps_its_unknown_lengths():
    original = eg.function(xp.tanh, input_signature=[ROWS])
    for restored in eg.Function.from_bytes(original.to_bytes(xp.ones((3, 2)))), pickle.loads(pickle.dumps(original)):
        for length in range(12):  # A trace for each length would cause a warning, which fails the test.
            assert_same(restored(random(length, 2)), xp.tanh(random(length, 2)))
        with pytest.raises(ValueError, match=r"float64\[\?, 2\]"):
            restored(xp.ones((3, 3)))
