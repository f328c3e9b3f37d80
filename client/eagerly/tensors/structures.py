"""Nested arguments and results as a hashable structure, with the tensors taken out."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any

import numpy as np

from eagerly.runtime.handles import Kind, Wrapped
from eagerly.tensors.tensor import Tensor
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.specs import Spec

MAX_DEPTH = 100

_LEAF = "leaf"


class Constant:
    """A Python value. `1`, `1.0` and `True` are three constants, and `0.0` and `-0.0` are two."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        if isinstance(value, float | complex):
            self._key: tuple[type, Any] = type(value), repr(value)
        else:
            self._key = type(value), id(value) if isinstance(value, Tensor) else value

    def __hash__(self) -> int:
        try:
            return hash(self._key)
        except TypeError:
            raise InvalidTypeError(
                f"A traced function cannot take a {type(self.value).__name__}, since it could not tell when that "
                "changes. Pass tensors, hashable values, and tuples, lists, dicts or dataclasses of those."
            ) from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key


class Mode(Enum):
    OPEN = auto()  # A tensor on a custom device is a container, and a variable there is a constant.
    READ = auto()  # The same, but every variable is read.
    WHOLE = auto()  # Every tensor is a leaf.


def flatten(value: Any, leaves: list[Any], mode: Mode = Mode.OPEN, depth: int = 0) -> Any:
    """Appends the tensors, and NumPy's arrays and scalars, that are inside tuples, lists, dicts and dataclasses."""
    if isinstance(value, Tensor):
        if mode is Mode.READ and value._kind.is_anchored:
            value = value.read()  # type: ignore[attr-defined]
        if not value._kind.place and mode is not Mode.WHOLE and type(handle := value._stored._handle) is Wrapped:
            if handle.kind.is_anchored:
                return Constant(value)
            return _wrapped, handle.owner, handle.kind.spec, flatten(handle.payload, leaves, Mode.OPEN, depth + 1)
    if isinstance(value, Tensor | np.ndarray | np.number | np.bool):
        leaves.append(value)
        return _LEAF
    if depth > MAX_DEPTH:
        raise InvalidArgumentError(f"A function's arguments and results can be nested at most {MAX_DEPTH} deep.")
    items: Iterable[Any]
    layout: tuple[Any, Any, Any]
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        layout, items = (_sequence, type(value), None), value
    elif isinstance(value, dict):
        make = (type(value), value.default_factory) if isinstance(value, defaultdict) else (type(value),)
        layout, items = (_mapping, make, tuple(map(Constant, value))), value.values()
    elif names := _attribute_names(value):
        layout, items = (_record, type(value), names), [getattr(value, it) for it in names]
    else:
        return Constant(value)
    return *layout, *[flatten(item, leaves, mode, depth + 1) for item in items]


def rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is _LEAF:
        return next(leaves)
    if isinstance(structure, Constant):
        return structure.value
    build, container, keys, *children = structure
    return build(container, keys, [rebuild(child, leaves) for child in children])


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    leaves: list[Any] = []
    return rebuild(flatten(value, leaves, Mode.WHOLE), map(change, leaves))


def components(value: Any) -> list[Tensor]:
    """The ordinary tensors in a structure, with those that a custom device holds. For a variable, that is its cell."""
    leaves: list[Any] = []
    flatten(value, leaves, Mode.WHOLE)
    stored = [it._stored for it in leaves if isinstance(it, Tensor)]
    return [part for it in stored for part in (components(it._handle.payload) if type(it._handle) is Wrapped else [it])]


def _wrapped(owner: Any, spec: Spec, items: list[Any]) -> Tensor:
    return Tensor(Wrapped(Kind(spec, None, False), owner, items[0]))


def _attribute_names(value: Any) -> tuple[str, ...]:
    if not (type(value) is SimpleNamespace or dataclasses.is_dataclass(type(value))):
        return ()
    return tuple(vars(value) if hasattr(value, "__dict__") else [it.name for it in dataclasses.fields(value)])


def _sequence(container: Any, _: Any, items: list[Any]) -> Any:
    return container(items) if container in (tuple, list) else container(*items)


def _mapping(make: Any, keys: Any, items: list[Any]) -> Any:
    mapping = make[0](*make[1:])
    mapping.update({key.value: item for key, item in zip(keys, items, strict=True)})
    return mapping


def _record(container: Any, names: Any, items: list[Any]) -> Any:
    record = container.__new__(container)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(record, name, item)
    return record
