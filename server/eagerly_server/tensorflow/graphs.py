"""Compiles a TensorFlow function into a graph that `executor.py` can run, and refuses what it cannot run.

A client registers every function on every task, including functions that will never run there. So a function is
compiled at its first call. The functions that it calls are compiled with it, so that a refusal precedes every side
effect.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from eagerly_core.cluster.names import DeviceName
from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_protos.tensorflow_graph_pb2 import FunctionDef, NodeDef
from eagerly_server.tensorflow import refusals
from eagerly_server.tensorflow.attributes import SerialisedAttributes, attribute, bind
from eagerly_server.tensorflow.kernels.table import TENSORFLOW_OPS, KernelEnvironment
from eagerly_server.tensorflow.rendezvous import key_prefix

MAX_CALL_DEPTH = 64
CONTROL = -1
"""The position of an edge that carries no value, and only orders two nodes."""


class Role(Enum):
    """How the executor treats a node. The comments give the node's `detail`."""

    KERNEL = auto()  # Its `BoundKernel`.
    ARGUMENT = auto()  # The position of the argument.
    RESULT = auto()  # The position of the result.
    SEND = auto()  # The prefix of the rendezvous key.
    RECEIVE = auto()  # The same.
    SWITCH = auto()  # The number of its outputs.
    MERGE = auto()  # Whether it is the `Merge` of a loop's variable.
    ENTER = auto()  # A `LoopEntry`.
    NEXT_ITERATION = auto()
    EXIT = auto()
    CALL = auto()  # A list with the graph to call.
    IF = auto()  # The graphs of the true and the false branch.
    CASE = auto()  # The graph of each branch.
    WHILE = auto()  # The graphs of the condition and the body.


ROLES = {
    **dict.fromkeys(["_Send", "_HostSend"], Role.SEND),
    **dict.fromkeys(["_Recv", "_HostRecv"], Role.RECEIVE),
    **dict.fromkeys(["Switch", "_SwitchN"], Role.SWITCH),
    "Merge": Role.MERGE,
    "Enter": Role.ENTER,
    "NextIteration": Role.NEXT_ITERATION,
    "Exit": Role.EXIT,
    **dict.fromkeys(["PartitionedCall", "StatefulPartitionedCall"], Role.CALL),
    **dict.fromkeys(["If", "StatelessIf"], Role.IF),
    **dict.fromkeys(["Case", "StatelessCase"], Role.CASE),
    **dict.fromkeys(["While", "StatelessWhile"], Role.WHILE),
}
"""The ops that the executor runs itself."""

_FUNCTION_ATTRIBUTES = {Role.CALL: ["f"], Role.IF: ["then_branch", "else_branch"], Role.WHILE: ["cond", "body"]}
_OUTPUT_NAMES = {"Switch": ("output_false", "output_true"), "Merge": ("output", "value_index")}


@dataclass(frozen=True)
class LoopEntry:
    """The attributes of an `Enter` op. A constant is given to every iteration, and any other value to the first."""

    frame_name: str
    is_constant: bool
    parallel_iterations: int


@dataclass(eq=False, slots=True)
class GraphNode:
    """One op of a compiled function.

    Attributes:
        name: The node's name in the function.
        role: How the executor treats it.
        detail: What `Role` gives for that role.
        value_count: The number of its inputs that carry values.
        edge_count: The number of all its inputs, including control edges.
        consumers: For each outgoing edge: the position of the output, the node that uses it, and the position of the
            input there. Both positions are `CONTROL` for a control edge.
    """

    name: str
    role: Role
    detail: Any = None
    value_count: int = 0
    edge_count: int = 0
    consumers: list[tuple[int, GraphNode, int]] = field(default_factory=list)


@dataclass(frozen=True)
class FunctionGraph:
    """A compiled function.

    Attributes:
        name: The function's name.
        roots: The nodes that have no inputs.
        argument_count: The number of arguments.
        result_count: The number of results.
        entry_counts: The number of `Enter` nodes of each loop, by the loop's frame name.
    """

    name: str
    roots: list[GraphNode]
    argument_count: int
    result_count: int
    entry_counts: Counter[str]


class GraphCompiler:
    """Compiles one function, and the functions that it calls.

    Args:
        look_up: Returns the definition of the function with a name, or None.
        environment: What the kernels may use of the context.
        own_task: This task, which must match every device that a node asks for.
    """

    def __init__(
        self, look_up: Callable[[str], FunctionDef | None], environment: KernelEnvironment, own_task: DeviceName
    ) -> None:
        self._look_up, self._environment, self._own_task = look_up, environment, own_task
        self._graphs: dict[str, FunctionGraph] = {}
        self._depth = 0

    def compile(self, name: str, is_component: bool = False) -> FunctionGraph:
        """Return a function's graph. All nodes of a component run, but only the needed nodes of any other function."""
        if name not in self._graphs:
            definition = self._look_up(name)
            if definition is None:
                raise InvalidArgumentError(f"The function {name[:200]} is not registered on this task.")
            if self._depth >= MAX_CALL_DEPTH:
                raise UnimplementedError(f"{name} is recursive, or its calls are nested over {MAX_CALL_DEPTH} deep.")
            refuse_xla(definition.attributes)
            self._depth += 1
            self._graphs[name] = self._build(definition, is_component)
            self._depth -= 1
        return self._graphs[name]

    def _build(self, definition: FunctionDef, is_component: bool) -> FunctionGraph:
        signature, defined = definition.signature, {node.name: node for node in definition.nodes}
        results = [definition.results[output.name] for output in signature.outputs]
        needed = defined if is_component else _ancestors(defined, [*results, *definition.side_effects.values()])
        arguments = {each.name: GraphNode(each.name, Role.ARGUMENT, at) for at, each in enumerate(signature.inputs)}
        nodes = {name: self._node(signature.name, node) for name, node in needed.items()}
        consumers = [(nodes[name], list(node.inputs)) for name, node in needed.items()]
        consumers += [(GraphNode("", Role.RESULT, position), [result]) for position, result in enumerate(results)]
        for consumer, inputs in consumers:
            for text in inputs:
                name, *output = text.removeprefix("^").split(":")
                producer = (nodes.get(name) if output else None) or arguments.get(name) or nodes.get(name)
                if producer is None:
                    raise InvalidArgumentError(f"The function {signature.name} uses {text!r}, which it lacks.")
                consumer.edge_count += 1
                if text.startswith("^"):
                    producer.consumers.append((CONTROL, consumer, CONTROL))
                else:
                    position = 0 if producer.role is Role.ARGUMENT else _output_position(defined[name].op, *output)
                    producer.consumers.append((position, consumer, consumer.value_count))
                    consumer.value_count += 1
                    if consumer.role is Role.MERGE and producer.role is Role.NEXT_ITERATION:
                        consumer.detail = True
        roots = [node for node in (*arguments.values(), *nodes.values()) if not node.edge_count]
        entry_counts = Counter(node.detail.frame_name for node in nodes.values() if node.role is Role.ENTER)
        return FunctionGraph(signature.name, roots, len(arguments), len(results), entry_counts)

    def _node(self, function: str, node: NodeDef) -> GraphNode:
        attributes, role = node.attributes, ROLES.get(node.op)
        if node.device and not DeviceName.parse(node.device)._replace(type=None, number=None).matches(self._own_task):
            raise refusals.splitting(function, f"places the op {node.name} on {node.device}")
        refuse_xla(attributes)
        if role is None and node.op not in TENSORFLOW_OPS and self._look_up(node.op):
            return GraphNode(node.name, Role.CALL, [self.compile(node.op)])
        if role is None:
            return GraphNode(node.name, Role.KERNEL, bind(node.op, attributes, self._environment))
        if role is Role.SEND or role is Role.RECEIVE:
            return GraphNode(node.name, role, key_prefix(attributes))
        if role is Role.MERGE:
            return GraphNode(node.name, role, False)
        if role is Role.SWITCH:
            return GraphNode(node.name, role, attribute(attributes, "num_outs", 2))
        if role is Role.ENTER:
            options = attribute(attributes, "is_constant", False), attribute(attributes, "parallel_iterations", 10)
            return GraphNode(node.name, role, LoopEntry(attribute(attributes, "frame_name"), *options))
        names = [attribute(attributes, name) for name in _FUNCTION_ATTRIBUTES.get(role, [])]
        names += attribute(attributes, "branches") if role is Role.CASE else []
        return GraphNode(node.name, role, list(map(self.compile, names)))


def refuse_xla(attributes: SerialisedAttributes) -> None:
    """Raise UnimplementedError if a function or a call has the attribute that `jit_compile=True` sets."""
    if attribute(attributes, "_XlaMustCompile", False):
        raise refusals.xla()


def _ancestors(nodes: dict[str, NodeDef], references: list[str]) -> dict[str, NodeDef]:
    """Return the nodes that the references name or depend on, in their original order."""
    found = set()
    while references:
        name = references.pop().removeprefix("^").partition(":")[0]
        if name in nodes and name not in found:
            found.add(name)
            references += nodes[name].inputs
    return {name: node for name, node in nodes.items() if name in found}


def _output_position(op: str, output: str = "", index: str = "0") -> int:
    """Return the position among an op's results of the value that "node:output:index" names."""
    names = TENSORFLOW_OPS[op].outputs if op in TENSORFLOW_OPS else _OUTPUT_NAMES.get(op, ())
    return (names.index(output) if names else 0) + int(index)
