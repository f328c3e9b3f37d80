"""The client refuses what a task could not accept, so one bad call does not break the context."""

import sys

import pytest

import eagerly as eg
from eagerly import errors, xp
from eagerly.runtime import limits
from tests.support.arrays import W0
from tests.support.user_ops import misbehave


@pytest.fixture(params=["/job:localhost", W0])
def x(request, ctx):
    """Yield a tensor on the task under test, and check afterwards that it is still readable."""
    with eg.device(request.param):
        tensor = xp.ones(())
        yield tensor
        assert float(tensor + 1) == 2
        assert ctx.variables() == {}


def nested_branches(x, depth):
    return eg.cond(x > 0, lambda: nested_branches(x, depth - 1), lambda: x) if depth else x + 1


def nested_lists(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


def test_the_deepest_branches_run_and_deeper_ones_are_refused(x):
    assert float(eg.function(nested_branches)(x, 96)) == 2
    with pytest.raises(errors.ResourceExhaustedError, match="96 nested"):
        eg.function(nested_branches)(x, 97)


def test_a_pass_cannot_nest_branches_too_deeply(x):
    def branch(x):
        return eg.cond(x > 0, lambda: None, lambda: eg.keys.delete("never"))

    def deepen(graph):
        *before, node = graph.nodes
        for _ in range(96):
            node = node.replace(bodies=[node.bodies[0], node.bodies[1].replace(nodes=[node])])
        return graph.replace(nodes=[*before, node])

    with eg.register_pass(deepen), pytest.raises(errors.ResourceExhaustedError, match="limit is 96"):
        eg.function(branch)(x)


@pytest.mark.parametrize(
    "name", ["", "n" * 1025, "n" * (33 << 20), "\ud800"], ids=["empty", "long", "huge", "surrogate"]
)
def test_a_bad_variable_name_is_refused(x, name):
    with pytest.raises(errors.EagerlyError, match=r"1,024 characters|32 MiB|not valid Unicode"):
        eg.Variable(x, name=name)


@pytest.mark.parametrize("key", ["k" * 5000, "\ud800"], ids=["long", "surrogate"])
def test_a_bad_key_is_refused(x, key):
    with pytest.raises(errors.InvalidArgumentError, match=r"4,096|not valid Unicode"):
        eg.keys.insert(key, x)


@pytest.mark.parametrize("name", ["n" * 1000, "\ud800"], ids=["long", "surrogate"])
def test_a_bad_op_name_is_refused(x, name):
    def kernel(x):
        return x

    kernel.__name__ = name
    with pytest.raises(errors.InvalidArgumentError, match=r"1,000 characters|not valid Unicode"):
        eg.op(kernel)(x)


def test_functions_are_refused_once_a_task_holds_too_many(x, ctx, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PART_BYTES", 1 << 20)  # The real limit would take gigabytes to reach.
    first, second = (eg.function(lambda x: [x + 1, misbehave(x, how=" " * 600_000)]) for _ in "ab")
    results = [first(x)]
    with pytest.raises(errors.ResourceExhaustedError, match="clear_caches"):
        second(x)
    ctx.clear_caches()
    for good, failed in [*results, second(x)]:
        assert float(good) == 2
        with pytest.raises(errors.EagerlyError):
            failed.numpy()


def test_large_or_deep_attributes_are_refused(x):
    with pytest.raises(errors.ResourceExhaustedError, match="limit is 32 MiB"):
        misbehave(x, how="a" * (32 << 20))
    with pytest.raises(errors.InvalidArgumentError, match="100 levels"):
        misbehave(x, how=nested_lists(101))
    with pytest.raises((errors.InvalidArgumentError, RecursionError)):
        misbehave(x, how=nested_lists(sys.getrecursionlimit() * 2))


def test_too_many_operands_are_refused(x):
    with pytest.raises(errors.InvalidArgumentError, match="limit is 99,999"):
        misbehave(*[x] * 100_000, how="lies")


def test_too_large_a_function_is_refused(x):
    def large(x):
        return [misbehave(x, how=letter * (17 << 20)) for letter in "ab"]

    with pytest.raises(errors.ResourceExhaustedError, match=r"program of large .* limit is 32 MiB"):
        eg.function(large)(x)


def test_a_tasks_error_may_quote_a_path_that_is_not_unicode(x, tmp_path):
    folder = tmp_path / "\udcff"
    eg.save(folder, {"x": x})
    (shard,) = folder.glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    with pytest.raises(errors.DataLossError, match="udcff"):
        eg.load(folder)
