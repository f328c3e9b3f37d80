"""Users' graph passes, and the serialisation of functions."""

import json

import numpy as np
import pytest

import eagerly as eg
from eagerly import xp
from tests.support.arrays import W0, W1, W2, M, assert_close, assert_equals, cpu


def test_a_pass_runs_once_in_the_client_and_never_on_the_partitions(ctx):
    with eg.device(W2):
        variable, seen = eg.Variable(2.0), []

    @eg.function
    def doubled():
        value = variable.read()
        with eg.device("/job:worker/task:1/cpu:0"):
            return (value + value).to_device(W0)

    with eg.register_pass(lambda graph: seen.append([node.op for node in graph.nodes])):
        assert [float(doubled()) for _ in range(3)] == [4, 4, 4]
    eg.function(lambda: xp.ones(1))()
    assert seen == [["read", "add", "identity"]]


def test_a_pass_can_replace_add_and_place_nodes(ctx):
    def rewrite(graph):
        (node,) = graph.nodes
        negated = graph.node("negative", node.inputs[0])
        return graph.replace(nodes=[negated, node.replace(op="multiply", device=W1).with_input(0, *negated.outputs)])

    with eg.register_pass(rewrite):
        result = eg.function(lambda x: x + 3)(xp.asarray(M))
    assert result.device == cpu(W1)
    assert_equals(result, -M * 3)


def test_a_function_may_have_no_inputs_or_keep_some_results_of_an_op():
    assert_equals(eg.function(lambda: xp.unstack(xp.reshape(xp.arange(1, 7), (3, 2)))[1])(), [3, 4])


BAD_PASSES = {
    "an input twice": lambda g: g.replace(inputs=g.inputs * 2),
    "a node twice": lambda g: g.replace(nodes=g.nodes * 2),
    "no node": lambda g: g.replace(nodes=[None, *g.nodes]),
    "no output": lambda g: g.replace(outputs=[None]),
    "a value from outside": lambda g: g.replace(nodes=g.nodes[1:]),
    "a cycle": lambda g: g.replace(nodes=[g.nodes[0].with_input(0, *g.nodes[1].outputs), g.nodes[1]]),
    "an output from outside": lambda g: g.replace(nodes=g.nodes[:1]),
    "another shape": lambda g: g.replace(nodes=[g.nodes[0].with_input(0, g.inputs[1]), g.nodes[1]]),
    "too few inputs": lambda g: g.replace(nodes=[g.nodes[0], g.nodes[1].replace(inputs=g.inputs[:1])]),
    "an unknown op": lambda g: g.replace(nodes=[g.nodes[0].replace(op="fast_exp"), g.nodes[1]]),
    "an unknown attribute": lambda g: g.replace(nodes=[g.nodes[0].replace(attributes={"out": 1}), g.nodes[1]]),
    "no graph": lambda g: g.nodes,
}


@pytest.mark.parametrize("rewrite", BAD_PASSES.values(), ids=BAD_PASSES)
def test_a_bad_graph_is_refused_and_the_context_stays_usable(rewrite):
    traced = eg.function(lambda x, y: xp.exp(x) * y)
    with eg.register_pass(rewrite), pytest.raises(eg.errors.InvalidArgumentError):
        traced(M, M[0])
    assert_close(traced(M, M[0]), np.exp(M) * M[0])


def test_a_node_refuses_an_input_index_out_of_range_and_is_immutable():
    graphs = []
    with eg.register_pass(graphs.append):
        eg.function(xp.exp)(M)
    (node,) = graphs[0].nodes
    with pytest.raises(eg.errors.OutOfRangeError):
        node.with_input(1, 0)
    with pytest.raises(AttributeError):
        node.inputs = ()


def described(batch, total, *, turns):
    """Does a bit of everything."""
    with eg.device(W1):
        _, power = eg.while_loop(lambda index, _: index < turns, lambda index, x: (index + 1, x @ M), (0, batch["x"]))
    total.assign_add(xp.linalg.slogdet(power).sign)
    with eg.GradientTape() as tape:
        tape.watch(power)
        loss = xp.sum(power[power > 20] * 1.5)
    return {"power": power, "rest": [tape.gradient(loss, power), "text", None]}


def test_a_function_round_trips_through_bytes_with_its_name_devices_and_results(ctx):
    original, total = eg.function(described), eg.Variable(0.0)
    data = original.to_bytes({"x": M}, total, turns=2)
    assert data == eg.function(described).to_bytes({"x": M}, total, turns=2)
    loaded = eg.Function.from_bytes(data)
    assert (loaded.__name__, loaded.__doc__) == ("described", "Does a bit of everything.")
    expected, found = (fn({"x": M * 0.5}, total, turns=2) for fn in (original, loaded))
    assert_equals(found["power"], expected["power"].numpy())
    assert_equals(found["rest"][0], expected["rest"][0].numpy())
    assert (found["power"].device, found["rest"][1:], float(total)) == (cpu(W1), ["text", None], -2)
    with pytest.raises(ValueError, match="serialised for the arguments"):
        loaded({"x": M[0]}, total, turns=2)


def test_bytes_of_format_version_1_load():
    spec = [["int64", [], []], False]
    node = {"op": "add", "attributes": {}, "pinned": False, "device": "", "beside": None, "bodies": []}
    stored = {
        "format": "eagerly function",
        "version": 1,
        "name": "next",
        "description": None,
        "constants": [],
        "arguments": ["tuple", ["tuple", ["tensor"]], ["dict"]],
        "result": ["tensor"],
        "graph": {
            "inputs": [spec],
            "nodes": [{**node, "inputs": [0, ["plain", 1]], "outputs": [spec]}],
            "outputs": [1],
        },
    }
    assert int(eg.Function.from_bytes(json.dumps(stored).encode())(xp.asarray(4))) == 5
    with pytest.raises(eg.errors.FailedPreconditionError, match="version 2"):
        eg.Function.from_bytes(json.dumps({**stored, "version": 2}).encode())


def test_invalid_bytes_are_refused():
    good = eg.function(lambda x: xp.sum(x, axis=0)).to_bytes(M)
    for data in (b"", b"\xff\x00", b"[]", good[:-9], good.replace(b'"axis"', b'"out"'), good.replace(b"sum", b"eval")):
        with pytest.raises(eg.errors.InvalidArgumentError, match="not a serialised function"):
            eg.Function.from_bytes(data)


def test_a_captured_variable_cannot_be_serialised():
    variable = eg.Variable(1)
    with pytest.raises(RuntimeError, match="Pass the variable as an argument"):
        eg.function(variable.read).to_bytes()
