import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import LOCAL, W0, W1, W2, M, assert_close, assert_equals, cpu


def gradient(fn, *inputs):
    inputs = [xp.asarray(value) for value in inputs]
    with eg.GradientTape() as tape:
        tape.watch(inputs)
        target = fn(*inputs)
    return tape.gradient(target, inputs)


def test_only_watched_floats_and_variables_have_gradients_and_paths_are_summed():
    watched, unused, unwatched, whole = xp.asarray([1.0, 2.0]), xp.asarray(1.0), xp.asarray(3.0), xp.asarray(2)
    variable = eg.Variable(np.float32(5))
    with eg.GradientTape(persistent=True) as tape:
        tape.watch({"all": [watched, unused, whole]})
        target = watched * watched + watched * unwatched * whole + variable
    found = tape.gradient(target, {"x": watched, "rest": (unused, unwatched, whole), "v": variable})
    assert_equals(found["x"], [8.0, 10.0])
    assert_equals(found["v"], np.float32(2))
    assert found["rest"] == (None, None, None)
    assert_equals(tape.gradient(target, watched, output_gradients=np.array([1.0, -1.0])), [8.0, -10.0])
    assert_equals(tape.gradient([watched, watched], watched), [2.0, 2.0])
    assert_equals(tape.gradient(target, target), [1.0, 1.0])


def test_a_non_persistent_tape_computes_gradients_once_and_then_frees_its_tensors(ctx):
    x = xp.asarray(M, device=W0)
    with eg.GradientTape() as tape:
        tape.watch(x)
        target = xp.sum(xp.exp(x @ x))
    tape.gradient(target, x)
    assert ctx.stats()[W0].tensors == 2
    with pytest.raises(eg.errors.InternalError, match="persistent=True"):
        tape.gradient(target, x)


def test_in_place_changes_and_writes_through_views_are_recorded():
    def model(x):
        y = x * 1
        row = y[0]
        y *= x
        row += x[1]
        return y * y

    eg.check_gradients(model, xp.asarray(M))


def test_two_copies_of_a_tensor_are_two_sources(ctx):
    x = xp.asarray(3.0)
    first, second = x.to_device(W0), x.to_device(W0)
    assert float(gradient(lambda x: x * second, first)[0]) == 3


def magnitudes(x):
    """Return `abs(x)`, computed with an op that has no gradient rule."""
    return abs(xp.linalg.eigvals(x[..., None, None])[..., 0])


def test_an_op_without_a_rule_is_named_in_the_error_unless_it_is_off_the_gradient_path():
    with pytest.raises(eg.errors.InvalidArgumentError, match="no gradient for eigvals"):
        gradient(magnitudes, M)
    assert_close(gradient(lambda x: x * eg.stop_gradient(magnitudes(x)) + xp.floor(x), M)[0], abs(M))


def test_a_users_op_accepts_one_gradient_rule_which_receives_its_keywords():
    cubed, opaque, faulty = (eg.op(lambda x, *, scale=1, power=power: scale * x**power) for power in (3, 4, 5))

    @eg.register_gradient(cubed)
    def rule(g, result, x, *, scale):
        return g * scale * 3 * x * x

    eg.check_gradients(lambda x: cubed(x, scale=2), xp.asarray(M))
    eg.register_gradient(cubed, rule)
    for op in (cubed, "exp"):
        with pytest.raises(eg.errors.AlreadyExistsError):
            eg.register_gradient(op, None)
    with pytest.raises(eg.errors.NotFoundError, match="Did you mean 'matmul'"):
        eg.register_gradient("matmull", rule)
    eg.register_gradient(opaque, None)
    assert gradient(opaque, M) == [None]
    eg.register_gradient(faulty, lambda g, *_: (g, g))
    with pytest.raises(eg.errors.InternalError, match="2 results for 1 inputs"):
        gradient(faulty, M)


@pytest.mark.parametrize("wrap", [lambda fn: fn, eg.function], ids=["eager", "traced"])
def test_the_checker_gives_the_numerical_gradient_and_refuses_a_wrong_one(wrap):
    assert float(eg.check_gradients(wrap(xp.multiply), [2.0, 7.0])[0]) == pytest.approx(7)
    found, _ = eg.check_gradients(wrap(xp.matmul), [M, np.array([[0.5, -1], [1, 1]])])
    assert_close(found, [[-0.5, 2], [-0.5, 2]])
    with pytest.raises(AssertionError, match=r"input 0 at \(1,\), the tape gives 2 and central differences give 4"):
        eg.check_gradients(wrap(lambda x: x * eg.stop_gradient(x)), xp.asarray([0.0, 2.0]))


def test_safe_division_by_zero_has_gradients_of_exactly_zero():
    assert list(map(float, gradient(lambda a, b: xp.where(b == 0, 0, a / xp.where(b == 0, 1, b)), 2.0, 0.0))) == [0, 0]


@pytest.mark.parametrize(
    ("product", "by_a", "by_b"),
    [
        (lambda a, b: a @ b, [[24, 15, 6]], [[12], [15], [18]]),
        (lambda a, b: a @ b.T, [[18, 15, 12]], [[12, 15, 18]]),
        (lambda a, b: a.T @ b, [[24], [15], [6]], [[6], [15], [24]]),
        (lambda a, b: a.T @ b.T, [[18], [15], [12]], [[6, 15, 24]]),
    ],
)
def test_the_gradients_of_a_product_are_exact(product, by_a, by_b):
    a = np.arange(1.0, 10).reshape(3, 3)
    for found, expected in zip(gradient(product, a, 10 - a), (by_a, by_b), strict=True):
        assert_equals(found, np.broadcast_to(expected, (3, 3)).astype(float))


@pytest.mark.parametrize("where", ["eager", "around", "inside"])
def test_each_backward_op_runs_where_its_forward_op_ran(ctx, where):
    weights = [eg.Variable(xp.full((100, 100), 0.01, device=task)) for task in (W0, W1)]
    x, traces = xp.ones((1, 100), device=W0), []

    def forward(x):
        traces.append(x)
        with eg.device(W1):
            return xp.sum(hidden(x) @ weights[1])

    def hidden(x):
        with eg.device(W0):
            return x @ weights[0]

    def both(x, model):
        with eg.GradientTape() as tape:
            loss = model(x)
        return tape.gradient(loss, weights)

    step = eg.function(both) if where == "inside" else both
    model = eg.function(forward) if where == "around" else forward
    for _ in range(2):
        with eg.device(W2):
            found = step(x, model)
    assert [tensor.device for tensor in found] == [cpu(W0), cpu(W1)]
    stats = ctx.stats()
    assert (stats[W0].bytes_sent, stats[W1].bytes_sent, stats[W2].ops) == (1600, 1600, 0)
    assert len(traces) == (2 if where == "eager" else 1)
    for tensor in found:
        assert_close(tensor, np.ones((100, 100)))


def test_a_tape_makes_its_own_copies_where_placement_is_explicit(cluster):
    with eg.connect(cluster, placement="explicit"):
        (found,) = gradient(
            lambda x: xp.square(xp.square(x).to_device(W1)).to_device(LOCAL), xp.asarray(2.0, device=W0)
        )
        assert float(found) == 32


def test_tapes_nest_through_functions_and_tasks(ctx):
    first = eg.function(lambda x: gradient(lambda x: x.to_device(W1) ** 4, x)[0])

    def second(x):
        return gradient(first, x)[0]

    x = xp.asarray(2.0, device=W0)
    assert [float(value) for value in (second(x), eg.function(second)(x), gradient(second, x)[0])] == [48, 48, 48]


@pytest.mark.parametrize("x", [2.0, -2.0])
def test_a_gradient_passes_through_cond_and_sees_variables_as_they_were(ctx, x):
    def step(x, scale):
        with eg.GradientTape() as tape:
            tape.watch(x)
            y = eg.cond(x > 0, lambda: x.to_device(W1) ** 2 * scale, lambda: -x)
        scale.assign(100)
        return tape.gradient(y, [x, scale])

    found = eg.function(step)(xp.asarray(x, device=W0), eg.Variable(3.0))
    assert list(map(float, found)) == ([12, 4] if x > 0 else [-1, 0])


def test_a_loop_is_differentiable_from_outside_its_function_and_named_in_an_error_from_inside():
    def cubed(x):
        return eg.while_loop(lambda index, _: index < 2, lambda index, y: (index + 1, y * x), (0, x))[1]

    assert float(gradient(eg.function(cubed), 2.0)[0]) == 12
    with pytest.raises(eg.errors.InvalidArgumentError, match="no gradient for while_loop"):
        eg.function(lambda x: gradient(cubed, x))(xp.asarray(2.0))


def test_equal_results_of_a_function_are_separate_sources():
    found = gradient(lambda a, b: 2 * a + 3 * b, *eg.function(lambda: [xp.zeros(()), xp.zeros(())])())
    assert list(map(float, found)) == [2, 3]


def test_a_source_and_its_views_are_differentiated_at_their_watched_values():
    x = xp.asarray([3.0, 1.0])
    earlier_view = x[:1]
    with eg.GradientTape() as tape:
        tape.watch(x)
        loss = (x * earlier_view)[:1]
        loss *= 3
        x *= 2
    np.from_dlpack(x)
    assert_equals(tape.gradient(loss, x), [18.0, 0.0])


def test_tensors_in_a_list_keep_their_gradients():
    assert_equals(gradient(lambda x: x * [x[0], x[1]] + xp.sum([x[0], 1.0]), [1.0, 2.0])[0], [4.0, 4.0])


def test_half_precision_gradients_count_and_accumulate_in_single_precision():
    assert float(gradient(lambda x: xp.mean(x) * 1024, np.ones(2**17, np.float16))[0][0]) == 2**-7
    assert float(gradient(lambda x: x[[0] * 1024], xp.ones(1, dtype=xp.bfloat16))[0][0]) == 1024


def test_a_tape_that_recorded_eagerly_cannot_be_differentiated_in_a_trace():
    variable = eg.Variable(1.0)
    with eg.GradientTape() as tape:
        y = variable * 2
    with pytest.raises(RuntimeError, match="both inside a traced function"):
        eg.function(lambda y: tape.gradient(y, variable))(y)


def test_a_branch_differentiates_only_what_is_watched():
    def step(x, data):
        return gradient(lambda x: eg.cond(x > 0, lambda: x * xp.sum(magnitudes(data)), lambda: x), x)[0]

    assert float(eg.function(step)(xp.asarray(1.0), xp.ones(4))) == 4
