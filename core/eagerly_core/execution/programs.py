"""Programs: instructions packed as 64-bit words.

An instruction is `code, site, result, count` and then `count` operands. The code is the id of a definition, or one
of those below. An operand is the id of a value, or -n for the program's nth literal. A result of 0 is none.
A negative word in place of a code releases that id, be it a value's, a definition's or a part's.
"""

import itertools
import json
import struct
from array import array
from collections.abc import Sequence
from typing import Any

from eagerly_core.errors import InvalidArgumentError, OutOfRangeError
from eagerly_core.ops.op import Attributes
from eagerly_core.ops.specs import SCALAR_TYPES, Scalar, Spec
from eagerly_protos.worker_pb2 import Program

SEND = 1
"""Operands: peer, value. The result is the transfer's id, and names nothing on this task."""
RECEIVE = 2
"""Operands: peer, weight. The result is also the transfer's id."""
CALL = 3
"""Operands: part, its inputs, then ids for its outputs. The result is the call's id, the same on every task."""
SYNC = 4
"""Sends the client Stats under the result's id, once all before is done. Its operand says what they are to hold."""
NOTHING_MORE, SIZES, VARIABLES, START_TIMELINE, END_TIMELINE = range(5)
BRANCH = 5
"""In a part. Operands: two bodies, a condition, their inputs, then ids for their outputs. The result only names it."""
LOOP = 6
"""In a part. Operands: a body, its inputs, then ids for the final state. The result only names it.

The inputs are a condition, the state and whatever else the body reads. Its outputs are the next condition and state.
"""
CANCEL_SCOPE = 7
"""Operands: the tokens that can cancel the next instruction, which is a call or an op that may wait."""

FIRST_ID = 16
EVERY_ID = 2**63 - 1
HEADER_WORDS = 4
CLIENT = 0
"""The peer number of the client's process."""

# Work in flight is weighed in words, and a tensor on its way weighs one word for each 2 KiB.
BYTES_PER_WORD = 2 << 10
WINDOW = 1 << 17
"""The weight that a client may have unfinished on one task: about 18,000 ops, or 256 MiB of transfers."""

_encode_literals = json.JSONEncoder(default=lambda number: [number.real, number.imag]).encode


def transfer_cost(spec: Spec) -> int:
    return spec.size_bytes // BYTES_PER_WORD


def pack(program: Program, words: Sequence[int], literals: Sequence[Scalar]) -> None:
    program.words = struct.pack(f"<{len(words)}q", *words)
    if literals:
        program.literals = _encode_literals(literals)


def checked_literal(value: Scalar) -> Scalar:
    if type(value) is int and not -(2**63) <= value < 2**64:
        raise OutOfRangeError(
            f"An integer of {value.bit_length():,} bits fits in no integer dtype. Write it as a float."
        )
    return value


def unpack_words(program: Program) -> list[int]:
    return array("q", program.words).tolist()


def unpack_literals(program: Program) -> dict[int, Scalar]:
    """The literals by the operands that stand for them."""
    values = [
        complex(*literal) if type(literal) is list else literal for literal in json.loads(program.literals or "[]")
    ]
    if not SCALAR_TYPES.issuperset(map(type, values)):
        raise InvalidArgumentError("A literal is not a number")
    return dict(zip(itertools.count(-1, -1), map(checked_literal, values)))


def pack_attributes(attributes: Attributes) -> str:
    return json.dumps(attributes)


def unpack_attributes(text: str) -> dict[str, Any]:
    return {name: _tuples(value) for name, value in json.loads(text).items()}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
