"""The path that every op takes. It runs the common case itself, and passes all other instructions to the interpreter.

The common case is an op without side effects whose operands are all arrays or scalars. The code avoids function calls
and attribute look-ups, because each costs a noticeable fraction of a small kernel.
"""

from collections.abc import Sequence, Sized
from typing import Any

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.execution.programs import HEADER_WORDS
from eagerly_server.engine import limits
from eagerly_server.engine.definitions import BoundOp
from eagerly_server.engine.interpreter import Interpreter
from eagerly_server.engine.scopes import ExecutionFrame

_NO_DEFINITIONS: dict[int, BoundOp] = {}


def run_slice(interpreter: Interpreter, frame: ExecutionFrame, events: Sized) -> None:
    """Issue the frame's next instructions, and advance its position.

    The slice ends after `limits.SLICE_WORDS` words, when an event is waiting, or when the interpreter asks for a pause.
    """
    scope, words, position = frame.scope, frame.words, frame.position
    values, find_binary, find_pure = scope.values, scope.definitions.binary.get, scope.definitions.pure.get
    if interpreter.timeline:  # Only the interpreter records spans.
        find_binary = find_pure = _NO_DEFINITIONS.get
    is_inline, clock, end = interpreter.is_inline, interpreter.clock, len(words)
    pause = end if end - position < limits.SLICE_WORDS else position + limits.SLICE_WORDS
    operands: Sequence[Any]
    while position < pause:
        code = words[position]
        if code < 0:
            position += 1
            if values.pop(-code, None) is None:
                interpreter.release(scope, -code)
            continue
        count = words[position + 3]
        start, position = position, position + HEADER_WORDS + count
        if count < 0 or position > end:
            raise InvalidArgumentError("The program is cut short")
        try:
            if count == 2 and (definition := find_binary(code)):
                operands = values[words[position - 2]], values[words[position - 1]]
                size = is_inline and getattr(operands[0], "size", 1) * getattr(operands[1], "size", 1)
            elif not (definition := find_pure(code)) or count not in definition.op.operand_counts:
                definition = None
            elif count == 1:
                operands = (values[words[position - 1]],)
                size = is_inline and getattr(operands[0], "size", 1)
            else:
                operands, size = [*map(values.__getitem__, words[position - count : position])], 0
        except KeyError:  # An operand is a promise, a failure or a variable.
            definition = None
        if definition is None or (
            is_inline and not (0 < size <= definition.cheap_size or definition.is_cheap(operands))
        ):
            operands = ()  # A reference from here would stop the next kernel from overwriting an array.
            if interpreter.execute(frame, start, position) or events:
                break
            continue
        if not is_inline:  # An inline op is over before anyone could ask how long it has run.
            interpreter.running = definition, clock()
        interpreter.ops += 1
        try:
            values[words[start + 2]] = definition.kernel(*operands)
        except Exception as error:
            scope.bind(words[start + 2], interpreter.fail(definition.label, error, words[start + 1] | scope.location))
        if events:
            break
    frame.position = position
