"""What a row of the op table holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import reraise_interrupt
from eagerly_core.ops import dtypes
from eagerly_core.ops.specs import DTYPES, FLOAT16, Operand, Shape, Spec, checked_spec, is_bfloat16

Kernel = Callable[..., Any]
Attributes = Mapping[str, Any]

MAX_OPERANDS = 100_000

NONE, ONE, TWO, THREE = (range(count, count + 1) for count in range(4))
ANY_NUMBER, ONE_OR_MORE, TWO_OR_MORE = (range(count, MAX_OPERANDS) for count in range(3))


class EffectKind(Enum):
    """What a kernel takes first. Any op but one on arrays keeps its place in the order of side effects."""

    PURE = auto()
    VARIABLE = auto()  # Its first operand.
    VARIABLE_UPDATE = auto()  # The value of its first operand, a variable, which the result replaces.
    CONTEXT = auto()  # The KernelContext, ahead of the operands.
    BLOCKING = auto()  # The KernelContext too. The kernel may wait, so it runs on a thread of its own.


@dataclass(frozen=True, eq=False)
class Op:
    """A worker refuses other operands and attributes than these, since NumPy's functions would take `out`."""

    name: str
    kernel: Kernel
    operand_counts: range
    attribute_names: str
    shape_rule: Callable[..., Shape | list[Shape]]  # A list for several results.
    dtype_rule: dtypes.DTypeRule = dtypes.probed
    effect_kind: EffectKind = EffectKind.PURE
    has_result: bool = True
    is_view: bool = False  # Its result is no larger than its first operand, and may share its memory.
    in_place: Kernel | None = None  # Does the same, over its first operand.
    is_custom: bool = False

    @property
    def stateful(self) -> bool:
        return self.effect_kind is not EffectKind.PURE

    @property
    def is_elementwise(self) -> bool:
        return isinstance(self.kernel, np.ufunc) and self.kernel.signature is None

    def widens(self, operands: Sequence[Operand]) -> bool:
        """Whether NumPy must compute it in float32, as it lacks or is very slow at most things in half precision."""
        present = {operand.dtype for operand in operands if isinstance(operand, Spec)}
        is_needed = any(map(is_bfloat16, present)) or (FLOAT16 in present and not self.is_elementwise)
        return is_needed and self.dtype_rule not in dtypes.NON_PROMOTING_RULES and not (self.stateful or self.is_custom)

    def infer(self, operands: Sequence[Operand], attributes: Attributes) -> Spec:
        try:
            shape = self.shape_rule(
                *(operand.shape if isinstance(operand, Spec) else () for operand in operands), **attributes
            )
            if self.widens(operands):
                dtype = dtypes.with_bfloat16(
                    lambda substituted: self.dtype_rule(self.kernel, substituted, attributes), operands
                )
            else:
                dtype = self.dtype_rule(self.kernel, operands, attributes)
            if not isinstance(shape, list):
                return checked_spec(dtype, shape)
            result_dtypes = dtype if isinstance(dtype, list) else [dtype] * len(shape)
            return Spec(DTYPES["bool"], (), tuple(map(checked_spec, result_dtypes, shape)))
        except (TypeError, ValueError) as error:
            reraise_interrupt(error)
            raise self._inference_error(operands, error) from (error if self.is_custom else None)

    def _inference_error(self, operands: Sequence[Operand], error: Exception) -> InvalidArgumentError:
        inputs = ", ".join(str(operand) if isinstance(operand, Spec) else operand.__name__ for operand in operands[:8])
        reason = str(error).rstrip(".")
        if "NoneType" in reason and "?" in inputs:
            reason = "it needs a length that depends on data, which a trace cannot know. Use xp.where, not a mask"
        error_class = InvalidTypeError if isinstance(error, TypeError) else InvalidArgumentError
        return error_class(f"Cannot run {self.name}({inputs}): {reason}.")
