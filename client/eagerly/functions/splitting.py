"""Splits a placed graph into one partition for each task, with a send and a receive wherever a value changes tasks.

A *partition* is the list of steps that one task runs, and a `Symbol` stands for one value in the graph. A task is
identified by its *stream*, the queue of instructions that the client sends to it.

Nodes are visited in traced order, and each is appended to its task's partition. A send is inserted directly after the
step that produces its value, and the matching receive directly before the first step that uses it. Every receive
therefore waits only for a node that was traced earlier, so the partitions cannot deadlock.

The bodies of a branch or a loop are split in the same way. Each task that they use gets a `ControlFlow` step with its
own partitions of the bodies, and receives the condition like any other value.
"""

from collections.abc import Sequence
from typing import NamedTuple

from eagerly.functions.graph import COND, WHILE, Graph, Node, Symbol
from eagerly.functions.placing import Placer
from eagerly.runtime.operations import operation
from eagerly.runtime.topology import PhysicalDevice
from eagerly.streams.buffer import next_id
from eagerly.streams.stream import Stream


class Compute(NamedTuple):
    """A step that runs one op on a device."""

    node: Node
    device: PhysicalDevice


class Send(NamedTuple):
    """A step that sends a value to another task.

    Attributes:
        value: The sender's symbol for the value.
        transfer: The symbol under which the target receives the value. It is the same as `value`, except where several
            tasks send one symbol to the same target, as they do to acknowledge a loop's iteration.
        target: The partition that receives the value.
    """

    value: Symbol
    transfer: Symbol
    target: "TaskPartition"


class Receive(NamedTuple):
    """A step that receives a value from another task, and defines it as the symbol `transfer`."""

    transfer: Symbol
    source: "TaskPartition"


class ControlFlow(NamedTuple):
    """A step that runs one task's partition of a branch or a loop.

    Attributes:
        node: The `COND` or `WHILE` node.
        number: An id for the branch or loop, which is the same on every task.
        bodies: This task's partitions of the true and false branches, or of the loop's body.
        inputs: The condition, and then the other values that this task's bodies take.
        outputs: The node's outputs that are placed on this task.
    """

    node: Node
    number: int
    bodies: "list[TaskPartition]"
    inputs: list[Symbol]
    outputs: list[Symbol]


Step = Compute | Send | Receive | ControlFlow


class TaskPartition:
    """The steps of one graph or body that run on one task.

    Args:
        device: Any device of the task. It identifies the task, and each `Compute` step names its own device.

    Attributes:
        inputs: The values that the partition takes from the call, or from the enclosing partition.
        outputs: The values that the partition returns.
    """

    def __init__(self, device: PhysicalDevice) -> None:
        self.device = device
        self.inputs: list[Symbol] = []
        self.outputs: list[Symbol] = []
        # A group is one step followed by the sends of its results. The first group holds the sends of inputs.
        self._groups: list[list[Step]] = [[]]
        self._group_of: dict[Symbol, list[Step]] = {}  # The group that defines each value.

    @property
    def steps(self) -> list[Step]:
        """The steps in the order in which the task issues them."""
        return [step for group in self._groups for step in group]

    def has(self, symbol: Symbol) -> bool:
        """Return whether a value is available here, as an input, a result or a received value."""
        return symbol in self._group_of

    def add_input(self, symbol: Symbol) -> None:
        """Make a value an input of the partition."""
        self.inputs.append(symbol)
        self._group_of[symbol] = self._groups[0]

    def add_step(self, step: Step, results: Sequence[Symbol]) -> None:
        """Append a step that defines the given results."""
        self._groups.append([step])
        self._group_of.update(dict.fromkeys(results, self._groups[-1]))

    def send(self, value: Symbol, transfer: Symbol, target: "TaskPartition") -> None:
        """Send `value` as soon as it is defined, and append to `target` a step that receives it as `transfer`."""
        self._group_of[value].append(Send(value, transfer, target))
        target.add_step(Receive(transfer, self), [transfer])


def split(graph: Graph, placer: Placer) -> list[TaskPartition]:
    """Split a placed graph into one partition for each task that it uses.

    The graph's inputs get no sends or receives. `PlacedFunction.call` copies each input to the tasks that use it.
    """
    splitter = _Splitter(placer)
    splitter.add_nodes(graph)
    for output in dict.fromkeys(graph.outputs):
        if output in splitter.producers:
            splitter.producers[output].outputs.append(output)
    return list(splitter.partitions.values())


class _Splitter:
    """Splits one graph or body. Each nested body gets a splitter of its own.

    Attributes:
        partitions: The partition of each task that is used so far, keyed by the task's stream.
        producers: The partition that defines each value of this graph.
    """

    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self.partitions: dict[Stream, TaskPartition] = {}
        self.producers: dict[Symbol, TaskPartition] = {}

    def partition_on(self, device: PhysicalDevice) -> TaskPartition:
        """Return the partition of a device's task, which is created at its first use."""
        return self.partitions.get(device.stream) or self.partitions.setdefault(device.stream, TaskPartition(device))

    def make_available(self, symbol: Symbol, partition: TaskPartition) -> Symbol:
        """Bring a value into a partition: by a transfer if this graph defines it, and otherwise as an input."""
        if not partition.has(symbol):
            if symbol in self.producers:
                self.producers[symbol].send(symbol, symbol, partition)
            else:
                partition.add_input(symbol)
        return symbol

    def add_nodes(self, graph: Graph) -> None:
        """Append each node of a graph to the partitions of the tasks that run it."""
        for node in graph.nodes:
            if node.operation is COND:
                self._add_branch(node)
            elif node.operation is WHILE:
                self._add_loop(node)
            else:
                self._add(Compute(node, device := self._placer.devices[node]), device, node.used_symbols, node.outputs)

    def _add(self, step: Step, device: PhysicalDevice, inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> None:
        """Append a step to the partition of a device's task, after any receives that its inputs need."""
        partition = self.partition_on(device)
        for symbol in inputs:
            self.make_available(symbol, partition)
        partition.add_step(step, outputs)
        self.producers.update(dict.fromkeys(outputs, partition))

    def _add_outputs(self, values: Sequence[Symbol], destinations: Sequence[Symbol]) -> None:
        """Make each of a body's `values` an output of the task on which the matching destination is placed."""
        for value, destination in zip(values, destinations, strict=True):
            partition = self.partition_on(self._placer.device_of(destination))
            partition.outputs.append(self.make_available(value, partition))

    def _symbols_on(self, device: PhysicalDevice, symbols: Sequence[Symbol]) -> list[Symbol]:
        """Return the symbols that are placed on the same task as `device`."""
        return [symbol for symbol in symbols if self._placer.device_of(symbol).stream is device.stream]

    def _add_branch(self, node: Node) -> None:
        """Add a `cond` to every task that either branch uses. On each task, both branches take the same inputs."""
        number, branches = next_id(), [_Splitter(self._placer) for _ in node.bodies]
        for branch, body in zip(branches, node.bodies, strict=True):
            branch.add_nodes(body)
            branch._add_outputs(body.outputs, node.outputs)
        devices = {stream: partition.device for branch in branches for stream, partition in branch.partitions.items()}
        condition = node.used_symbols[0]
        for device in devices.values():
            first, second = bodies = [branch.partition_on(device) for branch in branches]
            first.inputs = second.inputs = list(dict.fromkeys(first.inputs + second.inputs))
            inputs, outputs = [condition, *first.inputs], self._symbols_on(device, node.outputs)
            self._add(ControlFlow(node, number, bodies, inputs, outputs), device, inputs, outputs)

    def _add_loop(self, node: Node) -> None:
        """Add a loop to every task that its body uses.

        On each task, the body takes the condition, that task's state values and then the values that it uses from
        enclosing graphs. It returns the next condition and the new state values.
        """
        (body,), number, inner = node.bodies, next_id(), _Splitter(self._placer)
        for symbol in body.inputs:
            inner.producers[symbol] = inner.partition_on(self._placer.device_of(symbol))
            inner.producers[symbol].add_input(symbol)
        inner.add_nodes(body)
        next_condition, *next_state = body.outputs
        inner._add_outputs(next_state, body.inputs)
        current_condition = inner._broadcast_condition(node, next_condition)
        initial_values = dict(
            zip(
                [current_condition, *body.inputs],
                [operand for operand in node.inputs if isinstance(operand, Symbol)],
                strict=True,
            )
        )
        for partition in inner.partitions.values():
            partition.inputs.sort(
                key=lambda symbol: symbol is not current_condition
            )  # Move the condition to the front.
            inputs, outputs = (
                [initial_values.get(symbol, symbol) for symbol in partition.inputs],
                self._symbols_on(partition.device, node.outputs),
            )
            self._add(ControlFlow(node, number, [partition], inputs, outputs), partition.device, inputs, outputs)

    def _broadcast_condition(self, loop: Node, condition: Symbol) -> Symbol:
        """Make the next condition the first output of every partition of a loop's body.

        The *leader* is the task that computes the next condition. Every other task acknowledges an iteration by sending
        the current condition to the leader, which waits for all of them before it sends out the next one. So no task
        runs ahead, and a failure on one task ends the loop on all of them.

        Returns:
            A new input of every partition, which holds the condition that started the current iteration.
        """
        leader = self.producers.get(condition) or self.partition_on(self._placer.device_of(condition))
        current_condition, next_condition, acknowledgements = Symbol(condition.meta), Symbol(condition.meta), []
        for partition in self.partitions.values():
            partition.add_input(current_condition)
            if partition is not leader:
                acknowledgements.append(Symbol(condition.meta))
                partition.send(current_condition, acknowledgements[-1], leader)
        if acknowledgements:  # The op "after" returns its first operand once all of its operands have arrived.
            join = Node(
                operation("after"),
                (condition, *acknowledgements),
                (next_condition,),
                loop.request,
                topology=None,
                colocate_with=None,
                location=loop.location,
            )
            self._add(Compute(join, leader.device), leader.device, join.used_symbols, join.outputs)
        for partition in self.partitions.values():
            partition.outputs.insert(
                0, self.make_available(next_condition if acknowledgements else condition, partition)
            )
        return current_condition
