"""What a call would do: each task's part, and the bytes that cross."""

import shutil
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from eagerly.functions.graph import Graph, Symbol
from eagerly.functions.placing import Placer
from eagerly.functions.splitting import Compute, ControlFlow, Receive, Send, Step, TaskPartition
from eagerly.runtime.topology import PhysicalDevice

RENDER_TIMEOUT_S = 30.0


class Transfer(NamedTuple):
    source: str
    target: str
    bytes: int


class Explanation:
    """Print it for text. `.dot` is a Graphviz picture, which a notebook draws if Graphviz is installed.

    `.transfers` are those of every call, with a body's counted once. An input crosses only when it is new.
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
        lines = [
            f"digraph {_quoted(self._name)} {{",
            "node [shape=box, style=rounded, fontname=sans]; edge [fontname=sans]",
        ]
        producers, edges = dict[tuple[TaskPartition, Symbol], str](), list[tuple[TaskPartition, Symbol, str]]()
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
                    inputs, outputs = (step.node.needs, step.node.outputs) if isinstance(step, Compute) else step[3:]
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
        program = shutil.which("dot")
        if program is None:
            return None
        return subprocess.check_output([program, "-Tsvg"], input=self.dot, encoding="utf-8", timeout=RENDER_TIMEOUT_S)

    def _input_lines(self, partition: TaskPartition) -> Iterator[str]:
        for symbol in partition.inputs:
            source, spec = self._placer.metas[symbol].device, symbol.meta.spec
            origin = f", from {_task_name(source) if source else 'the client'} when new ({spec.size_bytes:,} bytes)"
            is_local = source and source.stream is partition.device.stream
            yield f"{self._names[symbol]}: {spec}{'' if is_local else origin}"

    def _step_lines(self, partition: TaskPartition) -> Iterator[str]:
        for step in partition.steps:
            if isinstance(step, Compute):
                results = "".join(f"{self._label(output)}: {output.meta.spec} = " for output in step.node.outputs)
                yield f"{results}{step.node.op}({', '.join(map(self._label, step.node.inputs))})"
            elif isinstance(step, Send):
                size_bytes = step.value.meta.spec.size_bytes
                yield f"send {self._label(step.transfer)} to {_task_name(step.target.device)} ({size_bytes:,} bytes)"
            elif isinstance(step, Receive):
                yield f"receive {self._label(step.transfer)} from {_task_name(step.source.device)}"
            else:
                results = ", ".join(map(self._label, step.outputs))
                yield f"{results and results + ' = '}{step.node.op}({', '.join(map(self._label, step.inputs))})"
                for title, body in zip(
                    ["if true", "if false"] if step.bodies[1:] else ["each turn"], step.bodies, strict=True
                ):
                    yield f"  {title}, with ({', '.join(map(self._label, body.inputs))}):"
                    yield from map("    {}".format, self._step_lines(body))
        if partition.outputs:
            yield f"return {', '.join(map(self._label, partition.outputs))}"

    def _label(self, operand: Symbol | complex) -> str:
        if not isinstance(operand, Symbol):
            return repr(operand)
        return self._names.setdefault(operand, f"t{len(self._names) - self._input_count}")


def _all_steps(partition: TaskPartition) -> Iterator[Step]:
    for step in partition.steps:
        yield step
        for body in step.bodies if isinstance(step, ControlFlow) else ():
            yield from _all_steps(body)


def _task_name(device: PhysicalDevice) -> str:
    return f"/job:{device.name.job}/task:{device.name.task}"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
