"""What the ids in a program stand for."""

from typing import Any

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.execution import programs
from eagerly_core.ops.variables import Cell
from eagerly_protos import worker_pb2 as pb
from eagerly_server.engine.definitions import Definitions
from eagerly_server.engine.jobs import Promise, settled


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
