"""Definitions: an op, bound to its attributes, a backend and a device."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from eagerly_core.execution import programs
from eagerly_core.ops import python
from eagerly_core.ops.hosts import Host
from eagerly_core.ops.op import TWO, Kernel, Op, Subject
from eagerly_core.ops.table import checked_op
from eagerly_protos import worker_pb2 as pb
from eagerly_server.backends.base import Backend
from eagerly_server.engine.budgets import Budget


class Task(Host, Protocol):
    @property
    def backend(self) -> Backend: ...


class Definition(NamedTuple):
    op: Op
    kernel: Kernel
    overwrite: Callable[[list[Any]], Any] | None
    label: str

    def compute(self, operands: list[Any]) -> Any:
        result = self.overwrite(operands) if self.overwrite else None
        return self.kernel(*operands) if result is None else result


class Definitions:
    def __init__(self, task: Task, budget: Budget | None) -> None:
        self._task = task
        self._budget = budget
        self.all: dict[int, Definition] = {}
        # For the hot loop: the ops that may run out of turn, and again if they fail.
        self.pure: dict[int, Definition] = {}
        self.binary: dict[int, Definition] = {}

    def add(self, messages: Iterable[pb.Definition]) -> None:
        for message in messages:
            definition = self.all[message.id] = self._define(message)
            if not (definition.op.stateful or definition.op.is_custom or definition.overwrite):
                (self.binary if definition.op.operand_counts == TWO else self.pure)[message.id] = definition

    def remove(self, number: int) -> None:
        for table in (self.all, self.pure, self.binary):
            table.pop(number, None)

    def _define(self, message: pb.Definition) -> Definition:
        attributes, backend, overwrite = programs.unpack_attributes(message.attributes), self._task.backend, None
        name = message.op[:1000]
        op = python.find(name, self._task.allows_python) if ":" in name else checked_op(name, attributes)
        if op.subject in (Subject.ARRAYS, Subject.CONTENT):
            kernel = backend.kernel(op, attributes, message.device, message.widens)
            if message.reuses and not message.widens:
                overwrite = backend.overwriter(op, attributes)
        else:
            kernel = (
                op.kernel if op.subject is Subject.VARIABLE else functools.partial(op.kernel, self._task, **attributes)
            )
        label = f"{op.name} {str(attributes['key'])[:100]!r}" if "key" in attributes else op.name
        return Definition(op, self._budget.guard(op, kernel, attributes) if self._budget else kernel, overwrite, label)
