"""The result of `Function.explain`: a description of what each task would run, as text or as a Graphviz graph.

It is built from *partitions*, each of which lists the steps of the function that run on one task. A step computes an
op, sends or receives a value, or runs a branch or a loop. A `Symbol` stands for one value in the function's graph.
"""

import shutil
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from eagerly.functions.graph import COND, Graph, Symbol
from eagerly.functions.placing import Placer
from eagerly.functions.splitting import Compute, ControlFlow, Receive, Send, Step, TaskPartition
from eagerly.runtime.topology import PhysicalDevice

RENDER_TIMEOUT_S = 30.0


class Transfer(NamedTuple):
    """A value that one task sends to another during a function call.

    Attributes:
        source: The name of the sending task, such as "/job:worker/task:0".
        target: The name of the receiving task.
        bytes: The size of the value.
    """

    source: str
    target: str
    bytes: int


class Explanation:
    """A description of what each task would do in one call of a traced function.

    `Function.explain` creates it. Print it to see each task's ops. A notebook draws it if Graphviz is installed.

    Args:
        graph: The function's graph.
        placer: The devices that were assigned to the graph's values.
        partitions: The steps that each task runs.

    Attributes:
        tasks: The names of the tasks that take part in the call.
        transfers: The `Transfer`s between the function's ops. A transfer inside a branch or a loop is listed once,
            however many times it runs. Arguments and captured tensors are not listed, because each is copied to a task
            only the first time that it is used there.
    """

    def __init__(self, graph: Graph, placer: Placer, partitions: list[TaskPartition]) -> None:
        self._name, self._partitions, self._placer = graph.name, partitions, placer
        self._names = {symbol: f"in{index}" for index, symbol in enumerate(graph.inputs)}
        self._input_count = len(graph.inputs)
        self.tasks = [_task_name(partition.device) for partition in partitions]
        self.transfers = [
            Transfer(_task_name(partition.device), _task_name(step.target.device), step.value.meta.spec.size_bytes)
            for partition in partitions
            for step in _all_steps(partition)
            if isinstance(step, Send)
        ]

    def __repr__(self) -> str:
        transferred_bytes = sum(transfer.bytes for transfer in self.transfers)
        lines = [f"{self._name}: {transferred_bytes:,} bytes cross between tasks in each call"]
        for partition in self._partitions:
            lines += [
                _task_name(partition.device),
                *map("  {}".format, [*self._input_lines(partition), *self._step_lines(partition)]),
            ]
        return "\n".join(lines)

    @property
    def dot(self) -> str:
        """The graph in Graphviz's DOT language, with one cluster for each task and transfers drawn in red."""
        lines = [
            f"digraph {_quoted(self._name)} {{",
            "node [shape=box, style=rounded, fontname=sans]; edge [fontname=sans]",
        ]
        producers: dict[tuple[TaskPartition, Symbol], str] = {}  # The DOT box that defines each value in a partition.
        edges: list[tuple[TaskPartition, Symbol, str]] = []  # Each use of a value in a partition, and the box using it.
        # The partition that sent each received value, keyed by the receiving partition and the value.
        senders = {
            (partition, step.transfer): step.source
            for partition in self._partitions
            for step in partition.steps
            if isinstance(step, Receive)
        }
        for number, partition in enumerate(self._partitions):
            lines.append(f"subgraph cluster{number} {{ fontname=sans; label={_quoted(_task_name(partition.device))}")
            for symbol in partition.inputs:
                producers[partition, symbol] = box = f"n{number}_{self._names[symbol]}"
                lines.append(f"{box} [shape=plain, label={_quoted(f'{self._names[symbol]}: {symbol.meta.spec}')}]")
            for index, step in enumerate(partition.steps):
                if isinstance(step, Compute | ControlFlow):
                    # `needs` is a node's inputs without the Python scalars, which have no box to draw an edge from.
                    inputs = step.node.used_symbols if isinstance(step, Compute) else step.inputs
                    outputs = step.node.outputs if isinstance(step, Compute) else step.outputs
                    producers.update({(partition, output): f"n{number}_{index}" for output in outputs})
                    edges += [(partition, operand, f"n{number}_{index}") for operand in inputs]
                    label = " ".join([step.node.op, *(str(output.meta.spec) for output in outputs)])
                    lines.append(f"n{number}_{index} [label={_quoted(label)}]")
            lines.append("}")
        for partition, symbol, box in edges:
            source = senders.get((partition, symbol), partition)
            style = "" if source is partition else f' [color=red, label=" {symbol.meta.spec.size_bytes:,} bytes"]'
            lines.append(f"{producers[source, symbol]} -> {box}{style}")
        return "\n".join([*lines, "}"])

    def _repr_svg_(self) -> str | None:
        """Render the graph for a notebook, or return None if Graphviz is not installed."""
        program = shutil.which("dot")
        if program is None:
            return None
        return subprocess.check_output([program, "-Tsvg"], input=self.dot, encoding="utf-8", timeout=RENDER_TIMEOUT_S)

    def _input_lines(self, partition: TaskPartition) -> Iterator[str]:
        """Yield a line for each of a partition's inputs, which names its source if that is outside the task.

        The task keeps its copy of an input. So the line says "when new": only a tensor that the task lacks is copied.
        """
        for symbol in partition.inputs:
            source, spec = self._placer.metas[symbol].device, symbol.meta.spec
            origin = f", from {_task_name(source) if source else 'the client'} when new ({spec.size_bytes:,} bytes)"
            # Each task has one stream of instructions, so two devices with the same stream are on the same task.
            is_local = source and source.stream is partition.device.stream
            yield f"{self._names[symbol]}: {spec}{'' if is_local else origin}"

    def _step_lines(self, partition: TaskPartition) -> Iterator[str]:
        for step in partition.steps:
            if isinstance(step, Compute):
                results = "".join(f"{self._label(output)}: {output.meta.spec} = " for output in step.node.outputs)
                yield f"{results}{step.node.op}({', '.join(map(self._label, step.node.inputs))})"
            elif isinstance(step, Send):
                size_bytes = step.value.meta.spec.size_bytes
                # `value` is the sender's symbol and `transfer` is the receiver's. Both lines print the receiver's, so
                # that the reader can match a send with its receive.
                yield f"send {self._label(step.transfer)} to {_task_name(step.target.device)} ({size_bytes:,} bytes)"
            elif isinstance(step, Receive):
                yield f"receive {self._label(step.transfer)} from {_task_name(step.source.device)}"
            else:
                results = ", ".join(map(self._label, step.outputs))
                yield f"{results and results + ' = '}{step.node.op}({', '.join(map(self._label, step.inputs))})"
                titles = ["if true", "if false"] if step.node.operation is COND else ["each iteration"]
                for title, body in zip(titles, step.bodies, strict=True):
                    yield f"  {title}, with ({', '.join(map(self._label, body.inputs))}):"
                    yield from map("    {}".format, self._step_lines(body))
        if partition.outputs:
            yield f"return {', '.join(map(self._label, partition.outputs))}"

    def _label(self, operand: Symbol | complex) -> str:
        """Return the name to print for an operand: `in0` for an input, `t0` for a result, or a scalar's value."""
        if not isinstance(operand, Symbol):
            return repr(operand)
        return self._names.setdefault(operand, f"t{len(self._names) - self._input_count}")


def _all_steps(partition: TaskPartition) -> Iterator[Step]:
    """Yield a partition's steps, including those in the bodies of its branches and loops."""
    for step in partition.steps:
        yield step
        for body in step.bodies if isinstance(step, ControlFlow) else ():
            yield from _all_steps(body)


def _task_name(device: PhysicalDevice) -> str:
    return f"/job:{device.name.job}/task:{device.name.task}"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
