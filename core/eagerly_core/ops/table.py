"""One row for each op: its kernel, its shape rule and its dtype rule.

A kernel takes arrays and Python scalars by position, and the op's attributes by keyword.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops import kernels, keys, shapes, variables
from eagerly_core.ops.specs import Shape, Spec, checked_spec
from eagerly_core.ops.variables import Cell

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


class Subject(Enum):
    """What a kernel takes first. Any op but one on arrays keeps its place in the order of side effects."""

    ARRAYS = auto()
    VARIABLE = auto()  # Its first operand.
    HOST = auto()  # The task's Host, ahead of the operands.
    COORDINATOR = auto()  # The Host too. The kernel may wait, so it runs on a thread of its own.


@dataclass(frozen=True)
class Op:
    """A worker refuses other operands and attributes than these, since NumPy's functions would take `out`."""

    name: str
    kernel: Kernel
    operand_counts: range
    attribute_names: str
    shape_rule: Callable[..., Shape]
    dtype_rule: Callable[[Kernel, Sequence[Operand], Attributes], Any] = _probed
    subject: Subject = Subject.ARRAYS
    has_result: bool = True
    is_view: bool = False  # Its result is no larger than its first operand, and as a rule shares its memory.

    @property
    def stateful(self) -> bool:
        return self.subject is not Subject.ARRAYS

    def infer(self, operands: Sequence[Operand], attributes: Attributes) -> Spec:
        try:
            shape = self.shape_rule(*(it.shape if isinstance(it, Spec) else () for it in operands), **attributes)
            return checked_spec(self.dtype_rule(self.kernel, operands, attributes), shape)
        except (TypeError, ValueError) as error:
            inputs = ", ".join(str(it) if isinstance(it, Spec) else it.__name__ for it in operands[:8])
            error_class = InvalidTypeError if isinstance(error, TypeError) else InvalidArgumentError
            raise error_class(f"Cannot run {self.name}({inputs}): {str(error).rstrip('.')}.") from None


_UNARY = """
    abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1 floor imag isfinite isinf isnan
    log log10 log1p log2 logical_not negative positive real reciprocal round sign signbit sin sinh sqrt square tan
    tanh trunc
"""
_BINARY = """
    add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign divide equal
    floor_divide greater greater_equal hypot less less_equal logaddexp logical_and logical_or logical_xor maximum
    minimum multiply nextafter not_equal pow remainder subtract
"""

MAX_OPERANDS = 100_000

NONE, ONE, TWO, THREE = (range(count, count + 1) for count in range(4))
ONE_OR_MORE, TWO_OR_MORE = range(1, MAX_OPERANDS), range(2, MAX_OPERANDS)


def _numpy(names: str, *row: Any) -> list[Op]:
    return [Op(name, getattr(np, name), *row) for name in names.split()]


def _view(name: str, kernel: Kernel, counts: range, attribute_names: str, shape_rule: Callable[..., Shape]) -> Op:
    return Op(name, kernel, counts, attribute_names, shape_rule, _kept, is_view=True)


def _assignment(name: str, counts: range = TWO, attribute_names: str = "") -> Op:
    kernel = getattr(Cell, name)
    return Op(name, kernel, counts, attribute_names, shapes.update, _kept_if_it_fits, Subject.VARIABLE, False)


def _key(name: str, counts: range, attribute_names: str, *, has_result: bool = True) -> Op:
    kernel, names = getattr(keys, name), f"key shape dtype {attribute_names}"
    return Op(f"key_{name}", kernel, counts, names, shapes.given, _named, Subject.COORDINATOR, has_result)


OPS = {
    op.name: op
    for op in (
        *_numpy(_UNARY, ONE, "", shapes.broadcast),
        *_numpy(_BINARY, TWO, "", shapes.broadcast),
        *_numpy("where", THREE, "", shapes.broadcast),
        *_numpy("all any mean", ONE, "axis keepdims", shapes.reduction),
        *_numpy("prod sum", ONE, "axis keepdims dtype", shapes.reduction),
        *_numpy("std var", ONE, "axis keepdims correction", shapes.reduction),
        *_numpy("argmax argmin max min", ONE, "axis keepdims", shapes.extremum),
        *_numpy("matmul", TWO, "", shapes.matmul),
        *_numpy("broadcast_to", ONE, "shape", shapes.broadcast_to, _kept),
        Op("full", kernels.full, ONE, "shape dtype", shapes.broadcast_to, _named),
        Op("full_like", kernels.full_like, TWO, "dtype", shapes.update, _named),
        Op("arange", kernels.arange, THREE, "shape dtype", shapes.given, _named),
        Op("linspace", kernels.linspace, TWO, "shape dtype endpoint", shapes.given, _named),
        Op("eye", kernels.eye, NONE, "shape dtype k", shapes.given, _named),
        Op("astype", kernels.astype, ONE, "dtype", shapes.first, _named),
        Op("concat", kernels.concat, ONE_OR_MORE, "axis", shapes.concatenation),
        Op("stack", kernels.stack, ONE_OR_MORE, "axis", shapes.stacking),
        Op("take", kernels.take, TWO, "axis", shapes.take),
        Op("setitem", kernels.setitem, TWO_OR_MORE, "pattern", shapes.update, _kept),
        _view("getitem", kernels.getitem, ONE_OR_MORE, "pattern", shapes.selection),
        _view("identity", np.asarray, ONE, "", shapes.first),
        _view("reshape", kernels.reshape, ONE, "shape", shapes.reshape),
        _view("permute_dims", np.permute_dims, ONE, "axes", shapes.permutation),
        _view("expand_dims", np.expand_dims, ONE, "axis", shapes.expansion),
        _view("squeeze", np.squeeze, ONE, "axis", shapes.squeezing),
        Op("variable", variables.create, ONE, "name exist_ok", shapes.first, _kept, Subject.HOST, is_view=True),
        Op("open", variables.find, NONE, "name shape dtype", shapes.given, _named, Subject.HOST, is_view=True),
        Op("read", Cell.read, ONE, "", shapes.first, _kept, Subject.VARIABLE, is_view=True),
        Op("check", Cell.check, ONE, "", shapes.scalar, _kept, Subject.VARIABLE),
        Op("destroy", Cell.destroy, ONE, "", shapes.scalar, _kept, Subject.VARIABLE),
        *map(_assignment, ("assign", "assign_add", "assign_sub")),
        _assignment("assign_item", TWO_OR_MORE, "pattern"),
        _key("insert", ONE, "overwrite", has_result=False),
        _key("delete", NONE, "", has_result=False),
        _key("get", NONE, "wait timeout"),
        _key("increment", ONE, ""),
    )
}
