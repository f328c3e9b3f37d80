"""Detects values that leave a tape and come back as constants, which makes a gradient silently incomplete.

An *escape* is a read of a recorded tensor by the *host*, meaning NumPy or Python code, or its assignment to a variable.
The *target* is the value that is differentiated, and the *sources* are the values for which gradients are wanted.

Reading a recorded tensor is usually harmless: programs log losses and compute metrics all the time. The gradient is
wrong only if what was read flows back into the target. The tape cannot follow data through NumPy or Python, so it
looks for evidence when an op takes floating-point data from the host. It attributes that data to a recent read if:

- The data is the value that was read, or the result of the NumPy ufunc that read it.
- The data is that ufunc's result after scaling and shifting, as in `2 * np.tanh(x) + 1`. An equal shape alone is no
  evidence, because labels have the shape of a metric such as `np.abs(predictions - labels)`.
- The op follows the read in the same line of source, and the data is not a literal, as in `x * math.exp(y)`.

Assigning a recorded tensor to a variable loses the gradient too, and needs no such evidence.

The result of such an op is marked with the escape, and marks propagate through later ops. A warning is due only if a
target is marked and the value that escaped depends on a requested source.
"""

import linecache
import warnings
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import numpy as np

from eagerly.runtime.handles import HostArray
from eagerly.runtime.user_frames import find_user_frame
from eagerly_core.ops.specs import Array, category

MAX_READS = 16
"""How many of the latest reads a tape compares with the host data that its ops take."""
SAMPLED_ELEMENTS = 1024
"""About this many evenly spaced elements decide whether one array is a linear function of another."""


@dataclass(frozen=True, eq=False)
class Escape:
    """A recorded value that was read by the host or assigned to a variable.

    Attributes:
        value_id: The id of the value's handle, which is the reference to its data. Later values have larger ids.
        variable_id: The id of the variable that the value was assigned to, or None for a read.
        code: The user's code object in which the value escaped.
        line: The line number in that code's file.
        offset: The offset of the bytecode instruction, which orders the events within one line.
    """

    value_id: int
    variable_id: int | None
    code: CodeType
    line: int
    offset: int

    @staticmethod
    def here(value_id: int, variable_id: int | None = None) -> "Escape":
        """Return an escape at the line that the user's code is running."""
        frame = find_user_frame()[0]
        return Escape(value_id, variable_id, frame.f_code, frame.f_lineno, frame.f_lasti)

    def describe(self) -> str:
        """Return the source location, as a traceback shows it."""
        source = linecache.getline(self.code.co_filename, self.line).strip()
        return f'  File "{self.code.co_filename}", line {self.line}, in {self.code.co_name}\n    {source}'.rstrip()


@dataclass(frozen=True)
class _Read:
    """A recent read of a recorded value, with the data that the host obtained from it."""

    escape: Escape
    data: Any
    is_ufunc_result: bool

    def explains(self, operand: HostArray | complex, frame: FrameType) -> bool:
        """Return whether host data, which an op in this frame takes, appears to come from this read."""
        if operand is self.data:
            return True
        if isinstance(operand, HostArray) and operand.array.shape == np.shape(self.data):
            if np.array_equal(operand.array, self.data):
                return True
            if self.is_ufunc_result and _is_linear_function(operand.array, np.asarray(self.data)):
                return True
        escape = self.escape
        if frame.f_code is not escape.code or frame.f_lineno != escape.line or frame.f_lasti < escape.offset:
            return False
        return all(operand is not literal for literal in frame.f_code.co_consts)


class EscapeTracker:
    """The escapes of one tape. It refers to tensors by id, so it keeps none of them alive.

    Attributes:
        is_active: Whether anything has escaped. Until then, the tape need not report its ops.
    """

    def __init__(self) -> None:
        self.is_active = False
        self._reads: deque[_Read] = deque(maxlen=MAX_READS)
        self._marks: dict[int, frozenset[Escape]] = {}  # The escapes that each value depends on, keyed by its id.

    def note_read(self, value_id: int, data: Any, is_ufunc_result: bool) -> None:
        """Remember that the host obtained `data` from a recorded value."""
        self.is_active = True
        self._reads.append(_Read(Escape.here(value_id), data, is_ufunc_result))

    def note_assignment(self, value_id: int, variable_id: int) -> None:
        """Mark a variable that was given a recorded value."""
        self.is_active = True
        self._marks[variable_id] = frozenset([Escape.here(value_id, variable_id)])

    def note_op(self, operands: Sequence[Any], result_id: int) -> None:
        """Mark the result of a differentiable op with the escapes that its operands come from."""
        escapes: set[Escape] = set()
        for operand in operands:
            if hasattr(operand, "id"):
                escapes.update(self._marks.get(operand.id, ()))
            elif self._reads and _is_floating(operand):
                frame = find_user_frame()[0]
                escapes.update(read.escape for read in self._reads if read.explains(operand, frame))
        if escapes:
            # Keep only the earliest and the latest escapes, which are enough for a warning. Without a limit, a loop
            # that adds an escape in each iteration would take quadratic time.
            ordered = sorted(escapes, key=lambda escape: escape.value_id)
            self._marks[result_id] = frozenset(ordered[:MAX_READS] + ordered[-MAX_READS:])

    def warn(self, targets: Iterable[Any], sources: Iterable[Any], dependents: Collection[Any]) -> None:
        """Warn if a target depends on a source through an escape.

        Args:
            targets: The handles that are differentiated.
            sources: The handles for which gradients are wanted.
            dependents: The handles that depend on the sources.
        """
        escapes = {escape for target in targets for escape in self._marks.get(target.id, ())}
        if not escapes:
            return
        source_ids, dependent_ids = {source.id for source in sources}, {handle.id for handle in dependents}
        # An assignment to a source is an optimiser's step, through which nobody expects a gradient.
        lost = [
            escape for escape in escapes if escape.value_id in dependent_ids and escape.variable_id not in source_ids
        ]
        if lost:
            first = min(lost, key=lambda escape: escape.value_id)
            how, remedy = (
                ("converted to a NumPy array or a Python number", "Compute with the functions of eagerly.xp")
                if first.variable_id is None
                else ("assigned to a variable", "Use the tensor itself in place of the variable")
            )
            warnings.warn(
                f"This gradient is incomplete. A value that depends on the sources was {how} here, and the target "
                f"appears to use it as a constant:\n{first.describe()}\n"
                f"{remedy}, or apply eg.stop_gradient first if the value is meant to be a constant.",
                RuntimeWarning,
                stacklevel=find_user_frame()[1],
            )


def _is_linear_function(derived: Array, original: Array) -> bool:
    """Return whether `derived` equals `a * original + b` for some numbers a and b, up to float32's rounding."""
    # An odd stride avoids sampling only one column of a matrix whose width is a power of two.
    stride = derived.size // SAMPLED_ELEMENTS | 1
    samples = np.array([derived.flat[::stride], original.flat[::stride]], np.complex128)
    samples = samples[:, np.isfinite(samples).all(axis=0)]
    if any(len(np.unique(row)) < 3 for row in samples):  # Any two points lie on a line.
        return False
    with np.errstate(all="ignore"):
        return bool(np.abs(np.corrcoef(samples)).min() > 1 - 1e-9)


def _is_floating(operand: HostArray | complex) -> bool:
    return (
        category(operand.array.dtype) in "fc" if isinstance(operand, HostArray) else type(operand) in (float, complex)
    )
