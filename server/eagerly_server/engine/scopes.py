"""What the ids in a program stand for."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from eagerly_core import VERSION
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.execution import programs
from eagerly_core.ops.hosts import Host
from eagerly_core.ops.specs import DTYPES
from eagerly_core.ops.table import OPS, TWO, Kernel, Op, Subject
from eagerly_core.ops.variables import Cell
from eagerly_protos import worker_pb2 as pb
from eagerly_server.engine.budgets import Budget
from eagerly_server.engine.jobs import Promise, settled


class Definition(NamedTuple):
    op: Op
    kernel: Kernel
    label: str


class Definitions:
    def __init__(self, host: Host, budget: Budget | None) -> None:
        self._host = host
        self._budget = budget
        self.all: dict[int, Definition] = {}
        # The ops that may run out of turn, for the hot loop.
        self.pure: dict[int, Definition] = {}
        self.binary: dict[int, Definition] = {}

    def add(self, messages: Iterable[pb.Definition]) -> None:
        for message in messages:
            definition = self.all[message.id] = self._define(message)
            if not definition.op.stateful:
                (self.binary if definition.op.operand_counts == TWO else self.pure)[message.id] = definition

    def remove(self, number: int) -> None:
        for table in (self.all, self.pure, self.binary):
            table.pop(number, None)

    def _define(self, message: pb.Definition) -> Definition:
        op, attributes = OPS.get(message.op), programs.unpack_attributes(message.attributes)
        if op is None:
            raise InvalidArgumentError(f"eagerly {VERSION} has no op {message.op[:100]!r}. Upgrade this worker")
        if not attributes.keys() <= set(op.attribute_names.split()):
            raise InvalidArgumentError(f"{op.name} takes no attributes but: {op.attribute_names or 'none'}")
        if attributes.get("dtype") not in (None, *DTYPES):
            raise InvalidArgumentError(f"A tensor cannot have the dtype {str(attributes['dtype'])[:100]!r}")
        ahead = [self._host] if op.subject in (Subject.HOST, Subject.COORDINATOR) else []
        kernel = functools.partial(op.kernel, *ahead, **attributes) if attributes or ahead else op.kernel
        label = f"{op.name} {str(attributes['key'])[:100]!r}" if "key" in attributes else op.name
        return Definition(op, self._budget.guard(op, kernel, attributes) if self._budget else kernel, label)


class Scope:
    """The values of a context, or of one call of a function."""

    __slots__ = ("call", "definitions", "others", "site", "values")

    def __init__(self, definitions: Definitions, call: int = 0, site: int = 0) -> None:
        self.definitions = definitions
        self.call = call
        self.site = site  # The call's, whose bits are added to the sites of its ops.
        self.values: dict[int, Any] = {}  # Arrays and scalars, which any kernel may be given.
        self.others: dict[int, Promise | pb.Failure | Cell] = {}

    def look_up(self, number: int) -> Any:
        """A value, a variable, a pending promise or a failure."""
        if number in self.values:
            return self.values[number]
        if number not in self.others:
            raise InvalidArgumentError(f"An instruction uses the id {number}, which names no value")
        value = settled(self.others.pop(number))
        self.bind(number, value)
        return value

    def bind(self, number: int, value: Any) -> None:
        if isinstance(value, Promise | pb.Failure | Cell):
            self.others[number] = value
        else:
            self.values[number] = value

    def sizes_bytes(self) -> list[int]:
        """From any thread."""
        stored = [value for number, value in self.values.copy().items() if number > 0]
        return [getattr(value, "nbytes", 0) for value in (*stored, *map(settled, self.others.copy().values()))]


class Part:
    """This task's share of a function."""

    def __init__(self, message: pb.Part, definitions: Definitions) -> None:
        self.definitions = definitions
        self.definitions.add(message.program.definitions)
        self.words = programs.unpack_words(message.program)
        self.literals = programs.unpack_literals(message.program)
        self.inputs = list(message.inputs)
        self.outputs = list(message.outputs)
        self.size_bytes = message.ByteSize()
