"""Arguments and results as a hashable structure, with the tensors taken out."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import tensor
from eagerly_core.errors import InvalidArgumentError

MAX_DEPTH = 100

_TENSOR = "tensor"


class Constant:
    """A Python value. `1`, `1.0` and `True` are three constants, and `0.0` and `-0.0` are two."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        if isinstance(value, float | complex):
            self._key: tuple[type, Any] = type(value), repr(value)
        else:
            self._key = type(value), (value if isinstance(value, Hashable) else id(value))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key


def flatten(value: Any, tensors: list[Tensor], depth: int = 0) -> Any:
    """Appends the tensors inside tuples, lists and dicts, with NumPy's arrays and scalars made tensors too."""
    if isinstance(value, Tensor | np.ndarray | np.number | np.bool):
        tensors.append(tensor(value))
        return _TENSOR
    if depth > MAX_DEPTH:
        raise InvalidArgumentError(f"A function's arguments and results can be nested at most {MAX_DEPTH} deep.")
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return type(value), None, *[flatten(item, tensors, depth + 1) for item in value]
    if isinstance(value, dict):
        return (
            type(value),
            tuple(map(Constant, value)),
            *[flatten(item, tensors, depth + 1) for item in value.values()],
        )
    return Constant(value)


def rebuild(structure: Any, tensors: Iterator[Tensor]) -> Any:
    if structure is _TENSOR:
        return next(tensors)
    if isinstance(structure, Constant):
        return structure.value
    container, keys, *children = structure
    items = [rebuild(child, tensors) for child in children]
    if keys is None:
        return container(items) if container in (tuple, list) else container(*items)
    mapping = container()
    mapping.update({key.value: item for key, item in zip(keys, items, strict=True)})
    return mapping
