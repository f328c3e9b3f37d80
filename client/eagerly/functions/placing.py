"""Assigns to each op of a graph the device that it would have run on eagerly, in the scope of the call.

`simplify_placed` then removes the copies that this assignment makes needless.

A `Symbol` stands for one value in the graph, and its *meta* is that value's dtype, shape and device. A *topology* holds
the devices of one context, which is a client's connection to a cluster.
"""

from collections.abc import Sequence

from eagerly.functions.graph import COND, WHILE, Graph, Node, Symbol, assumed_spec
from eagerly.functions.passes import prune
from eagerly.runtime.handles import TensorMeta, meta_of
from eagerly.runtime.operations import COPY
from eagerly.runtime.placement import choose_device
from eagerly.runtime.state import Scope
from eagerly.runtime.topology import PhysicalDevice, topology_of
from eagerly.streams.locations import describe_location
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import Scalar


class Placer:
    """Computes and holds the placement of one graph.

    The caller adds the graph's inputs to `metas`, and then places the nodes in order.

    Args:
        scope: The device scope of the call, which completes the device names that the function requested.

    Attributes:
        topology: The devices of the calling context.
        metas: The dtype, shape and device of each input and of each result placed so far. A constant has no device.
        devices: The device of each op. Branches and loops have no entry, since they may span tasks. This dict is
            keyed by node identity. It still applies after `prune`, which replaces only branch and loop nodes.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.topology = topology_of(scope)
        self.metas: dict[Symbol, TensorMeta] = {}
        self.devices: dict[Node, PhysicalDevice] = {}

    def place_graph(self, graph: Graph, outputs: Sequence[Symbol] = ()) -> None:
        """Place every node of a graph. `outputs` are the function's results, which need an unambiguous task."""
        function_outputs = set(outputs)
        for node in graph.nodes:
            self.place_node(node, is_output=not function_outputs.isdisjoint(node.outputs))

    def place_node(self, node: Node, is_output: bool = False) -> None:
        """Place one node, whose inputs must already be placed. `is_output` marks a result of the function."""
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
        """Return a placed value's device. For a constant, return the first device that the call's scope allows."""
        return self.metas[symbol].device or self.topology.candidates(self._scope.request)[0]

    def _choose_device(self, node: Node, is_output: bool = False) -> PhysicalDevice:
        """Apply the rule of eager placement to one node. An error names the line at which the op was traced."""
        if node.colocate_with and not node.operation.is_colocated and (device := self.metas[node.colocate_with].device):
            return device
        request, topology = node.request.within(self._scope.request), node.topology or self.topology
        metas = [self.metas[symbol] for symbol in node.used_symbols]
        operands = [TensorMeta(assumed_spec(meta.spec), meta.device, meta.is_resource) for meta in metas]
        try:
            device = choose_device(node.operation, operands, request, topology)
            if is_output and node.request.job is not None and not node.operation.is_colocated:
                tasks = {candidate.stream for candidate in topology.candidates(request)}  # Each task has one stream.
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
        """Place both branches. Each output goes where a branch computes it, with a remote device preferred."""
        for body in node.bodies:
            self.place_graph(body)
        output_devices = []
        for pair in zip(*[body.outputs for body in node.bodies], strict=True):
            devices = [device for output in pair if (device := self.metas[output].device)] or [
                self._choose_device(node)
            ]
            # Only the client's own devices have no topology, so this picks the first remote device if there is one.
            output_devices.append(max(devices, key=lambda device: device.topology is not None))
        self._assign_devices(node.outputs, output_devices)

    def _place_loop(self, node: Node) -> None:
        """Place a loop so that each state value is on the same device at the start of every iteration.

        The body is placed twice. The first placement starts from the devices of the initial state, and finds where one
        iteration leaves each value. The state is assigned to those devices, and the second placement starts from them.
        """
        (body,) = node.bodies
        # The node's first input and the body's first output are conditions. The rest are the state.
        initial_devices = [self.metas[operand].device for operand in node.inputs[1:] if isinstance(operand, Symbol)]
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


def simplify_placed(graph: Graph, placer: Placer) -> Graph:
    """Return a placed graph without needless copies and unused ops. The new nodes are added to `placer`.

    An op that uses a copy of a value from its own device gets the original instead. For example, a tape copies each
    gradient to its variable's device. If a worker then computes `rate * gradient` for an update, the gradient would
    otherwise cross the network three times. The ops inside branches and loops are left as they are.
    """
    originals: dict[Symbol | Scalar, Symbol] = {}
    nodes = []
    for node in graph.nodes:
        if not node.bodies and not originals.keys().isdisjoint(node.used_symbols):
            device = placer.devices[node]
            inputs = [
                original
                if (original := originals.get(operand)) and placer.metas[original].device is device
                else operand
                for operand in node.inputs
            ]
            node = node.replace(inputs=inputs)
            placer.devices[node] = device
        if node.operation is COPY and node.used_symbols:
            originals[node.outputs[0]] = node.used_symbols[0]
        nodes.append(node)
    return prune(graph.replace(nodes=nodes), is_placed=True)
