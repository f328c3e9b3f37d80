"""Divides a traced step into stages, so that a task which many workers share never waits for one of them.

A *step* is one function call that an executor runs on a worker. Every other task that the step uses, such as a
parameter server, is a *shared* task.

A task runs one client's stateful ops, which include the reads of variables, in the order in which they were issued. If
a step were one call, its update would wait on the parameter server for the worker's gradient, and the reads of every
later step would wait behind that update. One paused worker would then stop all of the others.

So a step is issued as a series of *stages*, each of which is an ordinary function call. Within a stage, no stateful op
on a shared task depends on a value that the worker computes. The client issues a stage only after the values from the
earlier stages have arrived on the tasks that use them. A typical training step has two stages:

1. The parameter server reads the variables, and the worker computes the gradients.
2. The parameter server applies the gradients.

A branch or a loop cannot be divided, so it goes into one stage as a whole.
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from eagerly.functions.graph import Graph, Node, Symbol
from eagerly.functions.placing import Placer, simplify_placed
from eagerly.streams.stream import Stream


class Stage(NamedTuple):
    """One function call of a step.

    Attributes:
        graph: The stage's ops. Its inputs are inputs of the step and outputs of earlier stages.
        tasks_with_effects: The streams of the tasks on which the stage has a side effect, such as an update.
    """

    graph: Graph
    tasks_with_effects: set[Stream]


def divide_into_stages(graph: Graph, placer: Placer, worker: Stream, tag: int) -> list[Stage]:
    """Return the stages of a placed graph, in the order in which they must run.

    Args:
        graph: The step's graph.
        placer: The placement of that graph. Each op in the result names the device that it has here.
        worker: The stream of the task that runs the step.
        tag: Bits to add to each op's source location, by which the caller can recognise the op's failure.
    """
    nodes = simplify_placed(graph, placer).nodes
    numbers = _earliest_stages(nodes, placer, worker)
    _postpone_shared_work(nodes, numbers, placer, worker)
    stages, needed = [], set(graph.outputs)
    for number in sorted(set(numbers.values()), reverse=True):
        originals = [node for node in nodes if numbers[node] == number]
        with_effects = {placer.devices[op].stream for node in originals for op in _ops_of(node) if op.has_effects}
        members = tuple([_pinned(node, placer, tag) for node in originals])
        outputs = tuple([symbol for node in members for symbol in node.outputs if symbol in needed])
        inputs = tuple(Graph((), members, outputs).free)
        needed.update(inputs)
        stages.append(Stage(Graph(inputs, members, outputs, graph.name), with_effects))
    return stages[::-1]


def _earliest_stages(nodes: Iterable[Node], placer: Placer, worker: Stream) -> dict[Node, int]:
    """Return the number of the first stage in which each node can run."""
    numbers: dict[Node, int] = {}
    producers: dict[Symbol, Node] = {}
    last_stateful: dict[Stream, int] = {}  # The stage of each task's latest stateful op.
    waiting: set[Node] = set()  # The nodes that run on the worker, or that wait for it within their own stage.
    for node in nodes:
        sources = [producers[symbol] for symbol in node.used_symbols if symbol in producers]
        ordered_on = _stateful_tasks(node, placer)
        number = max(
            [0, *(numbers[source] for source in sources), *(last_stateful.get(task, 0) for task in ordered_on)]
        )
        waits = any(source in waiting and numbers[source] == number for source in sources)
        if waits and ordered_on - {worker}:
            number, waits = number + 1, False
        if waits or worker in _tasks(node, placer):
            waiting.add(node)
        numbers[node] = number
        producers.update(dict.fromkeys(node.outputs, node))
        last_stateful.update(dict.fromkeys(ordered_on, number))
    return numbers


def _postpone_shared_work(nodes: tuple[Node, ...], numbers: dict[Node, int], placer: Placer, worker: Stream) -> None:
    """Move each node that does not run on the worker to the last stage in which it can run, by changing `numbers`.

    The updates that the worker does not depend on then form a final stage. A step whose worker is lost has therefore
    applied none of them, and no other step comes between an optimiser's read of its state and its write.
    """
    final = max(numbers.values(), default=0) + 1
    first_use: dict[Symbol, int] = {}
    next_stateful: dict[Stream, int] = {}
    for node in reversed(nodes):
        ordered_on = _stateful_tasks(node, placer)
        if worker not in _tasks(node, placer):
            limits = [first_use.get(symbol, final) for symbol in node.outputs]
            numbers[node] = min([final, *limits, *(next_stateful.get(task, final) for task in ordered_on)])
        for symbol in node.used_symbols:
            first_use[symbol] = min(numbers[node], first_use.get(symbol, final))
        next_stateful.update(dict.fromkeys(ordered_on, numbers[node]))


def _ops_of(node: Node) -> list[Node]:
    """Return the node itself if it is an op, and otherwise the ops in its bodies."""
    return [op for body in node.bodies for op in body.walk() if not op.bodies] if node.bodies else [node]


def _tasks(node: Node, placer: Placer) -> set[Stream]:
    """Return the streams of the tasks that take part in a node."""
    devices = [*(placer.devices[op] for op in _ops_of(node)), *map(placer.device_of, node.outputs)]
    return {device.stream for device in devices}


def _stateful_tasks(node: Node, placer: Placer) -> set[Stream]:
    """Return the streams of the tasks on which a node runs a stateful op."""
    return {placer.devices[op].stream for op in _ops_of(node) if op.operation.op.stateful}


def _pinned(node: Node, placer: Placer, tag: int) -> Node:
    """Return a tagged copy of a node that names its device, so that its placement does not depend on other stages."""
    if node.bodies:
        bodies = [body.replace(nodes=[_pinned(inner, placer, tag) for inner in body.nodes]) for body in node.bodies]
        return dataclasses.replace(node, bodies=tuple(bodies), colocate_with=None)
    device = placer.devices[node]
    return dataclasses.replace(
        node, request=device.address, topology=device.topology, colocate_with=None, location=node.location | tag
    )
