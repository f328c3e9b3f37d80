"""Flattens the nested structure that `save` and `restore` take into values by name.

A value's name is its path in the structure, with the steps joined by "/", such as "layers/0/weights". The checkpoint
stores only these names, and not the containers.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from eagerly.checkpoints import safetensors
from eagerly.devices.parallel import ParallelDevice
from eagerly.runtime.handles import CustomHandle
from eagerly.tensors.row_shards import RowShards
from eagerly.tensors.structures import MAX_DEPTH
from eagerly.tensors.tensor import Tensor, stored_handle
from eagerly_core import errors
from eagerly_core.ops.specs import SCALAR_TYPES


def values_by_name(structure: Any) -> dict[str, Any]:
    """Return the values in a structure that are not containers, by name.

    Raises:
        InvalidArgumentError: The structure is not a container, is too deep, has a key that is not printable text, or
            gives two values the same name.
    """
    if structure is None or _children(structure, depth=0) is None:
        raise errors.InvalidTypeError(
            f"A checkpoint holds named values, and this is a bare {type(structure).__name__}. Put it in a dict."
        )
    values: dict[str, Any] = {}

    def visit(value: Any, path: tuple[str, ...]) -> None:
        children = _children(value, len(path))
        if children is None:
            add_unique(values, "/".join(path), value)
        for key, child in children or ():
            if not isinstance(key, str) or not key or not key.isprintable():
                raise errors.InvalidArgumentError(
                    f"A tensor cannot be saved as {key!r}. Give a name of printable text."
                )
            visit(child, (*path, key))

    visit(structure, ())
    if safetensors.METADATA in values:
        raise errors.InvalidArgumentError(f"A tensor cannot be saved as {safetensors.METADATA!r}, which is reserved.")
    return values


def add_unique(values: dict[str, Any], name: str, value: Any) -> None:
    """Add a value under a name, or raise `InvalidArgumentError` if the name is taken."""
    if name in values:
        raise errors.InvalidArgumentError(f"Two values would both have the name {name!r}. Rename one of them.")
    values[name] = value


def is_replicated(variable: Tensor) -> bool:
    """Return whether each component of a variable holds all of it: it is ordinary, or mirrored on parallel devices."""
    handle = stored_handle(variable)
    if type(handle) is not CustomHandle:
        return True
    is_uniform = isinstance(handle.owner, ParallelDevice) and handle.meta.spec.is_known
    return is_uniform and all(map(is_replicated, handle.payload))


def _children(value: Any, depth: int) -> Iterable[tuple[Any, Any]] | None:
    """Return the keys and values in a container, or None for a value that is stored as one tensor."""
    if depth > MAX_DEPTH:
        raise errors.InvalidArgumentError(
            f"The structure is nested more than {MAX_DEPTH} levels deep, or contains itself. Flatten it."
        )
    if value is None:  # It may stand for a layer's missing bias.
        return ()
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        if _is_array(value, depth):
            return None
        return zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True)
    if isinstance(value, SimpleNamespace):
        return vars(value).items()
    if dataclasses.is_dataclass(type(value)):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(state := getattr(value, "state", None), Mapping | list | tuple):  # An optimiser is such an object.
        return _children(state, depth + 1) or ()
    return None


def _is_array(items: list[Any] | tuple[Any, ...], depth: int) -> bool:
    """Return whether a list has only numbers and NumPy values, which may be in further lists."""
    others = (item for item in items if type(item) not in SCALAR_TYPES)
    return all(not isinstance(item, Tensor | RowShards) and _children(item, depth + 1) is None for item in others)
