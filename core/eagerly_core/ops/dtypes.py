"""The families of dtype rules. A rule takes the kernel, the operands and the attributes, and raises TypeError.

Promotion is NumPy's. Rules see float16 in place of bfloat16, which promotes as that does.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core.ops.specs import DTYPES, FLOAT16, FLOAT32, DType, Operand, Spec, category, is_bfloat16

DTypeRule = Callable[[Callable[..., Any], Sequence[Operand], Mapping[str, Any]], Any]


def with_bfloat16(rule: Callable[[Sequence[Operand]], Any], operands: Sequence[Operand]) -> Any:
    """Applies a rule that knows nothing of bfloat16. That and float16 together give float32."""
    present = {it.dtype for it in operands if isinstance(it, Spec)}
    if not any(map(is_bfloat16, present)):
        return rule(operands)
    stand_in = FLOAT32 if FLOAT16 in present else FLOAT16
    found = rule(
        [it._replace(dtype=stand_in) if isinstance(it, Spec) and is_bfloat16(it.dtype) else it for it in operands]
    )
    restored = [DTYPES["bfloat16"] if it == FLOAT16 else it for it in (found if isinstance(found, list) else [found])]
    return restored if isinstance(found, list) else restored[0]


def promote(operands: Sequence[Operand]) -> DType:
    found: DType = with_bfloat16(
        lambda plain: np.result_type(*[it.dtype if isinstance(it, Spec) else it() for it in plain]), operands
    )
    return found


def fits(source: DType, target: DType) -> bool:
    """Whether an in-place operator may store the one as the other."""
    return "buifc".index(category(source)) <= "buifc".index(category(target))


def probed(kernel: Callable[..., Any], operands: Sequence[Operand], attributes: Mapping[str, Any]) -> Any:
    """Runs the kernel on one element, so that NumPy's rules are written down only in NumPy."""
    samples = [np.zeros((1,) * len(it.shape), it.dtype) if isinstance(it, Spec) else it() for it in operands]
    # The correction has no bearing on the dtype, and NumPy warns if it uses up the one element.
    with np.errstate(all="ignore"):
        return kernel(*samples, **{name: it for name, it in attributes.items() if name != "correction"}).dtype


def named(_: Any, operands: Sequence[Operand], attributes: Mapping[str, Any]) -> Any:
    return attributes["dtype"]


def filled(kernel: Any, operands: Sequence[Operand], attributes: Mapping[str, Any]) -> Any:
    return _unless_imaginary_is_lost(operands[-1], DTYPES[attributes["dtype"]])


def kept(_: Any, operands: Sequence[Operand], __: Any) -> Any:
    return promote(operands[:1])


def indexed(_: Any, operands: Sequence[Operand], __: Any) -> Any:
    if category(promote(operands[1:])) not in "iu":
        raise TypeError("indices must be integers")
    return promote(operands[:1])


def stored(_: Any, operands: Sequence[Operand], __: Any) -> Any:
    return _unless_imaginary_is_lost(operands[1], promote(operands[:1]))


def assigned(_: Any, operands: Sequence[Operand], __: Any) -> Any:
    if not fits(promote(operands[:2]), dtype := promote(operands[:1])):
        raise TypeError(f"the value does not fit in {dtype}; convert it with xp.astype")
    return dtype


def promoted(_: Any, operands: Sequence[Operand], __: Any) -> Any:
    return promote(operands)


def inexact(_: Any, operands: Sequence[Operand], __: Any) -> Any:
    dtype = promote(operands)
    return dtype if category(dtype) in "fc" else np.dtype("float64")


def floating(_: Any, operands: Sequence[Operand], __: Any) -> Any:
    if category(dtype := promote(operands)) != "f":
        raise TypeError("it takes real floating-point numbers; convert them with xp.astype")
    return dtype


def first_inexact(kernel: Any, operands: Sequence[Operand], attributes: Any) -> Any:
    return inexact(kernel, operands[:1], attributes)


def real(*arguments: Any) -> Any:
    return np.finfo(inexact(*arguments)).dtype


def complex_(*arguments: Any) -> Any:
    return np.result_type(inexact(*arguments), np.complex64)


def of_reals(rule: DTypeRule) -> DTypeRule:
    def checked(kernel: Any, operands: Sequence[Operand], attributes: Any) -> Any:
        if category(promote(operands)) == "c":
            raise TypeError("it takes real numbers")
        return rule(kernel, operands, attributes)

    return checked


def fixed(name: str) -> DTypeRule:
    return lambda *_: name


def each(*rules: DTypeRule) -> DTypeRule:
    return lambda *arguments: [rule(*arguments) for rule in rules]


def _unless_imaginary_is_lost(value: Operand, dtype: DType) -> DType:
    if category(promote([value])) == "c" and category(dtype) not in "cb":
        raise TypeError(f"{dtype} would drop the imaginary part; take xp.real first")
    return dtype


index = fixed("int64")

MOVING = frozenset({named, filled, kept, indexed, stored, assigned})
"""The rules of ops that do not promote their operands."""
