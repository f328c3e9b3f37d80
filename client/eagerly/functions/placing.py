"""Gives each op of a graph the device that it would have had eagerly, in the scope of the call."""

from collections.abc import Sequence

from eagerly.functions.graph import COND, WHILE, Graph, Node, Symbol
from eagerly.runtime.handles import Kind, kind_of
from eagerly.runtime.placement import choose_place
from eagerly.runtime.state import Scope
from eagerly.runtime.topology import Place, topology_of
from eagerly.streams.sites import describe_site
from eagerly_core.errors import InvalidArgumentError


class Placer:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.topology = topology_of(scope)
        self.kinds: dict[Symbol, Kind] = {}
        """Holds the inputs' kinds first, and then each result's as it is placed. A constant has no place."""
        self.places: dict[Node, Place] = {}
        """Pruning keeps the nodes that are here, and makes new ones only for branches and loops."""

    def place_graph(self, graph: Graph, outputs: Sequence[Symbol] = ()) -> None:
        pinned_outputs = set(outputs)
        for node in graph.nodes:
            self.place(node, not pinned_outputs.isdisjoint(node.outputs))

    def place(self, node: Node, is_output: bool = False) -> None:
        if node.operation is COND:
            self._place_branch(node)
        elif node.operation is WHILE:
            self._place_loop(node)
        else:
            self.places[node] = self._choose(node, is_output)
            self._settle(node.outputs, [self.places[node]] * len(node.outputs), node.operation.anchors)

    def place_of(self, symbol: Symbol) -> Place:
        return self.kinds[symbol].place or self.topology.candidates(self._scope.request)[0]

    def _choose(self, node: Node, is_output: bool = False) -> Place:
        if node.beside and not node.operation.is_pinned and (place := self.kinds[node.beside].place):
            return place
        request, topology = node.request.within(self._scope.request), node.topology or self.topology
        try:
            place = choose_place(node.operation, [self.kinds[it] for it in node.needs], request, topology)
            if is_output and node.request.job is not None and not node.operation.is_pinned:
                tasks = {it.stream for it in topology.candidates(request)}
                if len(tasks) > 1:
                    raise InvalidArgumentError(
                        f"A function's output is placed on {str(request)!r}, which matches more than one device. "
                        f"Name its task too, as in '/job:{place.name.job}/task:{place.name.task}'."
                    )
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{error}\nThe op was traced here:\n{describe_site(node.site)}") from None
        return place

    def _place_branch(self, node: Node) -> None:
        """An output lives where a branch makes it, and on a worker if either does."""
        for body in node.bodies:
            self.place_graph(body)
        homes = []
        for pair in zip(*[body.outputs for body in node.bodies], strict=True):
            places = [place for it in pair if (place := self.kinds[it].place)] or [self._choose(node)]
            homes.append(max(places, key=lambda place: place.topology is not None))
        self._settle(node.outputs, homes)

    def _place_loop(self, node: Node) -> None:
        """Each part of the state lives where the first turn leaves it. A constant starts where the loop is."""
        (body,), starts = node.bodies, [self.kinds[it].place for it in node.inputs[1:] if isinstance(it, Symbol)]
        self._settle(body.inputs, [place or self._choose(node) for place in starts])
        self.place_graph(body)
        homes = [self.kinds[it].place or self._choose(node) for it in body.outputs[1:]]
        self._settle(body.inputs, homes)
        self.place_graph(body)
        self._settle(node.outputs, homes)

    def _settle(self, symbols: Sequence[Symbol], places: Sequence[Place], is_anchored: bool = False) -> None:
        for symbol, place in zip(symbols, places, strict=True):
            self.kinds[symbol] = kind_of(symbol.kind.spec, place, is_anchored)
