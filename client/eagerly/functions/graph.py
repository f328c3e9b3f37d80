"""A traced function as data. Nothing here can be changed: `replace` makes another."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from eagerly.runtime.handles import TensorMeta
from eagerly.runtime.operations import Operation, checked_operation
from eagerly.runtime.scopes import Device
from eagerly.runtime.topology import Topology
from eagerly.streams.locations import caller_location
from eagerly.streams.stream import next_id
from eagerly_core.cluster.names import DeviceName
from eagerly_core.errors import OutOfRangeError
from eagerly_core.ops import kernels, shapes
from eagerly_core.ops.op import ONE_OR_MORE, Attributes, Op
from eagerly_core.ops.specs import DType, Scalar, Shape

T = TypeVar("T")

COND, WHILE = (
    Operation(Op(name, kernels.first, ONE_OR_MORE, "", shapes.first), {}, "{}") for name in ("cond", "while_loop")
)
"""A cond's input is its condition. A loop's inputs, and its body's outputs, are a condition and then the state."""


class _CachedProperty(Generic[T]):
    """A `functools.cached_property` without a lock. Two threads may both compute the value, with equal results.

    In Python 3.11 the standard one holds a lock that all instances share. `Node.needs` and `Graph.free` call each
    other, so two threads that trace at once would take the two locks in opposite orders and deadlock.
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
    """Stands where a handle would, while a function is traced."""

    meta: TensorMeta
    trace: Any = None
    body: object = None  # The trace's, a branch's or a loop's, as it was made.
    id: int = field(default_factory=next_id)

    @property
    def dtype(self) -> DType:
        return self.meta.spec.dtype

    @property
    def shape(self) -> Shape:
        return self.meta.spec.shape

    def locate(self) -> Device:
        device: Device = self.trace.locate(self)
        return device

    def __repr__(self) -> str:
        return f"<{self.meta.spec}>"


@dataclass(frozen=True, eq=False)
class Node:
    operation: Operation
    inputs: tuple[Symbol | Scalar, ...]
    outputs: tuple[Symbol, ...]
    request: DeviceName  # As named inside the function, to be completed from the scope of each call.
    topology: Topology | None
    colocate_with: Symbol | None  # Runs where that is, whatever the scope.
    location: int
    bodies: "tuple[Graph, ...]" = ()  # They may use any value from before this node.

    @property
    def op(self) -> str:
        return self.operation.op.name

    @property
    def attributes(self) -> Attributes:
        return MappingProxyType(self.operation.attributes)

    @property
    def device(self) -> str:
        return str(self.request)

    @_CachedProperty
    def needs(self) -> list[Symbol]:
        operands = [operand for operand in self.inputs if isinstance(operand, Symbol)]
        return list(dict.fromkeys(operands + [symbol for body in self.bodies for symbol in body.free]))

    @_CachedProperty
    def has_effects(self) -> bool:
        is_stateful = self.operation.op.stateful and self.op != "read"
        return is_stateful or any(node.has_effects for body in self.bodies for node in body.nodes)

    def replace(
        self,
        *,
        op: str | None = None,
        attributes: Attributes | None = None,
        inputs: Sequence[Symbol | Scalar] | None = None,
        device: str | None = None,
        bodies: "Sequence[Graph] | None" = None,
    ) -> "Node":
        """A node with the same outputs, which must keep their dtypes and shapes."""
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

    def with_input(self, at: int, value: Symbol | Scalar) -> "Node":
        if not 0 <= at < len(self.inputs):
            raise OutOfRangeError(f"This {self.op} has {len(self.inputs)} inputs, so it has none numbered {at}.")
        return self.replace(inputs=[*self.inputs[:at], value, *self.inputs[at + 1 :]])

    def __repr__(self) -> str:
        return f"<{self.op}{self.inputs}>"


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Symbol, ...]
    nodes: tuple[Node, ...]  # In the order of the Python, which every task keeps.
    outputs: tuple[Symbol, ...]
    name: str = ""

    @_CachedProperty
    def free(self) -> list[Symbol]:
        """What a body uses from outside."""
        defined = {*self.inputs, *(symbol for node in self.nodes for symbol in node.outputs)}
        used = [*(symbol for node in self.nodes for symbol in node.needs), *self.outputs]
        return [symbol for symbol in dict.fromkeys(used) if symbol not in defined]

    def walk(self) -> Iterator[Node]:
        """Every node, with those in bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def replace(self, **changes: Sequence[Any]) -> "Graph":
        """A graph with other `nodes` or `outputs`."""
        frozen: dict[str, Any] = {name: tuple(items) for name, items in changes.items()}
        return dataclasses.replace(self, **frozen)

    @staticmethod
    def node(op: str, *inputs: Symbol | Scalar, **attributes: Any) -> Node:
        """A new node, to put among the nodes."""
        operation = checked_operation(op, attributes)
        result = Symbol(TensorMeta(operation.infer(inputs), None, False))
        return Node(operation, inputs, (result,), DeviceName(), None, None, caller_location(0))
