"""The registry of gradient rules, keyed by op name.

A rule is called as `rule(gradient, result, *inputs, **attributes)`, where `gradient` is the gradient of the op's
result. For each input it returns a tensor, None, or a function without arguments that computes the tensor only if it is
needed. The backward pass undoes broadcasting and type promotion, so a rule can ignore both.

For complex numbers, a rule applies the plain transpose of the derivative. `GradientTape` conjugates the gradients once
before the backward pass and once after it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

from eagerly.extending.custom_ops import CustomOp, registered_name
from eagerly_core import errors
from eagerly_core.ops.table import OPS

GradientRule = Callable[..., Any]
R = TypeVar("R", bound=GradientRule | None)

RULES: dict[str, GradientRule | None] = {}
"""The rule for each op. None means that no gradient passes through the op, and a missing op is not differentiable."""

_ABSENT: Any = object()


@overload
def register_gradient(op: CustomOp | str, /) -> Callable[[R], R]: ...
@overload
def register_gradient(op: CustomOp | str, rule: R, /) -> R: ...
def register_gradient(op: CustomOp | str, rule: Any = _ABSENT, /) -> Any:
    """Register the gradient rule of an op. Without `rule`, return a decorator that registers one.

    Args:
        op: An op that `@eg.op` created, or the name of a built-in op that has no rule.
        rule: A function `rule(gradient, result, *inputs, **keywords)`, where `gradient` is the gradient of the op's
            result. It returns a gradient or None for each input, and need not undo broadcasting. For an op with several
            results, `gradient` and `result` are tuples. Pass None to declare that no gradient passes through the op.

    Returns:
        The rule, or a decorator if no rule was given.

    Raises:
        AlreadyExistsError: The op already has another rule.
        InvalidTypeError: `op` is not an op or a name, or `rule` is not callable.
        NotFoundError: No built-in op has that name.

    Example:
        ```python
        @eg.op
        def softplus(x):
            return np.logaddexp(0, x)

        @eg.register_gradient(softplus)
        def softplus_gradient(gradient, result, x):
            return gradient * eg.nn.sigmoid(x)
        ```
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
    """Build a gradient rule from one function for each input, which runs only if that input's gradient is needed.

    Each function takes the arguments of a whole rule. An input whose function is None or omitted gets no gradient.
    """

    def rule(gradient: Any, result: Any, *inputs: Any, **attributes: Any) -> list[Any]:
        thunks: list[Any] = [None] * len(inputs)
        for position, partial_rule in enumerate(partial_rules):
            if partial_rule:
                thunks[position] = functools.partial(partial_rule, gradient, result, *inputs, **attributes)
        return thunks

    return rule
