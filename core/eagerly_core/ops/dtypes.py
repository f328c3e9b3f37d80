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
    present = {operand.dtype for operand in operands if isinstance(operand, Spec)}
    if not any(map(is_bfloat16, present)):
        return rule(operands)
    substitute = FLOAT32 if FLOAT16 in present else FLOAT16
    result = rule(
        [
            operand._replace(dtype=substitute) if isinstance(operand, Spec) and is_bfloat16(operand.dtype) else operand
            for operand in operands
        ]
    )
    results = result if isinstance(result, list) else [result]
    restored = [DTYPES["bfloat16"] if dtype == FLOAT16 else dtype for dtype in results]
    return restored if isinstance(result, list) else restored[0]


def promote(operands: Sequence[Operand]) -> DType:
    result: DType = with_bfloat16(
        lambda substituted: np.result_type(
            *[operand.dtype if isinstance(operand, Spec) else operand() for operand in substituted]
        ),
        operands,
    )
    return result


def fits(source: DType, target: DType) -> bool:
    """Whether an in-place operator may store the one as the other."""
    return "buifc".index(category(source)) <= "buifc".index(category(target))


def probed(kernel: Callable[..., Any], operands: Sequence[Operand], attributes: Mapping[str, Any]) -> Any:
    """Runs the kernel on one element, so that NumPy's rules are written down only in NumPy."""
    samples = [
        np.zeros((1,) * len(operand.shape), operand.dtype) if isinstance(operand, Spec) else operand()
        for operand in operands
    ]
    # The correction has no bearing on the dtype, and NumPy warns if it uses up the one element.
    with np.errstate(all="ignore"):
        return kernel(*samples, **{name: value for name, value in attributes.items() if name != "correction"}).dtype


def from_attribute(_: Any, operands: Sequence[Operand], attributes: Mapping[str, Any]) -> Any:
    return attributes["dtype"]


def filled(kernel: Any, operands: Sequence[Operand], attributes: Mapping[str, Any]) -> Any:
    return _unless_imaginary_is_lost(operands[-1], DTYPES[attributes["dtype"]])


def same_as_first(_: Any, operands: Sequence[Operand], __: Any) -> Any:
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


def per_result(*rules: DTypeRule) -> DTypeRule:
    return lambda *arguments: [rule(*arguments) for rule in rules]


def _unless_imaginary_is_lost(value: Operand, dtype: DType) -> DType:
    if category(promote([value])) == "c" and category(dtype) not in "cb":
        raise TypeError(f"{dtype} would drop the imaginary part; take xp.real first")
    return dtype


index = fixed("int64")

NON_PROMOTING_RULES = frozenset({from_attribute, filled, same_as_first, indexed, stored, assigned})
"""The rules of ops that do not promote their operands."""
