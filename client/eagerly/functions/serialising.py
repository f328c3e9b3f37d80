"""Converts a trace to and from versioned JSON, for `Function.to_bytes` and `Function.from_bytes`.

A document holds the graph, the structures of the arguments and of the result, and the values of the captured tensors.
Loading one runs no code, and validates every op. The loaded function replays the graph, so it can be traced, placed and
differentiated like any Python function.

A `Symbol` stands for one value in the graph. The document refers to symbols by number, in order of definition.
"""

import base64
import itertools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly.functions.checking import check_graph
from eagerly.functions.control import replay
from eagerly.functions.graph import COND, WHILE, Graph, Node, Symbol
from eagerly.functions.signatures import fits
from eagerly.functions.tracing import Trace
from eagerly.runtime.handles import HostArray, TensorMeta
from eagerly.runtime.operations import checked_operation
from eagerly.tensors.structures import flatten
from eagerly.tensors.tensor import Tensor, handle_of, storage_of, tensor_meta
from eagerly.xp.arguments import as_tensor
from eagerly_core import errors
from eagerly_core.cluster.names import DeviceName
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.specs import DTYPE_NAMES, DTYPES, Spec, checked_spec
from eagerly_core.trees import rebuild

FORMAT = "eagerly function"
VERSION = 1
_CONTROL_FLOW_OPS = {operation.op.name: operation for operation in (COND, WHILE)}
_PLACEHOLDER = np.zeros(())


def dump(trace: Trace, structure: Any, description: str | None) -> bytes:
    """Serialise a trace.

    Args:
        trace: The traced function.
        structure: The structure of the arguments that it was traced for, as `flatten` describes them.
        description: The function's docstring.
    """
    if trace.changed_arguments or any(handle_of(capture).meta.is_resource for capture in trace.captures):
        raise errors.FailedPreconditionError(
            "A function that captures a variable, or changes an argument in place, cannot be serialised. "
            "Pass the variable as an argument, and return new values."
        )
    values = [
        handle_of(capture).array if type(handle_of(capture)) is HostArray else Tensor(handle_of(capture)).numpy()
        for capture in trace.captures
    ]
    placeholders = itertools.repeat(...)  # `_dump_value` stores each `...` as the position of a tensor.
    document = {
        "format": FORMAT,
        "version": VERSION,
        "name": trace.graph.name,
        "description": description,
        "arguments": _dump_value(rebuild(structure, placeholders)),
        "result": _dump_value(rebuild(trace.result, placeholders)),
        "constants": [base64.b64encode(value.tobytes()).decode() for value in values],
        "graph": _dump_graph(trace.graph, numbers={}),
    }
    return json.dumps(document).encode()


def load(data: bytes) -> tuple[Callable[..., Any], list[Spec]]:
    """Return a Python function that replays the trace which `dump` serialised, and its tensor arguments' specs."""
    try:
        document = json.loads(data)
        if document["format"] != FORMAT:
            raise ValueError("the format name does not match")
        if document["version"] > VERSION:
            raise errors.FailedPreconditionError(
                f"This function has format version {document['version']}, but this release reads only up to "
                f"version {VERSION}. Upgrade eagerly."
            )
        return _rebuild_function(document)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        reraise_if_from_signal_handler(error)
        raise errors.InvalidArgumentError(f"These bytes are not a serialised function: {error}.") from None


def _rebuild_function(document: Any) -> tuple[Callable[..., Any], list[Spec]]:
    """Validate a parsed document, and return what `load` does. The function checks its arguments."""
    graph = _load_graph(document["graph"], symbols=[])
    check_graph(graph)
    parameters, results = list[Any](), list[Any]()
    structure = flatten(_load_value(document["arguments"]), parameters)
    result = flatten(_load_value(document["result"]), results)
    constants = [
        Tensor(HostArray(np.frombuffer(base64.b64decode(text), symbol.dtype).reshape(symbol.shape)))
        for text, symbol in zip(document["constants"], graph.inputs[len(parameters) :], strict=True)
    ]
    if len(results) != len(graph.outputs):
        raise ValueError("its result does not fit its graph")

    def loaded(*args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        has_same_structure = flatten((args, kwargs), leaves) == structure
        inputs = [storage_of(as_tensor(leaf)) for leaf in leaves]
        if not has_same_structure or any(
            not fits(tensor_meta(tensor).spec, symbol.meta.spec)
            or tensor_meta(tensor).is_resource != symbol.meta.is_resource
            for tensor, symbol in zip(inputs, graph.inputs, strict=False)
        ):
            positional, keywords = rebuild(structure, iter(graph.inputs))
            raise errors.InvalidArgumentError(
                f"{loaded.__name__} was serialised for the arguments {positional} and {keywords}."
            )
        return rebuild(result, iter(replay(graph, dict(zip(graph.inputs, inputs + constants, strict=True)))))

    loaded.__name__ = loaded.__qualname__ = document["name"]
    loaded.__doc__ = document["description"]
    return loaded, [symbol.meta.spec for symbol in graph.inputs[: len(parameters)]]


def _dump_graph(graph: Graph, numbers: dict[Symbol, int]) -> Any:
    """Convert a graph to JSON data. `numbers` collects a number for each symbol, in order of definition."""

    def define(symbols: tuple[Symbol, ...]) -> list[Any]:
        numbers.update({symbol: len(numbers) + index for index, symbol in enumerate(symbols)})
        return [[_dump_spec(symbol.meta.spec), symbol.meta.is_resource] for symbol in symbols]

    def dump_node(node: Node) -> Any:
        # In the stored format, "pinned" means that the op runs on the device of its first operand, and "beside" is the
        # number of the value that the node is colocated with.
        return {
            "op": node.op,
            "attributes": dict(node.attributes),
            "pinned": node.operation.is_colocated,
            "device": node.device,
            "beside": node.colocate_with and numbers[node.colocate_with],
            "inputs": [
                numbers[operand] if isinstance(operand, Symbol) else _dump_value(operand) for operand in node.inputs
            ],
            "bodies": [_dump_graph(body, numbers) for body in node.bodies],
            "outputs": define(node.outputs),
        }

    inputs, nodes = define(graph.inputs), list(map(dump_node, graph.nodes))
    return {"inputs": inputs, "nodes": nodes, "outputs": [numbers[output] for output in graph.outputs]}


def _load_graph(stored: Any, symbols: list[Symbol]) -> Graph:
    """Convert JSON data to a graph. `symbols` collects the symbols in the order in which they were numbered."""

    def define(metas: Any) -> tuple[Symbol, ...]:
        defined = tuple(
            [
                Symbol(TensorMeta(_load_spec(spec), device=None, is_resource=bool(is_resource)))
                for spec, is_resource in metas
            ]
        )
        symbols.extend(defined)
        return defined

    def load_node(node: Any) -> Node:
        inputs = tuple(
            [symbols[operand] if type(operand) is int else _load_value(operand) for operand in node["inputs"]]
        )
        colocate_with = None if node["beside"] is None else symbols[node["beside"]]
        bodies = tuple([_load_graph(body, symbols) for body in node["bodies"]])
        outputs = define(node["outputs"])
        returns_resource = any(output.meta.is_resource for output in outputs)
        operation = _CONTROL_FLOW_OPS.get(node["op"]) or checked_operation(
            node["op"], node["attributes"], node["pinned"], returns_resource
        )
        return Node(
            operation,
            inputs,
            outputs,
            DeviceName.parse(node["device"]),
            topology=None,
            colocate_with=colocate_with,
            location=0,
            bodies=bodies,
        )

    inputs, nodes = define(stored["inputs"]), tuple(map(load_node, stored["nodes"]))
    return Graph(inputs, nodes, tuple([symbols[number] for number in stored["outputs"]]))


def _dump_spec(spec: Spec) -> Any:
    return [DTYPE_NAMES[spec.dtype], spec.shape, list(map(_dump_spec, spec.parts))]


def _load_spec(stored: Any) -> Spec:
    return checked_spec(DTYPES[stored[0]], tuple(stored[1]))._replace(parts=tuple(map(_load_spec, stored[2])))


def _dump_value(value: Any) -> Any:
    """Convert a scalar or a nested structure to a list that starts with a type tag. `...` stands for a tensor."""
    if value is ...:
        return ["tensor"]
    if value is None or type(value) in (bool, int, float, str):
        return ["plain", value]
    if type(value) is complex:
        return ["complex", value.real, value.imag]
    if type(value) in (tuple, list, dict):
        return [type(value).__name__, *map(_dump_value, value.items() if type(value) is dict else value)]
    raise errors.InvalidTypeError(
        f"A function that takes or returns a {type(value).__name__} cannot be serialised. Use tuples, lists and dicts."
    )


def _load_value(stored: Any) -> Any:
    """Invert `_dump_value`. A placeholder array takes the position of each tensor."""
    tag, *items = stored
    if tag in ("tensor", "plain", "complex"):
        return _PLACEHOLDER if tag == "tensor" else items[0] if tag == "plain" else complex(*items)
    containers: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict}
    return containers[tag](map(_load_value, items))
