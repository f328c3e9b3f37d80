"""What the ids in a program stand for."""

from collections.abc import Callable, Iterator
from typing import Any

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.execution import programs
from eagerly_core.ops.variables import Cell
from eagerly_protos import worker_pb2 as pb
from eagerly_server.engine.definitions import Definitions
from eagerly_server.engine.jobs import Promise, Tokens, settled

_MIXER = 0x9E3779B97F4A7C15


class Order:
    """A chain of side effects."""

    __slots__ = ("last",)

    def __init__(self, last: Promise | None = None) -> None:
        self.last = last


class Scope:
    """The values of a context, of one call of a function, or of one run of a body in it."""

    __slots__ = ("call", "definitions", "order", "others", "parts", "salt", "site", "tokens", "values")

    def __init__(self, definitions: Definitions, parts: "dict[int, Part]", order: Order) -> None:
        self.definitions = definitions
        self.parts = parts
        self.order = order
        self.call = 0
        self.site = 0  # The call's, whose bits are added to the sites of its ops.
        self.salt = 0  # Tells the transfers of one run of a body from those of the next.
        self.tokens: Tokens = ()
        self.values: dict[int, Any] = {}  # Arrays and scalars, which any kernel may be given.
        self.others: dict[int, Promise | pb.Failure | Cell] = {}

    def key(self, transfer: int) -> tuple[int, int]:
        return self.call, transfer ^ self.salt

    def for_body(self, body: "Part", order: Order, construct: int, turn: int) -> "Scope":
        inner = Scope(body.definitions, body.bodies, order)
        inner.call, inner.site, inner.tokens = self.call, self.site, self.tokens
        inner.salt = ((self.salt * _MIXER + construct) * _MIXER + turn + 1) * _MIXER % 2**62
        return inner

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

    def stored_values(self) -> list[Any]:
        """Return everything that an id names, except literals. Any thread may call this."""
        stored = [value for number, value in self.values.copy().items() if number > 0]
        return [*stored, *map(settled, self.others.copy().values())]


class Part:
    """This task's share of a function, or of a body in one."""

    def __init__(self, message: pb.Part, new_definitions: Callable[[], Definitions]) -> None:
        self.bodies = {body.id: Part(body, new_definitions) for body in message.bodies}
        self.definitions = new_definitions()
        self.definitions.add(message.program.definitions)
        self.words = programs.unpack_words(message.program)
        self.literals = programs.unpack_literals(message.program)
        self.inputs = list(message.inputs)
        self.outputs = list(message.outputs)
        self.size_bytes = message.ByteSize()
        self.has_effects: bool = any(it.op.stateful for it in self.definitions.all.values()) or any(
            body.has_effects for body in self.bodies.values()
        )

    def instructions(self) -> Iterator[tuple[int, int, list[int]]]:
        """The code, the result and the operands of each."""
        words, at = self.words, 0
        while at < len(words):
            if words[at] < 0:
                at += 1
                continue
            code, _, result, count = words[at : at + programs.HEADER_WORDS]
            start, at = at + programs.HEADER_WORDS, at + programs.HEADER_WORDS + max(count, 0)
            yield code, result, words[start:at]

    def all_definitions(self) -> Iterator[Definitions]:
        yield self.definitions
        for body in self.bodies.values():
            yield from body.all_definitions()
