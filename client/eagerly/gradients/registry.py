"""The gradient rules, by op name.

A rule takes the gradient of the result, the result, the inputs, and the op's attributes by keyword. It gives a gradient
for each input: a tensor, None, or a function that makes one if it is needed. Broadcasting and dtypes are undone for it.
For complex numbers it is the plain transpose of the derivative, with no conjugate.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

from eagerly.extending.custom_ops import CustomOp, registered_name
from eagerly_core import errors
from eagerly_core.ops.table import OPS

GradientRule = Callable[..., Any]
R = TypeVar("R", bound=GradientRule | None)

RULES: dict[str, GradientRule | None] = {}
"""None for an op that passes no gradient on."""

_ABSENT: Any = object()


@overload
def register_gradient(op: CustomOp | str, /) -> Callable[[R], R]: ...
@overload
def register_gradient(op: CustomOp | str, rule: R, /) -> R: ...
def register_gradient(op: CustomOp | str, rule: Any = _ABSENT, /) -> Any:
    """Gives an op, made by `@op` or named as in the table, its rule. Without a rule, it is a decorator.

    `rule(gradient, result, *inputs, **keywords)` returns a gradient, or None, for each input. For an op with several
    results the first two are tuples. A rule of None says that no gradient passes through the op.
    """
    if rule is _ABSENT:
        return functools.partial(register_gradient, op)
    if not isinstance(op, CustomOp | str) or not (rule is None or callable(rule)):
        raise errors.InvalidTypeError("register_gradient takes an op that @op made, or an op's name, and a function.")
    if isinstance(op, str) and op not in OPS:
        raise errors.NotFoundError(f"There is no op {op!r}.{errors.suggest(op, OPS)}")
    name = op if isinstance(op, str) else registered_name(op)
    if RULES.setdefault(name, rule) is not rule:
        raise errors.AlreadyExistsError(f"The op {name} has a gradient rule already.")
    return rule


def stops_gradient(name: str) -> bool:
    """Return whether the op of this name is declared to pass no gradient, as `stop_gradient` and `floor` are."""
    return RULES.get(name, _ABSENT) is None


def per_input(*partial_rules: GradientRule | None) -> GradientRule:
    """A rule from a function for each of the first inputs, which runs only if that input's gradient is needed."""

    def rule(gradient: Any, result: Any, *inputs: Any, **attributes: Any) -> list[Any]:
        thunks = [
            partial_rule and functools.partial(partial_rule, gradient, result, *inputs, **attributes)
            for partial_rule in partial_rules
        ]
        return thunks + [None] * (len(inputs) - len(thunks))

    return rule
