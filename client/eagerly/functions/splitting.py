"""Cuts a placed graph into one part for each task, with a send and a receive wherever a value crosses."""

from collections.abc import Sequence
from typing import NamedTuple

from eagerly.functions.graph import COND, WHILE, Graph, Node, Symbol
from eagerly.functions.placing import Placer
from eagerly.runtime.operations import operation
from eagerly.runtime.topology import Place
from eagerly.streams.stream import Stream, next_id


class Compute(NamedTuple):
    node: Node
    place: Place


class Send(NamedTuple):
    value: Symbol
    transfer: Symbol  # What the receiver calls it.
    target: "Part"


class Receive(NamedTuple):
    transfer: Symbol
    source: "Part"


class Construct(NamedTuple):
    """One task's share of a branch or a loop. Every task has the same number for it."""

    node: Node
    number: int
    bodies: "list[Part]"
    inputs: list[Symbol]
    outputs: list[Symbol]


Step = Compute | Send | Receive | Construct


class Part:
    def __init__(self, place: Place) -> None:
        self.place = place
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

    def send(self, value: Symbol, transfer: Symbol, target: "Part") -> None:
        self._origins[value].append(Send(value, transfer, target))
        target.add(Receive(transfer, self), [transfer])


def split(graph: Graph, placer: Placer) -> list[Part]:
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
        self.parts: dict[Stream, Part] = {}
        self.homes: dict[Symbol, Part] = {}

    def part_on(self, place: Place) -> Part:
        return self.parts.get(place.stream) or self.parts.setdefault(place.stream, Part(place))

    def supply(self, symbol: Symbol, part: Part) -> Symbol:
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
                self._add(Compute(node, place := self._placer.places[node]), place, node.needs, node.outputs)

    def _add(self, step: Step, place: Place, inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> None:
        part = self.part_on(place)
        for symbol in inputs:
            self.supply(symbol, part)
        part.add(step, outputs)
        self.homes.update(dict.fromkeys(outputs, part))

    def _hand_over(self, values: Sequence[Symbol], destinations: Sequence[Symbol]) -> None:
        """Each of a body's values becomes an output of the task on which its destination lives."""
        for value, destination in zip(values, destinations, strict=True):
            part = self.part_on(self._placer.place_of(destination))
            part.outputs.append(self.supply(value, part))

    def _living_on(self, place: Place, symbols: Sequence[Symbol]) -> list[Symbol]:
        return [it for it in symbols if self._placer.place_of(it).stream is place.stream]

    def _add_branch(self, node: Node) -> None:
        number, branches = next_id(), [_Splitter(self._placer) for _ in node.bodies]
        for branch, body in zip(branches, node.bodies, strict=True):
            branch.add_nodes(body)
            branch._hand_over(body.outputs, node.outputs)
        for place in {stream: part.place for it in branches for stream, part in it.parts.items()}.values():
            first, second = bodies = [branch.part_on(place) for branch in branches]
            first.inputs = second.inputs = list(dict.fromkeys(first.inputs + second.inputs))
            inputs, outputs = [node.needs[0], *first.inputs], self._living_on(place, node.outputs)
            self._add(Construct(node, number, bodies, inputs, outputs), place, inputs, outputs)

    def _add_loop(self, node: Node) -> None:
        (body,), number, inner = node.bodies, next_id(), _Splitter(self._placer)
        for symbol in body.inputs:
            inner.homes[symbol] = inner.part_on(self._placer.place_of(symbol))
            inner.homes[symbol].take(symbol)
        inner.add_nodes(body)
        inner._hand_over(body.outputs[1:], body.inputs)
        turn = inner._share_condition(node, body.outputs[0])
        starts = dict(zip([turn, *body.inputs], [it for it in node.inputs if isinstance(it, Symbol)], strict=True))
        for part in inner.parts.values():
            part.inputs.sort(key=lambda symbol: symbol is not turn)
            inputs, outputs = [starts.get(it, it) for it in part.inputs], self._living_on(part.place, node.outputs)
            self._add(Construct(node, number, [part], inputs, outputs), part.place, inputs, outputs)

    def _share_condition(self, loop: Node, condition: Symbol) -> Symbol:
        """Returns what a turn calls the condition that began it.

        Every task answers that to the one that makes the next, so none runs ahead, and one's failure ends all.
        """
        leader = self.homes.get(condition) or self.part_on(self._placer.place_of(condition))
        turn, agreed, answers = Symbol(condition.kind), Symbol(condition.kind), []
        for part in self.parts.values():
            part.take(turn)
            if part is not leader:
                answers.append(Symbol(condition.kind))
                part.send(turn, answers[-1], leader)
        if answers:
            join = Node(operation("after"), (condition, *answers), (agreed,), loop.request, None, None, loop.site)
            self._add(Compute(join, leader.place), leader.place, join.needs, join.outputs)
        for part in self.parts.values():
            part.outputs.insert(0, self.supply(agreed if answers else condition, part))
        return turn
