"""Flattening nested arguments and results into a list of tensors and a hashable structure.

The structure records the containers and the Python constants around the tensors. A traced function uses it as part of
the key of its trace cache, and to rebuild its results. `eagerly_core.trees` does the traversal, and this module defines
which values are leaves, containers and constants.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any

import numpy as np

from eagerly.runtime.handles import CustomHandle, TensorMeta
from eagerly.tensors.row_shards import RowShards
from eagerly.tensors.tensor import Tensor, handle_of, storage_of, stored_handle, tensor_meta
from eagerly_core import trees
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.specs import Spec

MAX_DEPTH = 100


class Constant:
    """A Python value in a structure, compared by type as well as by value.

    `1`, `1.0` and `True` are three different constants, and `0.0` differs from `-0.0`, because each can lead to a
    different trace. A tensor is compared by identity.
    """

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
        except TypeError as error:
            reraise_if_from_signal_handler(error)
            raise InvalidTypeError(
                f"A traced function cannot take a {type(self.value).__name__}, since it could not tell when that "
                "changes. Pass tensors, hashable values, and tuples, lists, dicts or dataclasses of those."
            ) from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key


class Mode(Enum):
    """How `flatten` treats variables and tensors on custom devices."""

    # A tensor on a custom device is a container of the value that it wraps, and a variable there is a constant.
    OPEN = auto()
    READ = auto()  # Like OPEN, but every variable is first replaced by a read of its value.
    WHOLE = auto()  # Every tensor and variable is a leaf, on any device.
    SHARDED = auto()  # Like WHOLE, but a sharded variable is a leaf too, and not a constant.


def flatten(value: Any, leaves: list[Any], mode: Mode = Mode.OPEN) -> Any:
    """Append the tensors and NumPy values in `value` to `leaves`. Return a hashable structure for `trees.rebuild`.

    Tuples, lists, dicts, dataclasses and simple namespaces are containers. Any other value is a constant, which stays
    in the structure.

    Raises:
        InvalidArgumentError: The containers are nested more than `MAX_DEPTH` deep.
    """
    return trees.flatten(value, leaves, _SPLITTERS[mode])


def map_tensors(value: Any, transform: Callable[[Any], Any]) -> Any:
    """Return a copy of `value` in which `transform` has replaced each tensor and NumPy value."""
    return trees.map_leaves(value, transform, _SPLITTERS[Mode.WHOLE])


def components(value: Any) -> list[Tensor]:
    """Return the ordinary tensors in `value`, including those inside tensors on custom devices.

    A variable is not read. It is represented by its cell, the tensor that refers to the variable itself.
    """
    leaves: list[Any] = []
    flatten(value, leaves, Mode.WHOLE)
    found = []
    for stored in [storage_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]:
        handle = handle_of(stored)
        found += components(handle.payload) if type(handle) is CustomHandle else [stored]
    return found


def _split(mode: Mode, value: Any, depth: int) -> tuple[trees.Layout | None, Any]:
    """Classify one value for `trees.flatten`.

    Return `(None, value)` for a leaf. For a container, return its layout and its children. A layout is a rebuild
    function and that function's first two arguments, of which the second is None if the children need no keys. A
    constant is a container without children.
    """
    if isinstance(value, Tensor):
        if mode is Mode.READ and tensor_meta(value).is_resource:
            value = value.read()  # type: ignore[attr-defined]
        is_whole = mode is Mode.WHOLE or mode is Mode.SHARDED
        if is_whole or tensor_meta(value).device or type(handle := stored_handle(value)) is not CustomHandle:
            return None, value
        if handle.meta.is_resource:  # It is a variable.
            return (_rebuild_constant, Constant(value), None), ()
        return (_rebuild_custom_tensor, handle.owner, handle.meta.spec), [handle.payload]
    if isinstance(value, np.ndarray | np.number | np.bool) or (isinstance(value, RowShards) and mode is Mode.SHARDED):
        return None, value
    if depth > MAX_DEPTH:
        raise InvalidArgumentError(f"A function's arguments and results can be nested at most {MAX_DEPTH} deep.")
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return (_rebuild_sequence, type(value), None), value
    if isinstance(value, dict):
        constructor = (type(value), value.default_factory) if isinstance(value, defaultdict) else (type(value),)
        return (_rebuild_mapping, constructor, tuple(map(Constant, value))), value.values()
    if names := _attribute_names(value):
        return (_rebuild_record, type(value), names), [getattr(value, name) for name in names]
    return (_rebuild_constant, Constant(value), None), ()


_SPLITTERS = {mode: functools.partial(_split, mode) for mode in Mode}


def _rebuild_constant(constant: Constant, _keys: None, _items: list[Any]) -> Any:
    return constant.value


def _rebuild_custom_tensor(owner: Any, spec: Spec, items: list[Any]) -> Tensor:
    return Tensor(CustomHandle(TensorMeta(spec, device=None, is_resource=False), owner, items[0]))


def _attribute_names(value: Any) -> tuple[str, ...]:
    """Return the field names of a dataclass instance or a `SimpleNamespace`, and an empty tuple for other values."""
    if not (type(value) is SimpleNamespace or dataclasses.is_dataclass(type(value))):
        return ()
    return tuple(vars(value) if hasattr(value, "__dict__") else [field.name for field in dataclasses.fields(value)])


def _rebuild_sequence(container: Any, _: Any, items: list[Any]) -> Any:
    return container(items) if container in (tuple, list) else container(*items)


def _rebuild_mapping(constructor: Any, keys: Any, items: list[Any]) -> Any:
    """Rebuild a dict. `constructor` holds its class, followed by the default factory if it is a `defaultdict`."""
    mapping = constructor[0](*constructor[1:])
    for key, item in zip(keys, items, strict=True):  # The outputs of Hugging Face's models forbid `update`.
        mapping[key.value] = item
    return mapping


def _rebuild_record(container: Any, names: Any, items: list[Any]) -> Any:
    """Rebuild a dataclass instance or a `SimpleNamespace` without calling `__init__`, even if it is frozen."""
    record = container.__new__(container)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(record, name, item)
    return record
