"""Translates an exported FX graph into an `AtenProgram`, and reports every unsupported operator.

A *lowering* is the function that computes one of torch's operators with eagerly's ops.
"""

import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from eagerly.torch.arrays import numpy_dtype
from eagerly.torch.operators.table import IGNORED_ARGUMENTS, OPERATORS
from eagerly.torch.program import AtenCall, AtenProgram, Reference, describe_submodule
from eagerly.torch.weights import list_names
from eagerly_core.errors import UnimplementedError
from eagerly_core.ops.specs import UNKNOWN, Spec


def translate(graph_module: Any, positions: Sequence[int]) -> AtenProgram:
    """Return the program that computes the graph's outputs at these positions.

    Raises:
        UnimplementedError: Some operators have no lowering. The message lists each with the submodules that use it.
    """
    unsupported: dict[str, dict[str, None]] = defaultdict(dict)
    program = _translate_graph(graph_module, positions, unsupported)
    if unsupported:
        lines = [f"  {problem}, in {list_names(list(submodules))}" for problem, submodules in unsupported.items()]
        advice = "Replace these submodules, or convert only the other parts of the model."
        raise UnimplementedError("\n".join(["eagerly cannot run these operators of the module:", *lines, advice]))
    return program


def _translate_graph(
    graph_module: Any, positions: Sequence[int] | None, unsupported: dict[str, dict[str, None]]
) -> AtenProgram:
    """Translate the nodes that the outputs depend on, which leaves out torch's assertions.

    `unsupported` gains an entry for each operator that cannot be translated, with the submodules that use it.
    """
    graph = graph_module.graph
    outputs = pytree.tree_leaves(graph.output_node().args[0])
    outputs = outputs if positions is None else [outputs[position] for position in positions]
    needed = {output for output in outputs if isinstance(output, torch.fx.Node)}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)

    def convert(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return list(map(convert, argument))
        if not isinstance(argument, torch.fx.Node):
            return numpy_dtype(argument) if isinstance(argument, torch.dtype) else argument
        if argument.op == "get_attr":  # Export makes constants inputs, so this is a subgraph of cond or while_loop.
            return _translate_graph(getattr(graph_module, argument.target), None, unsupported)
        return Reference(argument.name)

    steps = []
    for node in graph.nodes:
        if node in needed and node.op == "call_function":
            try:
                steps.append(_translate_node(node, convert))
            except UnimplementedError as error:
                problem = f"{_operator_name(node.target)} ({error})" if str(error) else _operator_name(node.target)
                unsupported[problem][describe_submodule(_submodule_of(node))] = None
    return AtenProgram([node.name for node in graph.find_nodes(op="placeholder")], steps, convert(outputs))


def _translate_node(node: Any, convert: Callable[[Any], Any]) -> AtenCall:
    target, value = node.target, node.meta.get("val")
    name, function = _operator_name(target), target
    args, kwargs = node.args, node.kwargs
    expected = list(map(_spec_of, value)) if isinstance(value, list | tuple) else _spec_of(value)
    if hasattr(target, "namespace"):  # Any other target is arithmetic on lengths, or `operator.getitem`.
        function = OPERATORS.get(name.removeprefix("aten.").removeprefix("higher_order."))
        if function is None:
            raise UnimplementedError("")
        if hasattr(target, "_schema"):
            args, kwargs = _with_defaults(target._schema, args, kwargs)
        if _takes_keyword(function, "dim_order"):
            kwargs = {**kwargs, **_storage_of(args[0].meta["val"])}
        if _takes_keyword(function, "dtype"):
            kwargs = {**kwargs, "dtype": pytree.tree_leaves(value)[0].dtype}
    options = {key: convert(option) for key, option in kwargs.items()}
    return AtenCall(
        node.name, name, function, convert(args), options, _submodule_of(node), expected, _size_bytes(value)
    )


def _operator_name(target: Any) -> str:
    if hasattr(target, "namespace"):
        return f"{target.namespace}.{target.__name__.removesuffix('.default')}"
    return str(getattr(target, "__name__", target))


def _submodule_of(node: Any) -> str:
    """Return the name of the innermost submodule that was running when the node was recorded."""
    names = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(names[-1]) if names else ""


def _with_defaults(schema: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional and the keyword arguments that a lowering receives."""
    positional, keywords = list(args), {}
    for parameter in schema.arguments[len(args) :]:
        value = kwargs.get(parameter.name, parameter.default_value)
        if not parameter.kwarg_only:
            positional.append(value)
        elif parameter.name not in IGNORED_ARGUMENTS:
            keywords[parameter.name] = value
    return positional, keywords


@functools.cache
def _takes_keyword(lowering: Callable[..., Any], name: str) -> bool:
    parameter = inspect.signature(lowering).parameters.get(name)
    return parameter is not None and parameter.kind is parameter.KEYWORD_ONLY


def _storage_of(value: Any) -> dict[str, Any]:
    """Return the arguments `dim_order` and `offset`, which say how torch would store a tensor."""
    lengths, strides = ([n if type(n) is int else n.node.hint for n in each] for each in (value.shape, value.stride()))
    if None in lengths or None in strides or type(value.storage_offset()) is not int:
        raise UnimplementedError("its input's place in memory is not known before the model runs")
    order = sorted(range(value.ndim), key=lambda axis: -strides[axis])
    dense_strides = {axis: math.prod(lengths[inner] for inner in order[rank + 1 :]) for rank, axis in enumerate(order)}
    if 0 not in lengths and any(lengths[axis] > 1 and strides[axis] != dense_strides[axis] for axis in order):
        raise UnimplementedError("its input is a view with gaps or overlaps, so call contiguous() on it first")
    return {"dim_order": order, "offset": value.storage_offset()}


def _spec_of(value: Any) -> Spec | None:
    """Return the dtype and shape of the fake tensor that the export recorded, or None for any other value."""
    if not isinstance(value, torch.Tensor):
        return None
    if value.layout != torch.strided:
        raise UnimplementedError("eagerly has no sparse tensors")
    return Spec(numpy_dtype(value.dtype), tuple([length if type(length) is int else UNKNOWN for length in value.shape]))


def _size_bytes(value: Any) -> int:
    """Return the size of a result for the example arguments. A length that depends on data counts as 1."""
    tensors = [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    return sum(
        tensor.itemsize * math.prod(length if type(length) is int else length.node.hint or 1 for length in tensor.shape)
        for tensor in tensors
    )
