"""Decides which ops are cheap enough for an inline step, which delays every connection of the process."""

import math

from eagerly_core.ops import shapes as rules
from eagerly_core.ops.op import Attributes, EffectKind, Op
from eagerly_core.ops.specs import UNKNOWN, Shape
from eagerly_core.ops.table import CUBIC_OPS
from eagerly_server.engine import limits

Shapes = tuple[Shape, ...]
"""The shapes of an op's operands. A Python scalar has the shape `()`."""

# With these shape rules, a result has no more elements than the product of the numbers of elements in the operands,
# plus one for each operand.
_BOUNDED_RULES = (
    rules.first,
    rules.broadcast,
    rules.reduction,
    rules.extremum,
    rules.along,
    rules.matmul,
    rules.concatenation,
)


def cheap_size(op: Op) -> int:
    """Return a product of operand sizes up to which the op is cheap whatever their shapes, or 0 if there is none.

    This is a shortcut, because comparing shapes would add a tenth to the cost of a small op.
    """
    is_bounded = (op.is_view or op.shape_rule in _BOUNDED_RULES) and not (op.is_custom or op.stateful)
    return limits.INLINE_ELEMENTS // 3 if is_bounded else 0


def is_cheap(op: Op, attributes: Attributes, shapes: Shapes) -> bool:
    """Return whether the op's kernel is sure to finish quickly on operands of these shapes.

    The results count as well as the operands, because `full`, broadcasting and `matmul` can make a large result from
    small operands. An op is costly if its cost cannot be known: it runs the user's code, the size of its result depends
    on data, or its shape rule rejects the operands.
    """
    if op.is_custom or op.effect_kind is EffectKind.BLOCKING:
        return False
    is_lookup = op.effect_kind is EffectKind.VARIABLE and "pattern" in attributes
    if op.effect_kind in (EffectKind.VARIABLE, EffectKind.CONTEXT) and not is_lookup:
        return True  # These kernels do not touch the elements.
    try:
        inferred = op.shape_rule(*shapes, **attributes)
        all_shapes = [*shapes, *(inferred if isinstance(inferred, list) else [inferred])]
        sizes = [
            math.prod(math.inf if length is UNKNOWN else max(length, 1) for length in shape) for shape in all_shapes
        ]
    except Exception:
        return False
    if is_lookup:  # It touches only the elements that it selects, however large the variable is.
        return sum(sizes[1:]) <= limits.INLINE_ELEMENTS
    # An indexed write can visit its whole target once for each combination of its indices.
    writes = sizes[0] * math.prod(sizes[2 : len(shapes)]) if op.in_place else 0
    return max(sum(sizes), writes) <= (limits.INLINE_CUBIC_ELEMENTS if op.name in CUBIC_OPS else limits.INLINE_ELEMENTS)
