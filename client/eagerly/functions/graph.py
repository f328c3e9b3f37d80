"""The graph of a traced function, which is also what users' passes see.

A `Graph` is a sequence of `Node`s, and `Symbol`s are the values that flow between them. Each symbol is defined once, as
a graph's input or a node's output. A branch or a loop is one node, whose *bodies* are nested graphs. Graphs and nodes
are immutable: their `replace` methods return changed copies.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from eagerly.runtime.handles import TensorMeta
from eagerly.runtime.operations import Operation, checked_operation
from eagerly.runtime.scopes import Device
from eagerly.runtime.topology import Topology
from eagerly.streams.buffer import next_id
from eagerly.streams.locations import caller_location
from eagerly_core.cluster.names import DeviceName
from eagerly_core.errors import OutOfRangeError
from eagerly_core.ops import kernels, shapes
from eagerly_core.ops.op import ONE_OR_MORE, Attributes, Op
from eagerly_core.ops.specs import UNKNOWN, DType, Scalar, Shape, Spec

T = TypeVar("T")

COND, WHILE = (
    Operation(
        Op(name, kernels.first, ONE_OR_MORE, attribute_names="", shape_rule=shapes.first),
        attributes={},
        packed_attributes="{}",
    )
    for name in ("cond", "while_loop")
)
"""The operations of branch and loop nodes. Their kernel and shape rule are placeholders that never run.

A branch's only input is its condition. A loop's inputs, and its body's outputs, are a condition and then the state.
"""


ASSUMED_LENGTH = 256
"""Where a value's size guides placement, flow control or the reuse of memory, its unknown lengths multiply to this."""


def assumed_spec(spec: Spec) -> Spec:
    """Return a spec of the size that a value is assumed to have. It is `spec` itself if every length is known."""
    if UNKNOWN not in spec.shape:
        return spec
    return Spec(spec.dtype, (ASSUMED_LENGTH, *[length for length in spec.shape if length is not UNKNOWN]))


class _CachedProperty(Generic[T]):
    """A `functools.cached_property` without a lock. Two threads may both compute the value, with equal results.

    In Python 3.11 the standard one holds a lock that all instances share. `Node.used_symbols` and `Graph.free` call
    each other, so two threads that trace at once would take the two locks in opposite orders and deadlock.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


@dataclass(eq=False, slots=True)
class Symbol:
    """A value in a graph. During tracing, a tensor holds a symbol in place of a handle to real data.

    Passes use `dtype` and `shape`. The other attributes serve the tracer.

    Attributes:
        meta: The value's dtype and shape, and whether it is a variable. It names no device.
        trace: The `Recorder` that created the symbol, or None if the symbol was created outside tracing.
        body: An object whose identity marks the function, branch or loop body in which the symbol was created.
        id: The number by which encoded instructions refer to the value.
    """

    meta: TensorMeta
    trace: Any = None
    body: object = None
    id: int = field(default_factory=next_id)

    @property
    def dtype(self) -> DType:
        """The value's element type."""
        return self.meta.spec.dtype

    @property
    def shape(self) -> Shape:
        """The value's shape. A length is None if it depends on data, or if the `input_signature` leaves it open."""
        return self.meta.spec.shape

    def locate(self) -> Device:
        """Return the device that the value will be on. This is valid only while its function is being traced."""
        device: Device = self.trace.locate(self)
        return device

    def __repr__(self) -> str:
        return f"<{self.meta.spec}>"


@dataclass(frozen=True, eq=False)
class Node:
    """One op, branch or loop in a graph. Create a new node with `Graph.node`.

    Passes use `op`, `attributes`, `device`, `inputs`, `outputs` and `bodies`. The other attributes serve placement and
    error messages.

    Attributes:
        operation: The op together with its attributes.
        inputs: The operands, as symbols and Python scalars.
        outputs: The symbols that the node defines.
        request: The device name that was in effect inside the function. It may be partial, and the device scope of
            each call fills in the rest.
        topology: The devices of the context (a connection to a cluster) that `request` refers to, or None for the
            caller's context.
        colocate_with: A symbol on whose device the node runs regardless of the scope, or None.
        location: The encoded source location of the line that issued the op.
        bodies: The true and false branches of a `cond`, or the body of a `while_loop`. A body may use any value that is
            defined before this node.
    """

    operation: Operation
    inputs: tuple[Symbol | Scalar, ...]
    outputs: tuple[Symbol, ...]
    request: DeviceName
    topology: Topology | None
    colocate_with: Symbol | None
    location: int
    bodies: tuple[Graph, ...] = ()

    @property
    def op(self) -> str:
        """The op's name, such as "add", "cond" or "while_loop"."""
        return self.operation.op.name

    @property
    def attributes(self) -> Attributes:
        """A read-only mapping of the op's parameters that are not tensors, such as `axis`."""
        return MappingProxyType(self.operation.attributes)

    @property
    def device(self) -> str:
        """The device name that the function requested for this node. It may be partial or empty."""
        return str(self.request)

    @_CachedProperty
    def used_symbols(self) -> list[Symbol]:
        """The distinct symbols that the node uses, in order.

        Unlike `inputs`, this leaves out Python scalars, and includes the outer values that the node's bodies use.
        """
        operands = [operand for operand in self.inputs if isinstance(operand, Symbol)]
        return list(dict.fromkeys(operands + [symbol for body in self.bodies for symbol in body.free]))

    @_CachedProperty
    def has_effects(self) -> bool:
        """Whether the node or one of its bodies has a side effect. Reading a variable does not count as one."""
        is_stateful = self.operation.op.stateful and self.op != "read"
        return is_stateful or any(node.has_effects for body in self.bodies for node in body.nodes)

    def replace(
        self,
        *,
        op: str | None = None,
        attributes: Attributes | None = None,
        inputs: Sequence[Symbol | Scalar] | None = None,
        device: str | None = None,
        bodies: Sequence[Graph] | None = None,
    ) -> Node:
        """Return a copy of the node with some parts changed. An argument that is None leaves its part unchanged.

        The copy defines the same output symbols, so it must produce the same dtypes and shapes.

        Args:
            op: The name of another op.
            attributes: The attributes that replace all of the current ones.
            inputs: The new operands, as symbols and Python scalars.
            device: The device name to request, which may be partial.
            bodies: The new bodies of a branch or a loop.

        Returns:
            The new node.
        """
        changes: dict[str, Any] = {}
        if op is not None or attributes is not None:
            new_attributes, original = self.attributes if attributes is None else attributes, self.operation
            changes["operation"] = checked_operation(
                op or self.op, new_attributes, original.is_colocated, original.returns_resource
            )
        if device is not None:
            changes.update(request=DeviceName.parse(device), topology=None, colocate_with=None)
        changes.update(
            {name: tuple(items) for name, items in [("inputs", inputs), ("bodies", bodies)] if items is not None}
        )
        return dataclasses.replace(self, **changes)

    def with_input(self, at: int, value: Symbol | Scalar) -> Node:
        """Return a copy of the node with one input replaced.

        Args:
            at: The input's position, counted from 0.
            value: The symbol or Python scalar to use there.

        Returns:
            The new node.

        Raises:
            OutOfRangeError: The node has no input at that position.
        """
        if not 0 <= at < len(self.inputs):
            raise OutOfRangeError(f"This {self.op} has {len(self.inputs)} inputs, so it has none numbered {at}.")
        return self.replace(inputs=[*self.inputs[:at], value, *self.inputs[at + 1 :]])

    def __repr__(self) -> str:
        return f"<{self.op}{self.inputs}>"


@dataclass(frozen=True, eq=False)
class Graph:
    """The ops of a traced function, or of the body of a branch or a loop.

    Attributes:
        inputs: For a function, its tensor arguments and then its captured tensors. For a loop's body, the state.
        nodes: The ops in the order in which they were traced. Every task runs its side effects in this order.
        outputs: The values that the graph returns.
        name: The function's name. It is empty for a body.
    """

    inputs: tuple[Symbol, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Symbol, ...]
    name: str = ""

    @_CachedProperty
    def free(self) -> list[Symbol]:
        """The symbols that this graph uses but does not define. A body takes them from the enclosing graphs."""
        defined = {*self.inputs, *(symbol for node in self.nodes for symbol in node.outputs)}
        used = [*(symbol for node in self.nodes for symbol in node.used_symbols), *self.outputs]
        return [symbol for symbol in dict.fromkeys(used) if symbol not in defined]

    def walk(self) -> Iterator[Node]:
        """Yield every node, including the nodes in the bodies of branches and loops."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def replace(self, **changes: Sequence[Any]) -> Graph:
        """Return a copy of the graph with other nodes or outputs.

        Args:
            **changes: New sequences for `nodes`, for `outputs`, or for both.

        Returns:
            The new graph.
        """
        frozen: dict[str, Any] = {name: tuple(items) for name, items in changes.items()}
        return dataclasses.replace(self, **frozen)

    @staticmethod
    def node(op: str, *inputs: Symbol | Scalar, **attributes: Any) -> Node:
        """Create a node with one output. To add it to a graph, include it in `replace(nodes=...)`.

        Args:
            op: The op's name, such as "multiply".
            *inputs: The operands, as symbols and Python scalars.
            **attributes: The op's parameters that are not tensors, such as `axis`.

        Returns:
            The new node. The dtype and shape of its output are inferred from the inputs.
        """
        operation = checked_operation(op, attributes)
        result = Symbol(TensorMeta(operation.infer(inputs), device=None, is_resource=False))
        location = caller_location()
        return Node(operation, inputs, (result,), DeviceName(), topology=None, colocate_with=None, location=location)
