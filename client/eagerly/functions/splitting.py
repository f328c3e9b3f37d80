"""Cuts a placed graph into one part for each task, with a send and a receive wherever a value crosses."""

from collections import defaultdict

from eagerly.functions.graph import Graph, Node, Symbol
from eagerly.functions.placing import Placer
from eagerly.runtime.topology import Place
from eagerly.streams.stream import Definition, Stream, next_id
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.execution import programs
from eagerly_core.ops.specs import Scalar
from eagerly_protos import worker_pb2 as pb


class PartWriter:
    def __init__(self, place: Place) -> None:
        self.place = place
        self.inputs: dict[Symbol, None] = {}
        self.outputs: dict[Symbol, None] = {}
        self.weight = 0
        self._instructions: list[list[int]] = []
        self._last_uses: dict[Symbol, int] = {}
        self._definitions: dict[Definition, int] = {}
        self._literals: list[Scalar] = []

    def has(self, symbol: Symbol) -> bool:
        return symbol in self._last_uses

    def compute(self, node: Node, place: Place) -> None:
        operation, operands = node.operation, []
        for operand in node.operands:
            if not isinstance(operand, Symbol):
                self._literals.append(operand)
            operands.append(operand.id if isinstance(operand, Symbol) else -len(self._literals))
        code = self._definitions.setdefault(
            operation.definition(node.operands, node.result.kind.spec, place), next_id()
        )
        result = [node.result] if operation.op.has_result else []
        self._add(
            [code, node.site, node.result.id if result else 0, len(operands), *operands],
            node.symbols + result,
        )

    def send(self, symbol: Symbol, target: Stream) -> None:
        if not self.place.stream.reaches(target):
            raise InvalidArgumentError(
                f"This function needs a value from {self.place.stream.label} on {target.label}, but device filters "
                "hide them from each other, or they are in different contexts. Call it on a task that sees both."
            )
        self._add([programs.SEND, 0, symbol.id, 2, target.number, symbol.id], [symbol])

    def receive(self, symbol: Symbol, source: Stream) -> None:
        weight = programs.transfer_weight(symbol.kind.spec)
        self.weight += weight
        self._add([programs.RECEIVE, 0, symbol.id, 2, source.number, weight], [symbol])

    def finish(self) -> pb.Part:
        for symbol, at in self._last_uses.items():
            if symbol not in self.outputs:
                self._instructions[at].append(-symbol.id)
        part = pb.Part(inputs=[it.id for it in self.inputs], outputs=[it.id for it in self.outputs])
        for definition, code in self._definitions.items():
            part.program.definitions.add(id=code, **definition._asdict())
        programs.pack(part.program, [word for words in self._instructions for word in words], self._literals)
        return part

    def _add(self, words: list[int], symbols: list[Symbol]) -> None:
        self._last_uses.update(dict.fromkeys(symbols, len(self._instructions)))
        self._instructions.append(words)
        self.weight += len(words)


def split(graph: Graph, placer: Placer) -> list[PartWriter]:
    """The graph's own inputs are not sent by the parts: the call brings each to where it is needed."""
    inputs, outputs = set(graph.inputs), set(graph.outputs)
    consumers = defaultdict[Symbol, dict[Stream, None]](dict)
    for node in graph.nodes:
        for symbol in node.symbols:
            consumers[symbol][placer.place_of(node.result).stream] = None
    parts: dict[Stream, PartWriter] = {}
    for node in graph.nodes:
        place = placer.place_of(node.result)
        part = parts.get(place.stream) or parts.setdefault(place.stream, PartWriter(place))
        for symbol in node.symbols:
            if symbol in inputs:
                part.inputs[symbol] = None
            elif not part.has(symbol):
                part.receive(symbol, placer.place_of(symbol).stream)
        part.compute(node, place)
        for target in consumers[node.result]:
            if target is not place.stream:
                part.send(node.result, target)
        if node.result in outputs:
            part.outputs[node.result] = None
    return list(parts.values())
