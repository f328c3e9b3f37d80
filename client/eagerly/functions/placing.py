"""Gives each op of a graph the device that it would have had eagerly, in the scope of the call."""

from collections.abc import Sequence

from eagerly.functions.graph import COND, WHILE, Graph, Node, Symbol
from eagerly.runtime.handles import TensorMeta, meta_of
from eagerly.runtime.placement import choose_device
from eagerly.runtime.state import Scope
from eagerly.runtime.topology import PhysicalDevice, topology_of
from eagerly.streams.locations import describe_location
from eagerly_core.errors import InvalidArgumentError


class Placer:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.topology = topology_of(scope)
        self.metas: dict[Symbol, TensorMeta] = {}
        """Holds the inputs' kinds first, and then each result's as it is placed. A constant has no place."""
        self.devices: dict[Node, PhysicalDevice] = {}
        """Pruning keeps the nodes that are here, and makes new ones only for branches and loops."""

    def place_graph(self, graph: Graph, outputs: Sequence[Symbol] = ()) -> None:
        function_outputs = set(outputs)
        for node in graph.nodes:
            self.place_node(node, not function_outputs.isdisjoint(node.outputs))

    def place_node(self, node: Node, is_output: bool = False) -> None:
        if node.operation is COND:
            self._place_branch(node)
        elif node.operation is WHILE:
            self._place_loop(node)
        else:
            self.devices[node] = self._choose_device(node, is_output)
            self._assign_devices(
                node.outputs, [self.devices[node]] * len(node.outputs), node.operation.returns_resource
            )

    def device_of(self, symbol: Symbol) -> PhysicalDevice:
        return self.metas[symbol].device or self.topology.candidates(self._scope.request)[0]

    def _choose_device(self, node: Node, is_output: bool = False) -> PhysicalDevice:
        if node.colocate_with and not node.operation.is_colocated and (device := self.metas[node.colocate_with].device):
            return device
        request, topology = node.request.within(self._scope.request), node.topology or self.topology
        try:
            device = choose_device(node.operation, [self.metas[symbol] for symbol in node.needs], request, topology)
            if is_output and node.request.job is not None and not node.operation.is_colocated:
                tasks = {candidate.stream for candidate in topology.candidates(request)}
                if len(tasks) > 1:
                    raise InvalidArgumentError(
                        f"A function's output is placed on {str(request)!r}, which matches more than one device. "
                        f"Name its task too, as in '/job:{device.name.job}/task:{device.name.task}'."
                    )
        except InvalidArgumentError as error:
            raise InvalidArgumentError(
                f"{error}\nThe op was traced here:\n{describe_location(node.location)}"
            ) from None
        return device

    def _place_branch(self, node: Node) -> None:
        """An output lives where a branch makes it, and on a worker if either does."""
        for body in node.bodies:
            self.place_graph(body)
        output_devices = []
        for pair in zip(*[body.outputs for body in node.bodies], strict=True):
            devices = [device for output in pair if (device := self.metas[output].device)] or [
                self._choose_device(node)
            ]
            output_devices.append(max(devices, key=lambda device: device.topology is not None))
        self._assign_devices(node.outputs, output_devices)

    def _place_loop(self, node: Node) -> None:
        """Each part of the state lives where the first turn leaves it. A constant starts where the loop is."""
        (body,), initial_devices = (
            node.bodies,
            [self.metas[operand].device for operand in node.inputs[1:] if isinstance(operand, Symbol)],
        )
        self._assign_devices(body.inputs, [device or self._choose_device(node) for device in initial_devices])
        self.place_graph(body)
        state_devices = [self.metas[output].device or self._choose_device(node) for output in body.outputs[1:]]
        self._assign_devices(body.inputs, state_devices)
        self.place_graph(body)
        self._assign_devices(node.outputs, state_devices)

    def _assign_devices(
        self, symbols: Sequence[Symbol], devices: Sequence[PhysicalDevice], is_resource: bool = False
    ) -> None:
        for symbol, device in zip(symbols, devices, strict=True):
            self.metas[symbol] = meta_of(symbol.meta.spec, device, is_resource)
