"""cond and while_loop, on one task and across several."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eagerly as eg
from eagerly import xp
from tests.support.arrays import LOCAL, W0, W1, W2, assert_close, assert_equals, cpu


def collatz_steps(start):
    def step(n, count):
        return eg.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return eg.while_loop(lambda n, _: n != 1, step, (start, 0))[1]


def failing(x):
    return xp.take(xp.stack([x]), xp.asarray(5)) > 0


def leaking(x):
    made = []
    eg.cond(x > 0, lambda: made.append(x + 1), lambda: None)
    return made


def test_eager_cond_and_while_loop_are_python_control_flow():
    assert int(collatz_steps(6)) == 8


def test_a_loop_body_on_one_task_runs_there_without_transfers(ctx):
    traced, start = eg.function(collatz_steps), xp.asarray(27, device=W0)
    assert traced.explain(start).tasks == [W0]
    steps = traced(start)
    assert (steps.device, ctx.stats()[W0].bytes_sent) == (cpu(W0), 0)
    assert int(steps) == 111
    assert int(traced(xp.asarray(1, device=W0))) == 0


def test_a_loop_uses_variables_on_other_tasks_in_program_order(either_mode):
    with eg.device(W2):
        far = eg.Variable(1)
    near = eg.Variable(0)

    @eg.function
    def run(iterations):
        def body(index):
            far.assign(far * 2)
            near.assign_add(far)
            return index + 1

        far.assign_add(1)
        eg.while_loop(lambda index: index < iterations, body, 0)
        far.assign_add(1)
        return far + near

    with eg.device(W1):
        results = [run(xp.asarray(3)), run(xp.asarray(0))]
    assert [int(result) for result in results] == [17 + 28, 19 + 28]


def test_only_the_branch_that_is_taken_has_effects_and_failures(ctx):
    with eg.device(W0):
        count = eg.Variable(0)

    @eg.function
    def run(flag, x):
        def quiet():
            count.assign_add(1)
            return x.to_device(W2) > 0

        return eg.cond(flag, quiet, lambda: failing(x.to_device(W1)))

    assert bool(run(xp.asarray(True, device=W1), xp.asarray(2)))
    with pytest.raises(IndexError):
        run(xp.asarray(False, device=W1), xp.asarray(2)).numpy()
    assert int(count) == 1


@pytest.mark.parametrize("failing_iteration", [0, 3])
def test_a_failed_condition_ends_the_loop_on_every_task_and_leaks_nothing(ctx, failing_iteration):
    @eg.function
    def run(index, x):
        def condition(index, _):
            return eg.cond(index == failing_iteration, lambda: failing(index), lambda: index < 10)

        return eg.while_loop(
            condition, lambda index, x: (index + 1, (x.to_device(LOCAL) + index).to_device(W1)), (index, x)
        )

    for result in run(xp.asarray(0, device=W0), xp.asarray(0, device=W1)):
        with pytest.raises(IndexError, match="take failed"):
            result.numpy(timeout=30)
    ctx.sync()
    assert ctx.cache_stats().open_transfers == 0


def test_losing_a_task_ends_a_loop_that_needs_it():
    @eg.function
    def forever(x):
        return eg.while_loop(lambda x: x >= 0, lambda x: (x.to_device(W1) + 1).to_device(W0), x)

    with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster):
        result = forever(xp.asarray(0, device=W0))
        assert int(xp.asarray(1, device=W0) + 1) == 2  # The loop does not block other work.
        cluster.kill(W1)
        with pytest.raises(ConnectionError, match="task:1"):
            result.numpy(timeout=30)


def test_thousands_of_waiting_branches_need_no_deep_stack(ctx):
    step = eg.function(lambda x: eg.cond(x > 0, lambda: x + 1, lambda: x))
    with eg.device(W0):
        x = eg.keys.get("start", (), xp.int64)
        for _ in range(2000):
            x = step(x)
    eg.keys.insert("start", 1)
    assert int(x) == 2001


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (lambda x: x if x > 0 else -x, r"eg\.cond or xp\.where .* eg\.while_loop"),
        (lambda x: eg.cond(x > 0, lambda: x, lambda: x * 0.5), r"int64.*float64.*one structure"),
        (lambda x: eg.cond(xp.ones(2), lambda: x, lambda: x), "one value"),
        (lambda x: eg.while_loop(lambda x: x < 3, lambda x: (x, x), x), "state of while_loop"),
        (lambda x: eg.cond(x > 0, lambda: x.__iadd__(1), lambda: x), "cannot change a tensor that it captured"),
        (leaking, "only by being returned"),
    ],
)
def test_invalid_control_flow_in_a_trace_is_refused_with_advice(body, advice):
    with pytest.raises(eg.errors.EagerlyError, match=advice):
        eg.function(body)(xp.asarray(1))


devices = st.sampled_from(["", LOCAL, W0, W1, W2])
picks = st.integers(0, 99)
simple = st.tuples(st.sampled_from(["add", "tanh", "matmul", "assign", "read", "gradient"]), devices, picks, picks)
programs = st.recursive(
    st.lists(simple, max_size=4),
    lambda inner: st.lists(simple | st.tuples(st.sampled_from(["cond", "loop"]), devices, inner, inner), max_size=4),
    max_leaves=8,
)


def interpret(program, values, variables, choose_device):
    """Run a generated program. Return the sum of all its values, so that none is pruned."""
    values = list(values)
    for name, where, first, second in program:
        with eg.device(choose_device(where)):
            if name == "cond":
                branches = [
                    lambda branch=branch: interpret(branch, values, variables, choose_device)
                    for branch in (first, second)
                ]
                values.append(eg.cond(values[-1][0, 0] > 0.3, *branches))
            elif name == "loop":

                def iterate(index, x, body=first):
                    return index + 1, xp.tanh(interpret(body, [*values, x], variables, choose_device))

                values.append(
                    eg.while_loop(lambda index, _, other=second: index < len(other), iterate, (0, values[-1]))[1]
                )
            else:
                x, y = values[first % len(values)], values[second % len(values)]
                values.append(apply(name, x, y, variables[second % 2]))
    return sum(values) / len(values)


def apply(name, x, y, variable):
    if name == "gradient":
        with eg.GradientTape() as tape:
            loss = xp.sum(xp.tanh(x @ variable))
        return tape.gradient(loss, variable)
    if name == "assign":
        variable.assign_add(xp.tanh(x))
    return {"add": lambda: x + y, "tanh": lambda: xp.tanh(x), "matmul": lambda: x @ y}.get(name, variable.read)()


@given(programs, devices)
def test_a_randomly_placed_random_function_matches_eager_execution_on_one_task(ctx, program, caller):
    start = np.array([[0.5, -1.0], [0.25, 2.0]])
    local_variables = [eg.Variable(start), eg.Variable(-start)]
    remote_variables = [
        eg.Variable(variable.to_device(task)) for variable, task in zip(local_variables, (W0, W2), strict=True)
    ]
    traced = eg.function(lambda x: interpret(program, [x], remote_variables, str))
    for scale in (1, -1):
        expected = interpret(program, [xp.asarray(start * scale)], local_variables, lambda _: LOCAL).numpy()
        with eg.device(caller):
            assert_close(traced(xp.asarray(start * scale, device=W1)), expected)
    for remote, local in zip(remote_variables, local_variables, strict=True):
        assert_equals(remote, local.numpy())
