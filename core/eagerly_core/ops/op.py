"""The `Op` class, which is one row of the op table, and the inference of an op's result dtype and shape.

An op is one array operation, and its kernel is the function that computes it. Its operands are tensors or Python
scalars, and its attributes are constants such as an axis. Inference sees only each tensor's `Spec`: a dtype and shape.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops import dtypes
from eagerly_core.ops.specs import DTYPES, FLOAT16, Operand, Shape, Spec, checked_spec, is_bfloat16

Kernel = Callable[..., Any]
Attributes = Mapping[str, Any]

MAX_OPERANDS = 100_000

# The values of `Op.operand_counts`.
NONE, ONE, TWO, THREE = (range(count, count + 1) for count in range(4))
ANY_NUMBER, ONE_OR_MORE, TWO_OR_MORE = (range(count, MAX_OPERANDS) for count in range(3))


class KernelFactory:
    """A kernel that is written as a function from the op's attributes to a function of the operands alone.

    Attributes:
        bind: That function. A task calls it once for each definition.
    """

    def __init__(self, bind: Callable[..., Kernel]) -> None:
        self.bind = bind

    def __call__(self, *operands: Any, **attributes: Any) -> Any:
        """Compute the op, as any other kernel does."""
        return self.bind(**attributes)(*operands)


class EffectKind(Enum):
    """The state that an op uses, which determines the first argument of its kernel.

    Every op that is not `PURE` counts as a side effect, and runs in order with the other side effects.
    """

    PURE = auto()  # The kernel takes only the operands' values.
    VARIABLE = auto()  # The kernel takes a VariableCell as its first operand.
    VARIABLE_UPDATE = auto()  # The kernel takes a variable's current array, and its result replaces that array.
    CONTEXT = auto()  # The kernel takes the KernelContext before the operands.
    BLOCKING = auto()  # Like CONTEXT, but the kernel may wait, so it runs on a thread of its own.


@dataclass(frozen=True, eq=False)
class Op:
    """The definition of one operation.

    A worker rejects a wrong number of operands and any attribute that is not listed. Many kernels are NumPy functions,
    and would otherwise accept an `out` argument that overwrites another value.

    Attributes:
        name: The name by which programs refer to the op.
        kernel: The NumPy implementation. It takes operands by position and attributes by keyword.
        operand_counts: The allowed numbers of operands.
        attribute_names: The allowed attributes, separated by spaces.
        shape_rule: Computes the result's shape, or a list of shapes for several results. See `shapes.py`.
        dtype_rule: Computes the result's dtype. See `dtypes.py`.
        effect_kind: The state that the op uses, if any.
        has_result: False for an op that runs only for its side effect.
        is_view: Whether the result is no larger than the first operand, and may share its memory.
        in_place: A kernel that computes the same result by overwriting the first operand, if there is one.
        is_custom: Whether a user defined the op with `eagerly.op`.
    """

    name: str
    kernel: Kernel
    operand_counts: range
    attribute_names: str
    shape_rule: Callable[..., Shape | list[Shape]]
    dtype_rule: dtypes.DTypeRule = dtypes.probed
    effect_kind: EffectKind = EffectKind.PURE
    has_result: bool = True
    is_view: bool = False
    in_place: Kernel | None = None
    is_custom: bool = False

    @property
    def stateful(self) -> bool:
        """Whether the op reads or changes state outside its operands' values."""
        return self.effect_kind is not EffectKind.PURE

    @property
    def is_elementwise(self) -> bool:
        """Whether the kernel is an elementwise NumPy ufunc, which can write its result over an operand."""
        return isinstance(self.kernel, np.ufunc) and self.kernel.signature is None

    def widens(self, operands: Sequence[Operand]) -> bool:
        """Return whether half-precision operands must be converted to float32 for this op.

        NumPy lacks most functions for bfloat16, and is very slow at float16 in all but elementwise functions.
        """
        present = {operand.dtype for operand in operands if isinstance(operand, Spec)}
        is_needed = any(map(is_bfloat16, present)) or (FLOAT16 in present and not self.is_elementwise)
        return is_needed and self.dtype_rule not in dtypes.NON_PROMOTING_RULES and not (self.stateful or self.is_custom)

    def infer(self, operands: Sequence[Operand], attributes: Attributes) -> Spec:
        """Return the dtype and shape of the op's result, without running the op.

        Raises:
            InvalidTypeError: The op does not accept the operands' dtypes, or it needs a length that is unknown.
            InvalidArgumentError: The op does not accept the operands' shapes or the attributes.
        """
        try:
            shapes = [operand.shape if isinstance(operand, Spec) else () for operand in operands]
            shape = self.shape_rule(*shapes, **attributes)
            if self.widens(operands):
                dtype = dtypes.with_bfloat16(
                    lambda substituted: self.dtype_rule(self.kernel, substituted, attributes), operands
                )
            else:
                dtype = self.dtype_rule(self.kernel, operands, attributes)
            if not isinstance(shape, list):
                return checked_spec(dtype, shape)
            result_dtypes = dtype if isinstance(dtype, list) else [dtype] * len(shape)
            parts = tuple(map(checked_spec, result_dtypes, shape))
            return Spec(DTYPES["bool"], shape=(), parts=parts)  # With `parts`, the dtype and shape are placeholders.
        except (TypeError, ValueError) as error:
            reraise_if_from_signal_handler(error)
            raise self._inference_error(operands, error) from (error if self.is_custom else None)

    def _inference_error(self, operands: Sequence[Operand], error: Exception) -> InvalidArgumentError:
        """Convert an exception from a shape or dtype rule to an error that names the op and its operands."""
        inputs = ", ".join(str(operand) if isinstance(operand, Spec) else operand.__name__ for operand in operands[:8])
        reason = str(error).rstrip(".")
        if "NoneType" in reason and "?" in inputs:  # The rule computed with an unknown length (None, shown as "?").
            reason = (
                "it needs a length that depends on data, which a trace cannot know. Use xp.where, not a mask, or give "
                "the length in the input_signature"
            )
        error_class = InvalidTypeError if isinstance(error, TypeError) else InvalidArgumentError
        return error_class(f"Cannot run {self.name}({inputs}): {reason}.")
