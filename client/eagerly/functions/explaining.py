"""What a call would do: each task's part, and the bytes that cross."""

import shutil
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from eagerly.functions.graph import Graph, Symbol
from eagerly.functions.placing import Placer
from eagerly.functions.splitting import Compute, Construct, Receive, Send, Step, TaskPartition
from eagerly.runtime.topology import PhysicalDevice

DRAW_S = 30.0


class Transfer(NamedTuple):
    source: str
    target: str
    bytes: int


class Explanation:
    """Print it for text. `.dot` is a Graphviz picture, which a notebook draws if Graphviz is installed.

    `.transfers` are those of every call, with a body's counted once. An input crosses only when it is new.
    """

    def __init__(self, graph: Graph, placer: Placer, parts: list[TaskPartition]) -> None:
        self._name, self._parts, self._placer = graph.name, parts, placer
        self._names = {symbol: f"in{at}" for at, symbol in enumerate(graph.inputs)}
        self._inputs = len(graph.inputs)
        self.tasks = [_task(part.device) for part in parts]
        self.transfers = [
            Transfer(_task(part.device), _task(step.target.device), step.value.meta.spec.size_bytes)
            for part in parts
            for step in _all_steps(part)
            if isinstance(step, Send)
        ]

    def __repr__(self) -> str:
        crossing = sum(transfer.bytes for transfer in self.transfers)
        lines = [f"{self._name}: {crossing:,} bytes cross between tasks in each call"]
        for part in self._parts:
            lines += [_task(part.device), *map("  {}".format, [*self._input_lines(part), *self._lines(part)])]
        return "\n".join(lines)

    @property
    def dot(self) -> str:
        lines = [
            f"digraph {_quoted(self._name)} {{",
            "node [shape=box, style=rounded, fontname=sans]; edge [fontname=sans]",
        ]
        makers, edges = dict[tuple[TaskPartition, Symbol], str](), list[tuple[TaskPartition, Symbol, str]]()
        senders = {
            (part, it.transfer): it.source for part in self._parts for it in part.steps if isinstance(it, Receive)
        }
        for number, part in enumerate(self._parts):
            lines.append(f"subgraph cluster{number} {{ fontname=sans; label={_quoted(_task(part.device))}")
            for symbol in part.inputs:
                makers[part, symbol] = box = f"n{number}_{self._names[symbol]}"
                lines.append(f"{box} [shape=plain, label={_quoted(f'{self._names[symbol]}: {symbol.meta.spec}')}]")
            for at, step in enumerate(part.steps):
                if isinstance(step, Compute | Construct):
                    inputs, outputs = (step.node.needs, step.node.outputs) if isinstance(step, Compute) else step[3:]
                    makers.update({(part, it): f"n{number}_{at}" for it in outputs})
                    edges += [(part, it, f"n{number}_{at}") for it in inputs]
                    label = " ".join([step.node.op, *(str(it.meta.spec) for it in outputs)])
                    lines.append(f"n{number}_{at} [label={_quoted(label)}]")
            lines.append("}")
        for part, symbol, box in edges:
            source = senders.get((part, symbol), part)
            style = "" if source is part else f' [color=red, label=" {symbol.meta.spec.size_bytes:,} bytes"]'
            lines.append(f"{makers[source, symbol]} -> {box}{style}")
        return "\n".join([*lines, "}"])

    def _repr_svg_(self) -> str | None:
        program = shutil.which("dot")
        if program is None:
            return None
        return subprocess.check_output([program, "-Tsvg"], input=self.dot, encoding="utf-8", timeout=DRAW_S)

    def _input_lines(self, part: TaskPartition) -> Iterator[str]:
        for symbol in part.inputs:
            home, spec = self._placer.metas[symbol].device, symbol.meta.spec
            origin = f", from {_task(home) if home else 'the client'} when new ({spec.size_bytes:,} bytes)"
            yield f"{self._names[symbol]}: {spec}{'' if home and home.stream is part.device.stream else origin}"

    def _lines(self, part: TaskPartition) -> Iterator[str]:
        for step in part.steps:
            if isinstance(step, Compute):
                made = "".join(f"{self._label(it)}: {it.meta.spec} = " for it in step.node.outputs)
                yield f"{made}{step.node.op}({', '.join(map(self._label, step.node.inputs))})"
            elif isinstance(step, Send):
                size_bytes = step.value.meta.spec.size_bytes
                yield f"send {self._label(step.transfer)} to {_task(step.target.device)} ({size_bytes:,} bytes)"
            elif isinstance(step, Receive):
                yield f"receive {self._label(step.transfer)} from {_task(step.source.device)}"
            else:
                made = ", ".join(map(self._label, step.outputs))
                yield f"{made and made + ' = '}{step.node.op}({', '.join(map(self._label, step.inputs))})"
                for title, body in zip(
                    ["if true", "if false"] if step.bodies[1:] else ["each turn"], step.bodies, strict=True
                ):
                    yield f"  {title}, with ({', '.join(map(self._label, body.inputs))}):"
                    yield from map("    {}".format, self._lines(body))
        if part.outputs:
            yield f"return {', '.join(map(self._label, part.outputs))}"

    def _label(self, operand: Symbol | complex) -> str:
        if not isinstance(operand, Symbol):
            return repr(operand)
        return self._names.setdefault(operand, f"t{len(self._names) - self._inputs}")


def _all_steps(part: TaskPartition) -> Iterator[Step]:
    for step in part.steps:
        yield step
        for body in step.bodies if isinstance(step, Construct) else ():
            yield from _all_steps(body)


def _task(device: PhysicalDevice) -> str:
    return f"/job:{device.name.job}/task:{device.name.task}"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
