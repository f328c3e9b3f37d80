"""Functions within and across tasks."""

import collections
import dataclasses
import gc
import pickle
import types
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eagerly as eg
from eagerly import xp
from tests.support.arrays import LOCAL, MM, W0, W1, W2, M, assert_equals, cpu


@eg.function
def product(a, b):
    return a @ b


@pytest.mark.parametrize("caller", [LOCAL, W1])
def test_a_call_waits_for_inputs_from_any_task(ctx, caller):
    queued_ahead = [xp.asarray(M, device=W2) for _ in range(51)]
    with eg.device(caller):
        result = product(xp.asarray(M, device=LOCAL), queued_ahead[-1])
    assert result.device == cpu(caller)
    assert_equals(result, MM)


@pytest.mark.parametrize("caller", [LOCAL, W1])
def test_a_placed_output_stays_on_its_task_and_an_unplaced_one_on_the_calling_task(either_mode, caller):
    @eg.function
    def both(x):
        with eg.device(W2):
            pinned = x @ x
        return x @ x, pinned

    with eg.device(caller):
        outputs = both(xp.asarray(M))
    assert [output.device for output in outputs] == [cpu(caller), cpu(W2)]
    for output in outputs:
        assert_equals(output.to_device(LOCAL), MM)


def test_a_cpu_without_a_task_name_is_on_the_calling_task(ctx):
    @eg.function
    def on_cpu(x):
        with eg.device("cpu:0"):
            return x + 1

    for caller in (W0, W1):
        with eg.device(caller):
            assert on_cpu(xp.asarray(M)).device == cpu(caller)


def test_an_output_cannot_be_placed_on_a_job_of_several_tasks(ctx):
    @eg.function
    def ambiguous(x):
        with eg.device("/job:worker"):
            return x + 1

    with eg.device(W0), pytest.raises(ValueError, match=r"(?s)more than one device.*return x \+ 1"):
        ambiguous(xp.asarray(M))


def test_variables_on_one_task_are_updated_by_calls_on_others(either_mode):
    traces = []
    with eg.device(W2):
        first, second = eg.Variable(0), eg.Variable(10)

    @eg.function
    def update():
        traces.append(1)
        first.assign_add(1)
        second.assign_sub(2)
        return first + second

    results = []
    for caller in (W0, W1):
        with eg.device(caller):
            results.append(update())
    assert ([int(result) for result in results], len(traces)) == ([9, 8], 1)


def test_new_shapes_dtypes_and_python_values_retrace_and_frequent_retracing_warns():
    traces = []
    scale = eg.function(lambda x, by: traces.append(by) or x * by)
    for x, by in [(M, 1), (MM, 1), (M, 1.0), (M, True), (M, 0.0), (M, -0.0), (M[0], 1), (M.astype(int), 1), (M, 1)]:
        assert_equals(scale(x, by), x * by)
    assert len(traces) == 7
    with pytest.warns(RuntimeWarning, match="traced 10 times") as caught:
        for by in (2, 3, 4):
            scale(M, by)
    assert caught[0].filename == __file__


def test_unused_ops_are_pruned_and_repeated_ones_run_once(ctx):
    @eg.function
    def wasteful(x):
        xp.exp(x)
        return (x @ x) + (x @ x)

    assert_equals(wasteful(xp.asarray(M, device=W0)), 2 * MM)
    assert ctx.stats()[W0].ops == 2


def test_calls_leave_only_their_results_and_send_a_constant_once(ctx):
    table = np.arange(1000.0)

    @eg.function
    def relay(x):
        with eg.device(W0):
            y = xp.sum(x * table)
        with eg.device(W1):
            return y - 499_499

    x = xp.asarray(1.0, device=W1)
    for _ in range(100):
        x = relay(x)
    stats = ctx.stats()
    assert (float(x), stats[W0].tensors, stats[W1].tensors) == (1.0, 1, 1)
    assert stats[LOCAL].bytes_sent == table.nbytes + 8


def test_functions_accept_nested_structures_and_call_other_functions(ctx):
    Pair = collections.namedtuple("Pair", ["left", "right"])

    @eg.function
    def outer(pair, *, extras):
        return {"product": product(*pair), "rest": [extras["x"], None, "label"]}

    result = outer(Pair(xp.asarray(M, device=W0), M), extras={"x": xp.asarray(MM, device=W1)})
    assert_equals(result["product"], MM)
    assert result["rest"][0].device == cpu(W1) and result["rest"][1:] == [None, "label"]


def test_a_method_has_traces_for_each_instance_and_does_not_keep_it_alive():
    class Counter:
        def __init__(self, start):
            self.count = eg.Variable(start)

        @eg.function
        def step(self):
            return self.count.assign_add(1)

    one, ten = Counter(1), Counter(10)
    assert [int(counter.step()) for counter in (one, ten, one)] == [2, 11, 3]
    assert int(Counter(5).step()) == 6
    reference = weakref.ref(one)
    del one
    gc.collect()
    assert reference() is None


def test_in_place_changes_reach_arguments_and_are_seen_in_captures(ctx):
    offset, x, variable = xp.ones(2, device=W0), xp.zeros(2, device=W1), eg.Variable([0.0, 0.0])

    @eg.function
    def shift(tensor, total):
        tensor[:1] += offset[1:]
        total.assign_add(tensor)

    shift(x, variable)
    offset *= 10
    shift(x, variable)
    assert x.device == cpu(W1)
    assert_equals(x, [11.0, 0.0])
    assert_equals(variable, [12.0, 0.0])


def test_a_function_can_ask_where_its_tensors_are(ctx):
    colocated = eg.function(lambda x: xp.zeros(1, device=(x + 1).device))
    assert [colocated(xp.ones(1, device=task)).device for task in (W0, W1, W0)] == [cpu(W0), cpu(W1), cpu(W0)]


def test_what_a_trace_cannot_do_is_refused_with_advice():
    captured, leaked = xp.ones(2), []
    for body, advice in [
        (lambda x: x if x[0] > 0 else -x, "xp.where"),
        (lambda x: eg.Variable(x), "Create it outside"),
        (lambda x: captured.__iadd__(x), "use a Variable"),
    ]:
        with pytest.raises(eg.errors.FailedPreconditionError, match=advice):
            eg.function(body)(captured)
    eg.function(leaked.append)(captured)
    for use in (lambda: leaked[0] + 1, lambda: product(leaked[0], captured), eg.function(lambda: leaked[0] + 1)):
        with pytest.raises(eg.errors.FailedPreconditionError, match="has no value"):
            use()
    assert_equals(captured + 1, [2.0, 2.0])


def test_a_failure_inside_reaches_only_its_dependents_and_names_its_line(ctx):
    @eg.function
    def look_up(index):
        with eg.device(W0):
            found = xp.take(xp.arange(3), index)
        with eg.device(W1):
            return found + 1, index + 1

    poisoned, healthy = look_up(xp.asarray([7]))
    assert_equals(healthy, [8])
    with pytest.raises(IndexError, match=rf"(?s)take failed on {W0}.*found = xp.take"):
        poisoned.numpy()
    assert_equals(look_up(xp.asarray([1]))[0], [2])


steps = st.tuples(st.sampled_from([LOCAL, W0, W1, W2]), st.integers(0, 3), st.integers(0, 99), st.integers(0, 99))


@given(st.lists(steps, max_size=25))
def test_a_random_program_gives_equal_results_traced_eagerly_and_in_plain_python(ctx, program):
    def run(start, read, assign):
        values = [start]
        for task, action, left, right in program:
            x, y = values[left % len(values)], values[right % len(values)]
            with eg.device(task):
                if action == 0:
                    assign(x)
                else:
                    values.append((x + y, x * 3 - y, x + read())[action - 1] % 1009)
        return values[-3:]

    cell = [1]
    expected = [run(start, lambda: cell[0], lambda x: cell.__setitem__(0, x)) for start in (2, 3)]
    for wrap in (eg.function, lambda body: body):
        with eg.device(W1):
            variable = eg.Variable(1)
        body = wrap(lambda start, variable=variable: run(start, variable.read, variable.assign))
        results = [body(xp.asarray(start)) for start in (2, 3)]
        assert [list(map(int, values)) for values in results] == expected
        assert int(variable) == cell[0]


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    weights: object
    scale: float


@eg.function
def doubled(x):
    return x * 2


def test_dataclasses_and_namespaces_are_structures_and_other_mutable_arguments_are_refused():
    apply = eg.function(lambda layer, more: Layer(layer.weights * layer.scale + more.bias["b"], 1.0))
    for value in (1.0, 5.0):
        more = types.SimpleNamespace(bias=collections.defaultdict(list, b=xp.asarray(value)))
        assert float(apply(Layer(xp.asarray(value), 2.0), more).weights) == 3 * value
    with pytest.raises(eg.errors.InvalidArgumentError, match="cannot take a set"):
        doubled({1})


def test_changes_that_a_trace_would_get_wrong_are_refused():
    @eg.function
    def bump(x, y):
        x += 1
        return y + 0

    x = xp.zeros(2)
    for arguments in [(x, x), (x, x[:1]), (np.zeros(2), x)]:
        with pytest.raises(eg.errors.InvalidArgumentError, match="changes an argument in place"):
            bump(*arguments)
    with pytest.raises(eg.errors.FailedPreconditionError, match="cannot change a list"):
        eg.function(lambda state: state.update(x=state["x"] + 1))({"x": x})
    assert_equals(x, [0.0, 0.0])


def test_a_captured_tensor_that_was_read_during_tracing_is_watched_for_changes():
    index = xp.asarray(0)
    pick = eg.function(lambda x: x * int(index))
    assert int(pick(xp.asarray(7))) == 0
    index += 2
    assert int(pick(xp.asarray(7))) == 14


def test_a_functions_device_names_are_resolved_again_in_the_next_context(cluster):
    moved = eg.function(lambda x: x.to_device(device))
    for _ in range(2):
        with eg.connect(cluster) as ctx:
            device = ctx.device(W0)
            assert int(moved(xp.asarray(3))) == 3


def test_a_function_pickles_by_its_name():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
