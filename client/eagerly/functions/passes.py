"""Graph rewrites, which run on the client once for each trace, before the graph is placed.

The built-in passes fold constants, merge common subexpressions and remove unused ops. Users' passes follow in order of
registration. A `Symbol` stands for one value in a graph.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np

from eagerly.functions.checking import check_graph
from eagerly.functions.graph import Graph, Node, Symbol
from eagerly.runtime.handles import TensorMeta
from eagerly.runtime.operations import ALIAS, operation
from eagerly.runtime.state import PASSES
from eagerly.tensors.structures import Constant
from eagerly_core.cluster.names import DeviceName
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import InterruptSafeBlock, reraise_if_from_signal_handler
from eagerly_core.ops.specs import Scalar, is_half


class Pass(InterruptSafeBlock):
    """The registration of a graph rewrite, which `register_pass` returns.

    It can be used as a context manager, which unregisters the rewrite at the end of the block.

    Args:
        rewrite: The function that rewrites a graph.
    """

    def __init__(self, rewrite: Callable[[Graph], Graph | None]) -> None:
        self._rewrite = rewrite

    def __call__(self, graph: Graph) -> Graph:
        """Apply the rewrite to a graph, and validate the result.

        Args:
            graph: The graph of a traced function.

        Returns:
            The rewritten graph, or the same graph if the rewrite returned None.

        Raises:
            InvalidArgumentError: The result is malformed, or has other inputs, output dtypes or output shapes.
        """
        rewritten = self._rewrite(graph)
        if rewritten is None:
            return graph
        try:
            if not isinstance(rewritten, Graph):
                raise InvalidArgumentError(f"it is a {type(rewritten).__name__}. Return graph.replace(...), or None")
            check_graph(rewritten)
            if rewritten.inputs != graph.inputs or _specs(rewritten) != _specs(graph):
                raise InvalidArgumentError("it must keep the inputs, and the dtype and shape of each output")
        except InvalidArgumentError as error:
            name = getattr(self._rewrite, "__name__", self._rewrite)
            raise InvalidArgumentError(f"The pass {name} gave a bad graph for {graph.name}: {error}") from None
        return rewritten

    def remove(self) -> None:
        """Unregister the rewrite. Graphs that were already traced keep its changes."""
        PASSES.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def _exit_effect(self) -> Callable[[], object]:
        """Return what `__exit__` calls. It is `remove` as a C callable, which Ctrl-C cannot interrupt halfway."""
        return functools.partial(PASSES.pop, self, None)


def register_pass(rewrite: Callable[[Graph], Graph | None]) -> Pass:
    """Register a function that inspects or rewrites every graph that is traced from now on, in any thread.

    The function runs in this process, once for each trace, before the graph's ops are assigned to devices.

    Args:
        rewrite: A function that takes a `Graph` and returns a new one, or None to leave it unchanged. The new graph
            must keep the inputs, and the dtype and shape of each output.

    Returns:
        A `Pass`. To unregister the function, call its `remove` method or use it in a `with` statement.

    Raises:
        InvalidTypeError: `rewrite` is not callable.

    Example:
        ```python
        def add_to_subtract(graph):
            nodes = [node.replace(op="subtract") if node.op == "add" else node for node in graph.nodes]
            return graph.replace(nodes=nodes)

        with eg.register_pass(add_to_subtract):
            assert int(eg.function(lambda x: x + 1)(xp.asarray(5))) == 4
        ```
    """
    if not callable(rewrite):
        raise InvalidTypeError(f"register_pass takes a function of a graph, not {rewrite!r}.")
    registration = Pass(rewrite)
    PASSES[registration] = None  # The dict serves as an ordered set.
    return registration


def run_passes(graph: Graph) -> Graph:
    """Simplify a newly traced graph, and then apply the registered passes to it."""
    graph = prune(_merge_common_subexpressions(_fold_constants(graph, constants={}), merged={}), is_placed=False)
    for graph_pass in list(PASSES):
        graph = graph_pass(graph)
    return _with_distinct_outputs(graph)


def _with_distinct_outputs(graph: Graph) -> Graph:
    """Insert an alias op for each output that is also an input or an earlier output.

    A gradient tape identifies a tensor by its handle, the reference to its data. Two results that shared a handle would
    share one gradient, so every result of a call needs a handle of its own.
    """
    seen, nodes, outputs = set(graph.inputs), list(graph.nodes), []
    for output in graph.outputs:
        outputs.append(
            Symbol(TensorMeta(output.meta.spec, device=None, is_resource=False)) if output in seen else output
        )
        if output in seen:
            nodes.append(
                Node(ALIAS, (output,), (outputs[-1],), DeviceName(), topology=None, colocate_with=None, location=0)
            )
        seen.add(output)
    return graph.replace(nodes=nodes, outputs=outputs)


def prune(graph: Graph, is_placed: bool) -> Graph:
    """Return the graph without the nodes that no output or side effect depends on.

    Args:
        graph: The graph to prune. The bodies of its branches and loops are pruned too.
        is_placed: Whether devices have been assigned. Until then, a value that a needed node is colocated with is kept,
            because placement needs to know that value's device.
    """
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.has_effects or not needed.isdisjoint(node.outputs):
            inner_nodes = [inner_node for body in node.bodies for inner_node in body.walk()]
            node = node.replace(bodies=[prune(body, is_placed) for body in node.bodies]) if node.bodies else node
            kept.append(node)
            needed.update(
                node.used_symbols,
                [
                    kept_node.colocate_with
                    for kept_node in (node, *inner_nodes)
                    if kept_node.colocate_with and not is_placed
                ],
            )
    return graph.replace(nodes=kept[::-1])


def _fold_constants(graph: Graph, constants: dict[Any, Node]) -> Graph:
    """Replace each elementwise op on constants with the constant that it computes.

    A constant is the result of a `full` op with a Python scalar, so the graph holds one number for it whatever its
    size. `constants` maps each such result to its node. Nested bodies share this dict.
    """
    nodes = []
    for node in graph.nodes:
        if node.bodies:
            node = node.replace(bodies=[_fold_constants(body, constants) for body in node.bodies])
        elif (value := _constant_value(node, constants)) is not None:
            full = operation("full", shape=node.outputs[0].shape, dtype=node.outputs[0].dtype.name)
            node = dataclasses.replace(node, operation=full, inputs=(value,))
        if node.op == "full" and not node.used_symbols:
            constants[node.outputs[0]] = node
        nodes.append(node)
    return graph.replace(nodes=nodes)


def _constant_value(node: Node, constants: dict[Any, Node]) -> Scalar | None:
    """Return the value of every element of a node's result, or None if the node must run on its task."""
    op = node.operation.op
    if op.is_custom or not (op.is_elementwise or op.name == "astype") or node.operation.is_colocated:
        return None
    for symbol in node.used_symbols:
        source = constants.get(symbol)
        # An operand that was made under another device scope could decide where the node runs.
        if source is None or _requested_device(source) != _requested_device(node):
            return None
    if any(is_half(symbol.dtype) for symbol in (*node.used_symbols, *node.outputs)):  # Tasks widen these to float32.
        return None
    try:
        with np.errstate(all="raise"):
            operands = [
                np.asarray(constants[operand].inputs[0], operand.dtype) if isinstance(operand, Symbol) else operand
                for operand in node.inputs
            ]
            value: Scalar = op.kernel(*operands, **node.attributes).item()
    except (ArithmeticError, TypeError, ValueError) as error:  # The task reports any error when the op runs.
        reraise_if_from_signal_handler(error)
        return None
    return value


def _requested_device(node: Node) -> Hashable:
    return node.request, node.topology, node.colocate_with


def _merge_common_subexpressions(graph: Graph, merged: dict[Any, Symbol]) -> Graph:
    """Remove each stateless op that repeats an earlier op with the same operands and device request.

    `merged` maps the result of each removed op to the result that replaces it. Nested bodies share this dict.
    """
    first_results: dict[Hashable, Symbol] = {}
    nodes = []
    for node in graph.nodes:
        node = dataclasses.replace(
            node,
            inputs=tuple([merged.get(operand, operand) for operand in node.inputs]),
            colocate_with=merged.get(node.colocate_with, node.colocate_with),
            bodies=tuple([_merge_common_subexpressions(body, merged) for body in node.bodies]),
        )
        # `Constant` keeps apart scalars that Python considers equal, such as 1 and 1.0.
        values = [operand if isinstance(operand, Symbol) else Constant(operand) for operand in node.inputs]
        key = node.operation, node.request, node.topology, node.colocate_with, *values
        # `setdefault` returns this node's own output exactly if it is the first node with this key.
        if node.bodies or node.operation.op.stateful or first_results.setdefault(key, *node.outputs) in node.outputs:
            nodes.append(node)
        else:
            merged[node.outputs[0]] = first_results[key]
    return graph.replace(nodes=nodes, outputs=[merged.get(output, output) for output in graph.outputs])


def _specs(graph: Graph) -> list[Hashable]:
    return [output.meta.spec for output in graph.outputs]
