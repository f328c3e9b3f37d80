"""Gives each op of a graph the device that it would have had eagerly, in the scope of the call."""

from eagerly.functions.graph import Node, Symbol
from eagerly.runtime.handles import Kind, kind_of
from eagerly.runtime.placement import choose_place
from eagerly.runtime.scopes import Scope
from eagerly.runtime.topology import Place, current_topology
from eagerly.streams.sites import describe_site
from eagerly_core.errors import InvalidArgumentError


class Placer:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.topology = scope.topology or current_topology()
        self.kinds: dict[Symbol, Kind] = {}
        """Holds the inputs' kinds first, and then each result's as it is placed."""

    def place(self, node: Node, is_output: bool = False) -> None:
        request, topology = node.request.within(self._scope.request), node.topology or self.topology
        try:
            place = choose_place(node.operation, [self.kinds[it] for it in node.symbols], request, topology)
            if is_output and node.request.job is not None and not node.operation.is_pinned:
                tasks = {it.stream for it in topology.candidates(request)}
                if len(tasks) > 1:
                    raise InvalidArgumentError(
                        f"A function's output is placed on {str(request)!r}, which matches more than one device. "
                        f"Name its task too, as in '/job:{place.name.job}/task:{place.name.task}'."
                    )
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{error}\nThe op was traced here:\n{describe_site(node.site)}") from None
        self.kinds[node.result] = kind_of(node.result.kind.spec, place, node.operation.anchors)

    def place_of(self, symbol: Symbol) -> Place:
        place = self.kinds[symbol].place
        assert place is not None, "only a constant has no place, and it is never a tensor's value"
        return place
