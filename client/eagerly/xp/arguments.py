"""From what users pass to the plain values that attributes are made of."""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

from eagerly.runtime import scopes
from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.handles import Snapshot
from eagerly.runtime.operations import COPY
from eagerly.tensors.tensor import Tensor
from eagerly_core.errors import InvalidTypeError
from eagerly_core.ops.specs import Array

Operand = Tensor | Array | complex
Integers = SupportsIndex | Sequence[SupportsIndex]


def tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else Tensor(dispatch(COPY, Snapshot(x)))


def integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidTypeError(f"{what} is {value!r}. Give an integer.") from None


def integers(values: Any, what: str) -> tuple[int, ...]:
    """Takes one integer or several."""
    is_several = isinstance(values, tuple | list) or getattr(values, "ndim", 0) > 0
    return tuple([integer(value, what) for value in (values if is_several else [values])])


def placed(device: str | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if device is None else scopes.device(device)
