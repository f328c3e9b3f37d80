"""Dtype rules, which compute the dtype of an op's result without running the op on real data.

Each row of the op table names one rule. A rule takes the op's kernel (the function that computes it), its operands and
its attributes. An operand is a tensor's `Spec`, which is its dtype and shape, or the type of a Python scalar. The rule
returns anything that `specs.dtype_name` accepts, or a list of such values for an op with several results. It raises
TypeError if the op does not accept the operands.

NumPy's rules take values and not Python types, so `operand()` is used to turn a scalar's type into a zero of that type.

Promotion follows NumPy. NumPy has no promotion rules for bfloat16, so `with_bfloat16` treats it like float16.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from eagerly_core.ops.specs import DTYPES, FLOAT16, FLOAT32, DType, Operand, Spec, category, is_bfloat16

DTypeRule = Callable[[Callable[..., Any], Sequence[Operand], Mapping[str, Any]], Any]


def with_bfloat16(rule: Callable[[Sequence[Operand]], Any], operands: Sequence[Operand]) -> Any:
    """Apply a rule that does not know bfloat16, by substituting float16 in its operands and undoing that in its result.

    If the operands include both bfloat16 and float16, the substitute is float32, which is what the two promote to.
    """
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
    """Return the common dtype of the operands, under NumPy's promotion rules."""
    result: DType = with_bfloat16(
        lambda substituted: np.result_type(
            *[operand.dtype if isinstance(operand, Spec) else operand() for operand in substituted]
        ),
        operands,
    )
    return result


def fits(source: DType, target: DType) -> bool:
    """Return whether an in-place operator may store a value of dtype `source` in a tensor of dtype `target`.

    A value may move only upwards in the order bool, unsigned, signed, floating-point, complex. Its width does not
    matter.
    """
    # The letters are NumPy's `dtype.kind` codes, in that order.
    return "buifc".index(category(source)) <= "buifc".index(category(target))


def probed(kernel: Callable[..., Any], operands: Sequence[Operand], attributes: Mapping[str, Any]) -> Any:
    """Run the kernel on one-element arrays and return its result's dtype. This avoids restating NumPy's rules."""
    samples = [
        np.zeros((1,) * len(operand.shape), operand.dtype) if isinstance(operand, Spec) else operand()
        for operand in operands
    ]
    # The `correction` of std and var does not affect the dtype, and NumPy warns if it leaves no degrees of freedom.
    with np.errstate(all="ignore"):
        return kernel(*samples, **{name: value for name, value in attributes.items() if name != "correction"}).dtype


def from_attribute(_: Any, operands: Sequence[Operand], attributes: Mapping[str, Any]) -> Any:
    """Return the dtype in the op's `dtype` attribute."""
    return attributes["dtype"]


def filled(kernel: Any, operands: Sequence[Operand], attributes: Mapping[str, Any]) -> Any:
    """Return the `dtype` attribute of an op whose last operand is a fill value. A complex value must stay complex."""
    return _unless_imaginary_is_lost(operands[-1], DTYPES[attributes["dtype"]])


def same_as_first(_: Any, operands: Sequence[Operand], __: Any) -> Any:
    """Return the dtype of the first operand."""
    return promote(operands[:1])


def indexed(_: Any, operands: Sequence[Operand], __: Any) -> Any:
    """Return the dtype of the first operand, after checking that the other operands are integers."""
    if category(promote(operands[1:])) not in "iu":
        raise TypeError("indices must be integers")
    return promote(operands[:1])


def stored(_: Any, operands: Sequence[Operand], __: Any) -> Any:
    """Return the dtype of the first operand, into which the second is written. A complex value must stay complex."""
    return _unless_imaginary_is_lost(operands[1], promote(operands[:1]))


def assigned(_: Any, operands: Sequence[Operand], __: Any) -> Any:
    """Return the dtype of the first operand, a variable, after checking that the assigned value `fits` in it."""
    if not fits(promote(operands[:2]), dtype := promote(operands[:1])):
        raise TypeError(f"the value does not fit in {dtype}; convert it with xp.astype")
    return dtype


def promoted(_: Any, operands: Sequence[Operand], __: Any) -> Any:
    """Return the common dtype of all operands."""
    return promote(operands)


def inexact(_: Any, operands: Sequence[Operand], __: Any) -> Any:
    """Return the common dtype of all operands if it is floating-point or complex, and float64 otherwise."""
    dtype = promote(operands)
    return dtype if category(dtype) in "fc" else np.dtype("float64")


def floating(_: Any, operands: Sequence[Operand], __: Any) -> Any:
    """Return the common dtype of all operands, which must be a real floating-point dtype."""
    if category(dtype := promote(operands)) != "f":
        raise TypeError("it takes real floating-point numbers; convert them with xp.astype")
    return dtype


def first_inexact(kernel: Any, operands: Sequence[Operand], attributes: Any) -> Any:
    """Apply the rule `inexact` to the first operand alone."""
    return inexact(kernel, operands[:1], attributes)


def real(*arguments: Any) -> Any:
    """Return the real counterpart of the dtype that `inexact` gives, such as float32 for complex64."""
    return np.finfo(inexact(*arguments)).dtype


def complex_(*arguments: Any) -> Any:
    """Return the complex counterpart of the dtype that `inexact` gives, such as complex64 for float32."""
    return np.result_type(inexact(*arguments), np.complex64)


def of_reals(rule: DTypeRule) -> DTypeRule:
    """Return a rule that rejects complex operands, and otherwise applies `rule`."""

    def checked(kernel: Any, operands: Sequence[Operand], attributes: Any) -> Any:
        if category(promote(operands)) == "c":
            raise TypeError("it takes real numbers")
        return rule(kernel, operands, attributes)

    return checked


def fixed(name: str) -> DTypeRule:
    """Return a rule that always gives the named dtype."""
    return lambda *_: name


def per_result(*rules: DTypeRule) -> DTypeRule:
    """Return the rule of an op with several results, from one rule for each result."""
    return lambda *arguments: [rule(*arguments) for rule in rules]


def _unless_imaginary_is_lost(value: Operand, dtype: DType) -> DType:
    """Return `dtype`, or raise TypeError if converting `value` to it would drop an imaginary part."""
    if category(promote([value])) == "c" and category(dtype) not in "cb":
        raise TypeError(f"{dtype} would drop the imaginary part; take xp.real first")
    return dtype


index = fixed("int64")
"""The rule of ops whose results are indices."""

NON_PROMOTING_RULES = frozenset({from_attribute, filled, same_as_first, indexed, stored, assigned})
"""The rules whose result is a given dtype, not the operands' common one. `Op.widens` is false for their ops."""
