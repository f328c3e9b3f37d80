"""The path that every op takes. It runs the common case itself, and passes all other instructions to the interpreter.

The common case is an op without side effects whose operands are all arrays or scalars. The loop keeps what it needs in
local variables, because even compiled, an attribute look-up costs a noticeable fraction of a small kernel.
"""

from collections.abc import Sized
from typing import Any

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.execution import programs
from eagerly_server.engine import limits
from eagerly_server.engine.definitions import BoundOp
from eagerly_server.engine.interpreter import Interpreter
from eagerly_server.engine.scopes import ExecutionFrame

HEADER_WORDS = programs.HEADER_WORDS  # Compiled, this is a C variable.


def run_slice(interpreter: Interpreter, frame: ExecutionFrame, events: Sized) -> None:
    """Issue the frame's next instructions, and advance its position.

    The slice ends after `limits.SLICE_WORDS` words, when an event is waiting, or when the interpreter asks for a pause.
    """
    scope, words, position = frame.scope, frame.words, frame.position
    values = scope.values
    pure_ops: dict[int, BoundOp] = {} if interpreter.timeline else scope.definitions.pure  # This loop records no spans.
    is_inline, clock, end, uncounted_ops = interpreter.is_inline, interpreter.clock, len(words), 0
    pause = min(end, position + limits.SLICE_WORDS)
    while position < pause:
        code = words[position]
        if code < 0:
            position += 1
            if values.pop(-code, None) is None:
                interpreter.release(scope, -code)
            continue
        count = words[position + 3]
        if not 0 <= count <= end - position - HEADER_WORDS:
            raise InvalidArgumentError("The program is cut short")
        start, position = position, position + HEADER_WORDS + count
        definition, operands = pure_ops.get(words[start]), None
        if definition is not None and definition.min_operands <= count <= definition.max_operands:
            operands = _look_up(values, words, position - count, count)
        if definition is None or operands is None or (is_inline and not definition.is_cheap(operands)):
            operands = None  # A reference from here would stop the next kernel from overwriting an array.
            interpreter.ops += uncounted_ops
            uncounted_ops = 0
            if interpreter.execute(frame, start, position) or len(events):
                break
            continue
        if not (is_inline or definition.is_small(operands)):  # A cheap op ends before anyone can ask how long it ran.
            interpreter.running = definition, clock()
        uncounted_ops += 1
        try:
            values[words[start + 2]] = definition.call(operands)
        except Exception as error:
            scope.bind(words[start + 2], interpreter.fail(definition.label, error, words[start + 1] | scope.location))
        if len(events):
            break
    interpreter.ops += uncounted_ops
    frame.position = position


def _look_up(values: dict[int, Any], words: list[int], first: int, count: int) -> list[Any] | None:
    """Return the operands that `count` words name, or None if one is a promise, a failure or a variable."""
    operands: list[Any] = [None] * count
    for offset in range(count):
        operand = values.get(words[first + offset])
        if operand is None:
            return None
        operands[offset] = operand
    return operands
