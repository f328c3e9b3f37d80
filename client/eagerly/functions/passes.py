"""What is done to a graph once, on the caller, before it is placed."""

import dataclasses
from collections.abc import Hashable

from eagerly.functions.graph import Graph, Symbol
from eagerly.functions.structures import Constant


def simplify(graph: Graph) -> Graph:
    return prune(merge_common_subexpressions(graph))


def merge_common_subexpressions(graph: Graph) -> Graph:
    first_results: dict[Hashable, Symbol] = {}
    merged: dict[Symbol, Symbol] = {}
    nodes = []
    for node in graph.nodes:
        operands = tuple([merged.get(it, it) if isinstance(it, Symbol) else it for it in node.operands])
        values = [it if isinstance(it, Symbol) else Constant(it) for it in operands]
        key = node.operation, node.request, node.topology, *values
        if node.operation.op.stateful or first_results.setdefault(key, node.result) is node.result:
            nodes.append(dataclasses.replace(node, operands=operands))
        else:
            merged[node.result] = first_results[key]
    return Graph(graph.inputs, nodes, [merged.get(output, output) for output in graph.outputs])


def prune(graph: Graph) -> Graph:
    """Keeps what an output or a side effect needs."""
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.result in needed or (node.operation.op.stateful and node.operation.op.name != "read"):
            kept.append(node)
            needed.update(node.symbols)
    return Graph(graph.inputs, kept[::-1], graph.outputs)
