"""One row for each op: its kernel, its shape rule and its dtype rule.

A kernel takes arrays and Python scalars by position, and the op's attributes by keyword.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops import kernels, shapes
from eagerly_core.ops.kernels import Cell
from eagerly_core.ops.specs import Shape, Spec, checked_spec

Kernel = Callable[..., Any]
Attributes = Mapping[str, Any]
Operand = Spec | type
"""A tensor's spec, or the type of a Python scalar."""


def _probed(kernel: Kernel, operands: Sequence[Operand], attributes: Attributes) -> Any:
    """Runs the kernel on one element, so that NumPy's rules of promotion are written down only in NumPy."""
    samples = [np.zeros((1,) * len(it.shape), it.dtype) if isinstance(it, Spec) else it() for it in operands]
    # The correction has no bearing on the dtype, and NumPy warns if it uses up the one element.
    with np.errstate(all="ignore"):
        return kernel(*samples, **{name: it for name, it in attributes.items() if name != "correction"}).dtype


def _named(_: Kernel, __: Sequence[Operand], attributes: Attributes) -> Any:
    return attributes["dtype"]


def _kept(_: Kernel, operands: Sequence[Operand], __: Attributes) -> Any:
    return operands[0].dtype  # type: ignore[union-attr]


def _kept_if_it_fits(kernel: Kernel, operands: Sequence[Operand], attributes: Attributes) -> Any:
    dtype = _kept(kernel, operands, attributes)
    if not np.can_cast(_probed(np.add, operands[:2], {}), dtype, "same_kind"):
        raise TypeError(f"the value does not fit in {dtype}; convert it with xp.astype")
    return dtype


@dataclass(frozen=True)
class Op:
    name: str
    kernel: Kernel
    shape_rule: Callable[..., Shape]
    dtype_rule: Callable[[Kernel, Sequence[Operand], Attributes], Any] = _probed
    stateful: bool = False  # Touches a variable, so it keeps its place among such ops.
    has_result: bool = True

    def infer(self, operands: Sequence[Operand], attributes: Attributes) -> Spec:
        try:
            shape = self.shape_rule(*(it.shape if isinstance(it, Spec) else () for it in operands), **attributes)
            return checked_spec(self.dtype_rule(self.kernel, operands, attributes), shape)
        except (TypeError, ValueError) as error:
            inputs = ", ".join(str(it) if isinstance(it, Spec) else it.__name__ for it in operands[:8])
            error_class = InvalidTypeError if isinstance(error, TypeError) else InvalidArgumentError
            raise error_class(f"Cannot run {self.name}({inputs}): {str(error).rstrip('.')}.") from None


_ELEMENTWISE = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift bitwise_or
    bitwise_right_shift bitwise_xor ceil conj copysign cos cosh divide equal exp expm1 floor floor_divide greater
    greater_equal hypot imag isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp logical_and
    logical_not logical_or logical_xor maximum minimum multiply negative nextafter not_equal positive pow real
    reciprocal remainder round sign signbit sin sinh sqrt square subtract tan tanh trunc where
"""
_REDUCTIONS = "all any mean prod std sum var"
_EXTREMA = "argmax argmin max min"


def _assignment(name: str) -> Op:
    return Op(name, getattr(Cell, name), shapes.update, _kept_if_it_fits, stateful=True, has_result=False)


OPS = {
    op.name: op
    for op in (
        *(Op(name, getattr(np, name), shapes.broadcast) for name in _ELEMENTWISE.split()),
        *(Op(name, getattr(np, name), shapes.reduction) for name in _REDUCTIONS.split()),
        *(Op(name, getattr(np, name), shapes.extremum) for name in _EXTREMA.split()),
        Op("matmul", np.matmul, shapes.matmul),
        Op("full", kernels.full, shapes.broadcast_to, _named),
        Op("full_like", kernels.full_like, shapes.update, _named),
        Op("arange", kernels.arange, shapes.given, _named),
        Op("linspace", kernels.linspace, shapes.given, _named),
        Op("eye", kernels.eye, shapes.given, _named),
        Op("identity", kernels.identity, shapes.first, _kept),
        Op("astype", kernels.astype, shapes.first, _named),
        Op("reshape", kernels.reshape, shapes.reshape, _kept),
        Op("permute_dims", np.permute_dims, shapes.permutation, _kept),
        Op("broadcast_to", np.broadcast_to, shapes.broadcast_to, _kept),
        Op("expand_dims", np.expand_dims, shapes.expansion, _kept),
        Op("squeeze", np.squeeze, shapes.squeezing, _kept),
        Op("concat", kernels.concat, shapes.concatenation),
        Op("stack", kernels.stack, shapes.stacking),
        Op("take", kernels.take, shapes.take),
        Op("getitem", kernels.getitem, shapes.selection, _kept),
        Op("setitem", kernels.setitem, shapes.update, _kept),
        Op("variable", Cell, shapes.first, _kept, stateful=True),
        Op("read", Cell.read, shapes.first, _kept, stateful=True),
        *map(_assignment, ("assign", "assign_add", "assign_sub", "assign_item")),
    )
}
