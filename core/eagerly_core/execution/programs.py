"""The encoding of programs, which are sequences of instructions packed as 64-bit words.

A client sends programs to a task, which runs them. Instructions refer by id to values, to definitions (an op with its
attributes) and to partitions (the part of a traced function that runs on this task). A peer is another process, which
an instruction names by a number that the client chose. A literal is a Python scalar that travels beside the words.

An instruction is the four words `code, location, result, count`, followed by `count` operands.

- `code` is the id of an op's definition, or one of the control codes below.
- `location` is the client's number for the source line that issued the instruction.
- `result` is the id to give to the result, or 0 if there is none.
- An operand is the id of a value, or -n for the program's nth literal.

A negative word in place of a code releases the value, definition or partition whose id is that word's negation.
"""

import itertools
import json
from array import array
from collections.abc import Sequence
from typing import Any

from eagerly_core.errors import InvalidArgumentError, OutOfRangeError
from eagerly_core.ops.op import Attributes
from eagerly_core.ops.specs import SCALAR_TYPES, Scalar, Spec
from eagerly_protos.worker_pb2 import Program

SEND = 1
"""Sends a value. Operands: peer, value. The result word is the transfer's id, and names no value on this task."""
RECEIVE = 2
"""Receives a value. Operands: peer, `transfer_cost`. The result's id is also the transfer's id."""
CALL = 3
"""Calls a function. Operands: partition, inputs, then ids for the outputs. The result is the call's id on all tasks."""
SYNC = 4
"""Waits for all earlier instructions, then sends `Stats` to the client. Its operand is one of the requests below."""
NOTHING_MORE, SIZES, VARIABLES, START_TIMELINE, END_TIMELINE = range(5)
"""What a `SYNC` also does: nothing, report memory use, list named variables, or start or end a profile."""
BRANCH = 5
"""Runs one of two bodies, inside a function. Operands: both bodies, a condition, inputs, then ids for the outputs.

The result word only identifies the instruction.
"""
LOOP = 6
"""Repeats a body, inside a function. Operands: the body, its inputs, then ids for the final state.

The inputs are a condition, the state and whatever else the body reads. Its outputs are the next condition and state.
The result word only identifies the instruction.
"""
CANCEL_SCOPE = 7
"""Makes the next instruction, a call or a blocking op, cancellable. Operands: the ids of cancellation tokens."""

FIRST_ID = 16
"""The lowest id of a value, definition or partition. Lower numbers are reserved for control codes."""
EVERY_ID = 2**63 - 1
"""A bound above all ids. An `Abandon` message with this bound gives up every transfer from its source."""
HEADER_WORDS = 4
CLIENT = 0
"""The peer number of the client's process."""

# Flow control measures the cost of unfinished work in instruction words. Each 2 KiB in transit counts as one word.
BYTES_PER_WORD = 2 << 10
WINDOW = 1 << 17
"""The cost that a client may have unfinished on one task: about 18,000 ops, or 256 MiB of transfers."""

_MIN_INTEGER, _MAX_INTEGER = -(2**63), 2**64 - 1

# JSON has no complex numbers, so one is written as the list [real, imag].
_encode_literals = json.JSONEncoder(default=lambda number: [number.real, number.imag]).encode


def transfer_cost(spec: Spec) -> int:
    """Return how much a tensor in transit counts against the flow-control `WINDOW`."""
    return spec.size_bytes // BYTES_PER_WORD


def pack(program: Program, words: Sequence[int], literals: Sequence[Scalar]) -> None:
    """Store instruction words and their literals in a `Program` message."""
    program.words = array("q", words).tobytes()
    if literals:
        program.literals = _encode_literals(literals)


def checked_literal(value: Scalar) -> Scalar:
    """Return a Python scalar, or raise OutOfRangeError if it is an integer that needs more than 64 bits."""
    if type(value) is int and not _MIN_INTEGER <= value <= _MAX_INTEGER:
        raise OutOfRangeError(
            f"An integer of {value.bit_length():,} bits fits in no integer dtype. Write it as a float."
        )
    return value


def unpack_words(program: Program) -> list[int]:
    """Return the instruction words of a program."""
    return array("q", program.words).tolist()


def unpack_literals(program: Program) -> dict[int, Scalar]:
    """Return a program's literals, keyed by the negative operands that refer to them."""
    values = [
        complex(*literal) if type(literal) is list else literal for literal in json.loads(program.literals or "[]")
    ]
    if not SCALAR_TYPES.issuperset(map(type, values)):
        raise InvalidArgumentError("A literal is not a number")
    return dict(zip(itertools.count(-1, -1), map(checked_literal, values)))


def pack_attributes(attributes: Attributes) -> str:
    """Serialise an op's attributes as JSON."""
    return json.dumps(attributes)


def unpack_attributes(text: str) -> dict[str, Any]:
    """Parse an op's attributes from JSON, with every list converted to a tuple."""
    return {name: _tuples(value) for name, value in json.loads(text).items()}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
