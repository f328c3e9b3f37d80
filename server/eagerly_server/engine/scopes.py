"""What the ids in a program stand for."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from eagerly_core import VERSION
from eagerly_core.errors import InvalidArgumentError
from eagerly_core.execution import programs
from eagerly_core.ops.specs import DTYPES
from eagerly_core.ops.table import OPS, Kernel, Op
from eagerly_protos import worker_pb2 as pb
from eagerly_server.engine.jobs import Promise, settled


class Definition(NamedTuple):
    op: Op
    kernel: Kernel


class Definitions:
    def __init__(self) -> None:
        self.all: dict[int, Definition] = {}
        self.pure: dict[int, Kernel] = {}  # The kernels that may run out of turn.

    def add(self, messages: Iterable[pb.Definition]) -> None:
        for message in messages:
            op, attributes = OPS.get(message.op), programs.unpack_attributes(message.attributes)
            if op is None:
                raise InvalidArgumentError(f"eagerly {VERSION} has no op {message.op!r}. Upgrade this worker")
            if attributes.get("dtype") not in (None, *DTYPES):
                raise InvalidArgumentError(f"A tensor cannot have the dtype {attributes['dtype']!r}")
            kernel = functools.partial(op.kernel, **attributes) if attributes else op.kernel
            self.all[message.id] = Definition(op, kernel)
            if not op.stateful:
                self.pure[message.id] = kernel

    def remove(self, number: int) -> None:
        self.all.pop(number, None)
        self.pure.pop(number, None)


class Scope:
    """The values of a context, or of one call of a function."""

    __slots__ = ("call", "definitions", "unready", "values")

    def __init__(self, definitions: Definitions, call: int = 0) -> None:
        self.definitions = definitions
        self.call = call
        self.values: dict[int, Any] = {}
        self.unready: dict[int, Promise | pb.Failure] = {}

    def look_up(self, number: int) -> Any:
        """A value, a pending promise or a failure."""
        if number in self.values:
            return self.values[number]
        if number not in self.unready:
            raise InvalidArgumentError(f"An instruction uses the id {number}, which names no value")
        value = settled(self.unready.pop(number))
        self.bind(number, value)
        return value

    def bind(self, number: int, value: Any) -> None:
        if isinstance(value, Promise | pb.Failure):
            self.unready[number] = value
        else:
            self.values[number] = value

    def sizes_bytes(self) -> list[int]:
        stored = [value for number, value in self.values.items() if number > 0]
        return [getattr(value, "nbytes", 0) for value in (*stored, *map(settled, self.unready.values()))]


class Part:
    """This task's share of a function."""

    def __init__(self, message: pb.Part) -> None:
        self.definitions = Definitions()
        self.definitions.add(message.program.definitions)
        self.words = programs.unpack_words(message.program)
        self.literals = programs.unpack_literals(message.program)
        self.inputs = list(message.inputs)
        self.outputs = list(message.outputs)
