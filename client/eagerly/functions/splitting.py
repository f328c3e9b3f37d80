"""Cuts a placed graph into one part for each task, with a send and a receive wherever a value crosses."""

from collections.abc import Sequence
from typing import NamedTuple

from eagerly.functions.graph import COND, WHILE, Graph, Node, Symbol
from eagerly.functions.placing import Placer
from eagerly.runtime.operations import operation
from eagerly.runtime.topology import PhysicalDevice
from eagerly.streams.stream import Stream, next_id


class Compute(NamedTuple):
    node: Node
    device: PhysicalDevice


class Send(NamedTuple):
    value: Symbol
    transfer: Symbol  # What the receiver calls it.
    target: "TaskPartition"


class Receive(NamedTuple):
    transfer: Symbol
    source: "TaskPartition"


class ControlFlow(NamedTuple):
    """One task's share of a branch or a loop. Every task has the same number for it."""

    node: Node
    number: int
    bodies: "list[TaskPartition]"
    inputs: list[Symbol]
    outputs: list[Symbol]


Step = Compute | Send | Receive | ControlFlow


class TaskPartition:
    def __init__(self, device: PhysicalDevice) -> None:
        self.device = device
        self.inputs: list[Symbol] = []
        self.outputs: list[Symbol] = []
        self._groups: list[list[Step]] = [[]]  # A step, and the sends of what it makes, which go at once.
        self._group_of: dict[Symbol, list[Step]] = {}

    @property
    def steps(self) -> list[Step]:
        return [step for group in self._groups for step in group]

    def has(self, symbol: Symbol) -> bool:
        return symbol in self._group_of

    def add_input(self, symbol: Symbol) -> None:
        self.inputs.append(symbol)
        self._group_of[symbol] = self._groups[0]

    def add_step(self, step: Step, results: Sequence[Symbol]) -> None:
        self._groups.append([step])
        self._group_of.update(dict.fromkeys(results, self._groups[-1]))

    def send(self, value: Symbol, transfer: Symbol, target: "TaskPartition") -> None:
        self._group_of[value].append(Send(value, transfer, target))
        target.add_step(Receive(transfer, self), [transfer])


def split(graph: Graph, placer: Placer) -> list[TaskPartition]:
    """The graph's own inputs are not sent by the parts: the call brings each to where it is needed."""
    splitter = _Splitter(placer)
    splitter.add_nodes(graph)
    for output in dict.fromkeys(graph.outputs):
        if output in splitter.producers:
            splitter.producers[output].outputs.append(output)
    return list(splitter.partitions.values())


class _Splitter:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self.partitions: dict[Stream, TaskPartition] = {}
        self.producers: dict[Symbol, TaskPartition] = {}

    def partition_on(self, device: PhysicalDevice) -> TaskPartition:
        return self.partitions.get(device.stream) or self.partitions.setdefault(device.stream, TaskPartition(device))

    def make_available(self, symbol: Symbol, partition: TaskPartition) -> Symbol:
        """What was made outside this graph becomes an input."""
        if not partition.has(symbol):
            if symbol in self.producers:
                self.producers[symbol].send(symbol, symbol, partition)
            else:
                partition.add_input(symbol)
        return symbol

    def add_nodes(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.operation is COND:
                self._add_branch(node)
            elif node.operation is WHILE:
                self._add_loop(node)
            else:
                self._add(Compute(node, device := self._placer.devices[node]), device, node.needs, node.outputs)

    def _add(self, step: Step, device: PhysicalDevice, inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> None:
        partition = self.partition_on(device)
        for symbol in inputs:
            self.make_available(symbol, partition)
        partition.add_step(step, outputs)
        self.producers.update(dict.fromkeys(outputs, partition))

    def _add_outputs(self, values: Sequence[Symbol], destinations: Sequence[Symbol]) -> None:
        """Each of a body's values becomes an output of the task on which its destination lives."""
        for value, destination in zip(values, destinations, strict=True):
            partition = self.partition_on(self._placer.device_of(destination))
            partition.outputs.append(self.make_available(value, partition))

    def _symbols_on(self, device: PhysicalDevice, symbols: Sequence[Symbol]) -> list[Symbol]:
        return [symbol for symbol in symbols if self._placer.device_of(symbol).stream is device.stream]

    def _add_branch(self, node: Node) -> None:
        number, branches = next_id(), [_Splitter(self._placer) for _ in node.bodies]
        for branch, body in zip(branches, node.bodies, strict=True):
            branch.add_nodes(body)
            branch._add_outputs(body.outputs, node.outputs)
        for device in {
            stream: partition.device for branch in branches for stream, partition in branch.partitions.items()
        }.values():
            first, second = bodies = [branch.partition_on(device) for branch in branches]
            first.inputs = second.inputs = list(dict.fromkeys(first.inputs + second.inputs))
            inputs, outputs = [node.needs[0], *first.inputs], self._symbols_on(device, node.outputs)
            self._add(ControlFlow(node, number, bodies, inputs, outputs), device, inputs, outputs)

    def _add_loop(self, node: Node) -> None:
        (body,), number, inner = node.bodies, next_id(), _Splitter(self._placer)
        for symbol in body.inputs:
            inner.producers[symbol] = inner.partition_on(self._placer.device_of(symbol))
            inner.producers[symbol].add_input(symbol)
        inner.add_nodes(body)
        inner._add_outputs(body.outputs[1:], body.inputs)
        current_condition = inner._broadcast_condition(node, body.outputs[0])
        initial_values = dict(
            zip(
                [current_condition, *body.inputs],
                [operand for operand in node.inputs if isinstance(operand, Symbol)],
                strict=True,
            )
        )
        for partition in inner.partitions.values():
            partition.inputs.sort(key=lambda symbol: symbol is not current_condition)
            inputs, outputs = (
                [initial_values.get(symbol, symbol) for symbol in partition.inputs],
                self._symbols_on(partition.device, node.outputs),
            )
            self._add(ControlFlow(node, number, [partition], inputs, outputs), partition.device, inputs, outputs)

    def _broadcast_condition(self, loop: Node, condition: Symbol) -> Symbol:
        """Returns what a turn calls the condition that began it.

        Every task answers that to the one that makes the next, so none runs ahead, and one's failure ends all.
        """
        leader = self.producers.get(condition) or self.partition_on(self._placer.device_of(condition))
        current_condition, next_condition, acknowledgements = Symbol(condition.meta), Symbol(condition.meta), []
        for partition in self.partitions.values():
            partition.add_input(current_condition)
            if partition is not leader:
                acknowledgements.append(Symbol(condition.meta))
                partition.send(current_condition, acknowledgements[-1], leader)
        if acknowledgements:
            join = Node(
                operation("after"),
                (condition, *acknowledgements),
                (next_condition,),
                loop.request,
                None,
                None,
                loop.location,
            )
            self._add(Compute(join, leader.device), leader.device, join.needs, join.outputs)
        for partition in self.partitions.values():
            partition.outputs.insert(
                0, self.make_available(next_condition if acknowledgements else condition, partition)
            )
        return current_condition
