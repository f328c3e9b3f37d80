"""Runs a compiled function as a dataflow graph: each node runs when its inputs have arrived.

A fixed order would deadlock. A component can both send to a peer and receive from it, in an order that only the peer's
component determines, so all receives that are ready must be outstanding together. Nodes that wait therefore run as
asyncio tasks, while the others run at once.

In a component, TensorFlow has lowered branches and loops to five ops, which work on *dead* values:

- `Switch` passes its value to one output, and makes the others dead. A node with a dead input or control edge is
  skipped, and its outputs are dead. Only `_Send` and `_Recv` still run, so that the deadness reaches the other tasks.
- `Merge` waits for its control edges, and passes on its first live value. It is dead if no live value can come.
- `Enter` passes a value into a loop's frame (see `frames.py`), and `NextIteration` passes a live one to the next
  iteration.
- `Exit` passes a live value out of the frame. It is dead only if the frame finishes without having given it one.

A function that is called whole has `If` and `While` ops instead, which call other functions.
"""

import asyncio
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Any, Protocol

import numpy as np

from eagerly_core.errors import InternalError, InvalidArgumentError
from eagerly_server.tensorflow.frames import Arrivals, Iteration, LoopFrame
from eagerly_server.tensorflow.graphs import CONTROL, FunctionGraph, GraphNode, Role
from eagerly_server.tensorflow.rendezvous import DEAD
from eagerly_server.tensorflow.running import KernelRunner

MAX_BUSY_S = 0.005
"""How long a function may keep the I/O thread before it lets other work run."""

_KERNEL, _MERGE = Role.KERNEL, Role.MERGE  # Looking up a member of an enum is slow enough to show in the cost of an op.


class StepTransfers(Protocol):
    """How one step's values leave and reach this task."""

    def send(self, key: str, value: Any) -> None:
        """Make a value available to its receiver."""

    async def receive(self, key: str) -> Any:
        """Wait for a value from its sender."""


async def run_function(
    graph: FunctionGraph, arguments: Sequence[Any], runner: KernelRunner, transfers: StepTransfers
) -> list[Any]:
    """Run a function to its end, and return its results. The first error cancels the nodes that are waiting."""
    if len(arguments) != graph.argument_count:
        raise InvalidArgumentError(f"{graph.name} takes {graph.argument_count} arguments, not {len(arguments)}.")
    return await _FunctionRun(graph, arguments, runner, transfers).run()


class _FunctionRun:
    """The state of one call of one function. The I/O thread owns it."""

    def __init__(
        self, graph: FunctionGraph, arguments: Sequence[Any], runner: KernelRunner, transfers: StepTransfers
    ) -> None:
        self._graph, self._arguments, self._runner, self._transfers = graph, arguments, runner, transfers
        self._results: list[Any] = [None] * graph.result_count
        self._ready = deque[tuple[GraphNode, Iteration, list[Any], bool]]()  # The flag says whether the node is dead.
        self._waiting: dict[asyncio.Task[list[Any]], tuple[GraphNode, Iteration, bool]] = {}
        self._finished = asyncio.Queue[asyncio.Task[list[Any]]]()

    async def run(self) -> list[Any]:
        root = LoopFrame("", None, entry_count=0, parallel_iterations=1).iterations[0]
        for node in self._graph.roots:
            self._make_ready(node, root, [], is_dead=False)
        try:
            while self._ready or self._waiting:
                busy_until = time.monotonic() + MAX_BUSY_S
                while self._ready and time.monotonic() < busy_until:
                    self._start(*self._ready.popleft())
                if self._ready:
                    await asyncio.sleep(0)
                while not self._finished.empty() or (self._waiting and not self._ready):
                    self._collect(await self._finished.get())
        finally:
            for task in self._waiting:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # Otherwise asyncio logs the errors that followed the first.
        if any(result is None or result is DEAD for result in self._results):
            raise InternalError(f"The function {self._graph.name} ended without a value for each of its results.")
        return self._results

    def _start(self, node: GraphNode, iteration: Iteration, inputs: list[Any], is_dead: bool) -> None:
        """Run a node that is ready, or start the task in which it waits."""
        role, outputs = node.role, None
        if role is _KERNEL:
            if not is_dead and (outputs := self._runner.try_inline(node.detail, inputs)) is None:
                return self._wait(node, iteration, is_dead, self._runner.run_on_thread(node.detail, inputs))
        elif role is Role.RECEIVE:
            return self._wait(node, iteration, is_dead, self._receive(node.detail + iteration.key_suffix))
        elif role is Role.SEND:
            self._transfers.send(node.detail + iteration.key_suffix, DEAD if is_dead else inputs[0])
        elif role is Role.ENTER or role is Role.NEXT_ITERATION or role is Role.EXIT:
            self._cross_frames(node, iteration, DEAD if is_dead else inputs[0])
            return self._finish(iteration)
        elif is_dead:
            pass
        elif role is Role.ARGUMENT:
            outputs = [self._arguments[node.detail]]
        elif role is Role.RESULT:
            self._results[node.detail] = inputs[0]
        elif role is Role.SWITCH:
            outputs = [DEAD] * node.detail
            outputs[_chosen_branch(inputs[1], node.detail)] = inputs[0]
        elif role is _MERGE:
            outputs = inputs
        else:
            return self._wait(node, iteration, is_dead, self._call(node, inputs))
        self._deliver(node, iteration, outputs, is_dead)
        return self._finish(iteration)

    def _wait(self, node: GraphNode, iteration: Iteration, is_dead: bool, work: Coroutine[Any, Any, list[Any]]) -> None:
        task = asyncio.create_task(work)
        self._waiting[task] = node, iteration, is_dead
        task.add_done_callback(self._finished.put_nowait)

    def _collect(self, task: asyncio.Task[list[Any]]) -> None:
        node, iteration, is_dead = self._waiting.pop(task)
        self._deliver(node, iteration, task.result(), is_dead)
        self._finish(iteration)

    async def _receive(self, key: str) -> list[Any]:
        return [await self._transfers.receive(key)]

    async def _call(self, node: GraphNode, inputs: list[Any]) -> list[Any]:
        """Run a node that calls functions."""
        graphs, runner, transfers = node.detail, self._runner, self._transfers
        if node.role is Role.CALL:
            return await run_function(graphs[0], inputs, runner, transfers)
        if node.role is not Role.WHILE:
            chosen = _chosen_branch(inputs[0], len(graphs)) if node.role is Role.CASE else not _is_true(inputs[0])
            return await run_function(graphs[chosen], inputs[1:], runner, transfers)
        condition, body = graphs
        while _is_true((await run_function(condition, inputs, runner, transfers))[0]):
            inputs[:] = await run_function(body, inputs, runner, transfers)
            await asyncio.sleep(0)  # A loop of small kernels would otherwise never let other work run.
        return inputs

    def _deliver(self, node: GraphNode, iteration: Iteration, outputs: list[Any] | None, is_dead: bool) -> None:
        """Pass a node's outputs along its edges within an iteration. Without outputs, every value is dead."""
        for output, consumer, position in node.consumers:
            value = (DEAD if is_dead else None) if output == CONTROL else DEAD if outputs is None else outputs[output]
            arrivals = iteration.arrivals.get(consumer)
            if arrivals is None:
                arrivals = iteration.arrivals[consumer] = Arrivals(consumer)
            arrivals.missing -= 1
            if position != CONTROL:
                arrivals.values[position] = value
            if consumer.role is _MERGE:
                self._try_merge(consumer, iteration, arrivals)
                continue
            arrivals.is_dead |= value is DEAD
            if not arrivals.missing:
                del iteration.arrivals[consumer]
                self._make_ready(consumer, iteration, arrivals.values, arrivals.is_dead)

    def _try_merge(self, node: GraphNode, iteration: Iteration, arrivals: Arrivals) -> None:
        """Make a `Merge` ready, once in each iteration, if its control edges have arrived and its value is known."""
        values = arrivals.values
        absent = sum(value is None for value in values)
        if arrivals.is_dead or arrivals.missing > absent:
            return
        live = next((at for at, value in enumerate(values) if value is not None and value is not DEAD), None)
        # The `Merge` of a loop's variable gets only one value in each iteration: from `Enter` or from `NextIteration`.
        if live is not None or not absent or (node.detail and absent < len(values)):
            arrivals.is_dead = True
            outputs = [] if live is None else [values[live], np.array(live, np.int32)]
            values[:] = [None if value is None else DEAD for value in values]  # This frees the value.
            self._make_ready(node, iteration, outputs, is_dead=live is None)

    def _make_ready(self, node: GraphNode, iteration: Iteration, inputs: list[Any], is_dead: bool) -> None:
        iteration.outstanding += 1
        self._ready.append((node, iteration, inputs, is_dead))

    def _forward(self, node: GraphNode, iteration: Iteration, value: Any) -> None:
        self._deliver(node, iteration, [value], value is DEAD)

    def _cross_frames(self, node: GraphNode, iteration: Iteration, value: Any) -> None:
        """Run an `Enter`, `NextIteration` or `Exit` node, whose value goes to another iteration than its own."""
        frame = iteration.frame
        if node.role is Role.ENTER:
            self._enter(node, iteration, value)
        elif frame.parent is None:
            raise InvalidArgumentError(f"The node {node.name} of {self._graph.name} is outside every loop.")
        elif node.role is Role.EXIT:
            frame.exits[node] = frame.exits.get(node, False) or value is not DEAD
            if value is not DEAD:
                self._forward(node, frame.parent, value)
        elif value is not DEAD:
            if following := frame.iterations.get(iteration.number + 1):
                self._forward(node, following, value)
            else:
                frame.deferred.append((node, value))
                self._begin_deferred(frame, iteration.number + 1)

    def _enter(self, node: GraphNode, parent: Iteration, value: Any) -> None:
        name = node.detail.frame_name
        if name not in parent.children:
            parent.children[name] = LoopFrame(
                name, parent, self._graph.entry_counts[name], node.detail.parallel_iterations
            )
            parent.outstanding += 1
        frame = parent.children[name]
        frame.missing_entries -= 1
        if node.detail.is_constant:
            frame.constants.append((node, value))
        for iteration in frame.iterations.values() if node.detail.is_constant else [frame.iterations[0]]:
            self._forward(node, iteration, value)
        self._retire_iterations(frame)

    def _begin_deferred(self, frame: LoopFrame, number: int) -> None:
        """Begin the iteration with this number, if values are waiting for it and the frame has room for it."""
        if frame.deferred and len(frame.iterations) < frame.parallel_iterations:
            iteration = frame.iterations[number] = Iteration(frame, number)
            arriving, frame.deferred = [*frame.constants, *frame.deferred], []
            for node, value in arriving:
                self._forward(node, iteration, value)

    def _finish(self, iteration: Iteration) -> None:
        """Record that a node or a child frame of the iteration has finished."""
        iteration.outstanding -= 1
        if not iteration.outstanding:
            self._retire_iterations(iteration.frame)

    def _retire_iterations(self, frame: LoopFrame) -> None:
        """Remove a loop's finished iterations, oldest first, and end the frame after its last."""
        if frame.parent is None or frame.missing_entries:
            return
        while frame.iterations and not (oldest := next(iter(frame.iterations.values()))).outstanding:
            following_number = oldest.number + len(frame.iterations)
            del frame.iterations[oldest.number]
            self._begin_deferred(frame, following_number)
        if not frame.iterations:
            for node in [node for node, was_live in frame.exits.items() if not was_live]:
                self._forward(node, frame.parent, DEAD)
            del frame.parent.children[frame.name]
            self._finish(frame.parent)


def _is_true(condition: Any) -> bool:
    """Return a condition's value. As in TensorFlow, a tensor that is not a scalar is true unless it is empty."""
    return bool(condition.size if condition.ndim else condition)


def _chosen_branch(index: Any, count: int) -> int:
    """Return the branch that a boolean or an integer selects. An integer that is out of range selects the last."""
    if index.size != 1:
        raise InvalidArgumentError(f"A branch needs a scalar condition, not one of the shape {index.shape}.")
    return chosen if 0 <= (chosen := int(index.item())) < count else count - 1
