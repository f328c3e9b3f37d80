"""A traced function as data."""

from collections.abc import Callable
from dataclasses import dataclass, field

from eagerly.runtime.handles import Kind
from eagerly.runtime.operations import Operation
from eagerly.runtime.topology import Place, Topology
from eagerly.streams.stream import next_id
from eagerly_core.cluster.names import DeviceName
from eagerly_core.ops.specs import Scalar


@dataclass(eq=False, slots=True)
class Symbol:
    """Stands where a handle would, while a function is traced."""

    kind: Kind
    locator: Callable[["Symbol"], Place]
    id: int = field(default_factory=next_id)

    def locate(self) -> Place:
        return self.locator(self)


@dataclass(frozen=True, slots=True)
class Node:
    operation: Operation
    operands: tuple[Symbol | Scalar, ...]
    result: Symbol
    request: DeviceName  # As named inside the function, to be completed from the scope of each call.
    topology: Topology | None
    site: int

    @property
    def symbols(self) -> list[Symbol]:
        return [operand for operand in self.operands if isinstance(operand, Symbol)]


@dataclass(frozen=True, slots=True)
class Graph:
    inputs: list[Symbol]
    nodes: list[Node]  # In the order of the Python, which every task keeps.
    outputs: list[Symbol]
