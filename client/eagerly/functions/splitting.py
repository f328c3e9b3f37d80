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


class Construct(NamedTuple):
    """One task's share of a branch or a loop. Every task has the same number for it."""

    node: Node
    number: int
    bodies: "list[TaskPartition]"
    inputs: list[Symbol]
    outputs: list[Symbol]


Step = Compute | Send | Receive | Construct


class TaskPartition:
    def __init__(self, device: PhysicalDevice) -> None:
        self.device = device
        self.inputs: list[Symbol] = []
        self.outputs: list[Symbol] = []
        self._groups: list[list[Step]] = [[]]  # A step, and the sends of what it makes, which go at once.
        self._origins: dict[Symbol, list[Step]] = {}

    @property
    def steps(self) -> list[Step]:
        return [step for group in self._groups for step in group]

    def has(self, symbol: Symbol) -> bool:
        return symbol in self._origins

    def take(self, symbol: Symbol) -> None:
        self.inputs.append(symbol)
        self._origins[symbol] = self._groups[0]

    def add(self, step: Step, made: Sequence[Symbol]) -> None:
        self._groups.append([step])
        self._origins.update(dict.fromkeys(made, self._groups[-1]))

    def send(self, value: Symbol, transfer: Symbol, target: "TaskPartition") -> None:
        self._origins[value].append(Send(value, transfer, target))
        target.add(Receive(transfer, self), [transfer])


def split(graph: Graph, placer: Placer) -> list[TaskPartition]:
    """The graph's own inputs are not sent by the parts: the call brings each to where it is needed."""
    splitter = _Splitter(placer)
    splitter.add_nodes(graph)
    for output in dict.fromkeys(graph.outputs):
        if output in splitter.homes:
            splitter.homes[output].outputs.append(output)
    return list(splitter.parts.values())


class _Splitter:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self.parts: dict[Stream, TaskPartition] = {}
        self.homes: dict[Symbol, TaskPartition] = {}

    def part_on(self, device: PhysicalDevice) -> TaskPartition:
        return self.parts.get(device.stream) or self.parts.setdefault(device.stream, TaskPartition(device))

    def supply(self, symbol: Symbol, part: TaskPartition) -> Symbol:
        """What was made outside this graph becomes an input."""
        if not part.has(symbol):
            if symbol in self.homes:
                self.homes[symbol].send(symbol, symbol, part)
            else:
                part.take(symbol)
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
        part = self.part_on(device)
        for symbol in inputs:
            self.supply(symbol, part)
        part.add(step, outputs)
        self.homes.update(dict.fromkeys(outputs, part))

    def _hand_over(self, values: Sequence[Symbol], destinations: Sequence[Symbol]) -> None:
        """Each of a body's values becomes an output of the task on which its destination lives."""
        for value, destination in zip(values, destinations, strict=True):
            part = self.part_on(self._placer.device_of(destination))
            part.outputs.append(self.supply(value, part))

    def _living_on(self, device: PhysicalDevice, symbols: Sequence[Symbol]) -> list[Symbol]:
        return [it for it in symbols if self._placer.device_of(it).stream is device.stream]

    def _add_branch(self, node: Node) -> None:
        number, branches = next_id(), [_Splitter(self._placer) for _ in node.bodies]
        for branch, body in zip(branches, node.bodies, strict=True):
            branch.add_nodes(body)
            branch._hand_over(body.outputs, node.outputs)
        for device in {stream: part.device for it in branches for stream, part in it.parts.items()}.values():
            first, second = bodies = [branch.part_on(device) for branch in branches]
            first.inputs = second.inputs = list(dict.fromkeys(first.inputs + second.inputs))
            inputs, outputs = [node.needs[0], *first.inputs], self._living_on(device, node.outputs)
            self._add(Construct(node, number, bodies, inputs, outputs), device, inputs, outputs)

    def _add_loop(self, node: Node) -> None:
        (body,), number, inner = node.bodies, next_id(), _Splitter(self._placer)
        for symbol in body.inputs:
            inner.homes[symbol] = inner.part_on(self._placer.device_of(symbol))
            inner.homes[symbol].take(symbol)
        inner.add_nodes(body)
        inner._hand_over(body.outputs[1:], body.inputs)
        turn = inner._share_condition(node, body.outputs[0])
        starts = dict(zip([turn, *body.inputs], [it for it in node.inputs if isinstance(it, Symbol)], strict=True))
        for part in inner.parts.values():
            part.inputs.sort(key=lambda symbol: symbol is not turn)
            inputs, outputs = [starts.get(it, it) for it in part.inputs], self._living_on(part.device, node.outputs)
            self._add(Construct(node, number, [part], inputs, outputs), part.device, inputs, outputs)

    def _share_condition(self, loop: Node, condition: Symbol) -> Symbol:
        """Returns what a turn calls the condition that began it.

        Every task answers that to the one that makes the next, so none runs ahead, and one's failure ends all.
        """
        leader = self.homes.get(condition) or self.part_on(self._placer.device_of(condition))
        turn, agreed, answers = Symbol(condition.meta), Symbol(condition.meta), []
        for part in self.parts.values():
            part.take(turn)
            if part is not leader:
                answers.append(Symbol(condition.meta))
                part.send(turn, answers[-1], leader)
        if answers:
            join = Node(operation("after"), (condition, *answers), (agreed,), loop.request, None, None, loop.location)
            self._add(Compute(join, leader.device), leader.device, join.needs, join.outputs)
        for part in self.parts.values():
            part.outputs.insert(0, self.supply(agreed if answers else condition, part))
        return turn
