"""Function partitions, the scopes that give meaning to the ids in a program, and the frames that are being executed.

A *partition* is the piece of a traced function that runs on one task. A *body* is the same
for a branch or a loop in that function. A *context* is one client's connection to the task, and has the outermost
scope.
"""

from collections.abc import Callable, Iterator
from typing import Any

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.execution import programs
from eagerly_core.execution.transfers import TransferKey
from eagerly_core.ops.variables import VariableCell
from eagerly_protos.worker_pb2 import Failure, Partition
from eagerly_server.engine.definitions import BoundOps
from eagerly_server.engine.jobs import Promise, Tokens, settled

_MIXER = 0x9E3779B97F4A7C15  # A large odd multiplier, which hashes a body's position and iteration into a frame id.


class EffectOrder:
    """A chain of side effects. The next one waits for `last`, which is None if all earlier ones are done."""

    __slots__ = ("last",)

    def __init__(self) -> None:
        self.last: Promise | None = None


class ValueScope:
    """The values of a context, of one function call, or of one execution of a branch or loop body.

    Attributes:
        definitions: The ops that instructions in this scope can name.
        partitions: The partitions that those instructions can name: functions in the outermost scope, and otherwise
            bodies.
        order: The chain that keeps their side effects in order.
        call: The id of the enclosing call, or 0.
        location: The source location of that call, whose bits are added to the locations of its ops.
        frame_id: Distinguishes the transfers of one execution of a body from all others. It is 0 outside a body.
        tokens: The tokens that cancel the enclosing call.
        next_tokens: The tokens that cancel only the next op or call.
        values: Arrays and scalars, keyed by id, which can be passed to any kernel without a check.
        others: Promises, failures and variables, keyed by id.
    """

    __slots__ = (
        "call",
        "definitions",
        "frame_id",
        "location",
        "next_tokens",
        "order",
        "others",
        "partitions",
        "tokens",
        "values",
    )

    def __init__(self, definitions: BoundOps, partitions: "dict[int, LoadedPartition]", order: EffectOrder) -> None:
        self.definitions = definitions
        self.partitions = partitions
        self.order = order
        self.call = self.location = self.frame_id = 0
        self.tokens: Tokens = ()
        self.next_tokens: Tokens = ()
        self.values: dict[int, Any] = {}
        self.others: dict[int, Promise | Failure | VariableCell] = {}

    def key(self, transfer: int) -> TransferKey:
        """Return the key that matches a send in this scope with its receive. Every task computes the same key."""
        return self.call, transfer ^ self.frame_id

    def for_body(self, body: "LoadedPartition", order: EffectOrder, construct: int, iteration: int) -> "ValueScope":
        """Return a new scope for one execution of a body of the branch or loop with the id `construct`."""
        inner = ValueScope(body.definitions, body.bodies, order)
        inner.call, inner.location, inner.tokens = self.call, self.location, self.tokens
        inner.frame_id = ((self.frame_id * _MIXER + construct) * _MIXER + iteration + 1) * _MIXER % 2**62
        return inner

    def take_tokens(self) -> Tokens:
        """Return the tokens that cancel the op or call that is being issued."""
        tokens, self.next_tokens = self.next_tokens, ()
        return self.tokens or tokens

    def look_up(self, number: int) -> Any:
        """Return the value, variable, pending promise or failure that an id names."""
        if number in self.values:
            return self.values[number]
        if number not in self.others:
            raise InvalidArgumentError(f"An instruction uses the id {number}, which names no value")
        value = settled(self.others.pop(number))
        self.bind(number, value)  # A fulfilled promise is replaced by its value, which may move to `values`.
        return value

    def bind(self, number: int, value: Any) -> None:
        """Make an id name a value, variable, promise or failure."""
        if type(value) is Promise or type(value) is VariableCell or type(value) is Failure:
            self.others[number] = value
        else:
            self.values[number] = value

    def stored_values(self) -> list[Any]:
        """Return everything that an id names, except literals, whose ids are negative. Any thread may call this."""
        stored = [value for number, value in self.values.copy().items() if number > 0]
        return [*stored, *map(settled, self.others.copy().values())]


class LoadedPartition:
    """This task's partition of a function, or of the body of a branch or loop in one."""

    def __init__(self, message: Partition, new_definitions: Callable[[], BoundOps]) -> None:
        self.bodies = {body.id: LoadedPartition(body, new_definitions) for body in message.bodies}
        self.definitions = new_definitions()
        self.definitions.add(message.program.definitions)
        self.words = programs.unpack_words(message.program)
        self.literals = programs.unpack_literals(message.program)
        self.inputs = list(message.inputs)
        self.outputs = list(message.outputs)
        self.size_bytes = message.ByteSize()
        self.has_effects: bool = any(definition.op.stateful for definition in self.definitions.all.values()) or any(
            body.has_effects for body in self.bodies.values()
        )

    def instructions(self, position: int) -> Iterator[tuple[int, int, list[int]]]:
        """Yield the code, result and operands of each instruction from this position on, skipping releases."""
        while position < len(self.words):
            if self.words[position] < 0:  # A negative word is a release, which frees an id.
                position += 1
                continue
            start = position + programs.HEADER_WORDS
            code, result, count = self.words[position], self.words[position + 2], self.words[position + 3]
            position = start + max(count, 0)
            yield code, result, self.words[start:position]


class ExecutionFrame:
    """A batch, a call or a body whose instructions are being issued. The engine can pause it between any two.

    Attributes:
        scope: Gives meaning to the ids in the instructions.
        words: The instructions.
        partition: The partition that the instructions belong to, or None for a batch.
        on_exit: Called with the partition's outputs, which may be promises, after the last instruction has been issued.
        position: The index in `words` of the next instruction.
    """

    __slots__ = ("on_exit", "partition", "position", "scope", "words")

    def __init__(
        self,
        scope: ValueScope,
        words: list[int],
        partition: LoadedPartition | None,
        on_exit: Callable[[list[Any]], None],
    ) -> None:
        self.scope = scope
        self.words = words
        self.partition = partition
        self.on_exit = on_exit
        self.position = 0
