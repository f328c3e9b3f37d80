"""Flattens the nested structure that `save` and `restore` take into values by name.

A value's name is its path in the structure, with the steps joined by "/", such as "layers/0/weights". The checkpoint
stores only these names, and not the containers.

A list that is directly a value of the outermost dict is *stacked* if NumPy can make one array of it. It is then stored
as one tensor under its key. Existing checkpoints and the programs that load them rely on those names.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from eagerly.checkpoints import safetensors
from eagerly.devices.parallel import ParallelDevice
from eagerly.runtime.handles import CustomHandle, HostArray
from eagerly.tensors.row_shards import RowShards
from eagerly.tensors.structures import MAX_DEPTH
from eagerly.tensors.tensor import Tensor, stored_handle
from eagerly_core import errors
from eagerly_core.ops.specs import SCALAR_TYPES, Spec


def values_by_name(structure: Any, is_stored: Callable[[str], bool] | None = None) -> dict[str, Any]:
    """Return the values in a structure that are stored as one tensor each, by name.

    Args:
        structure: What was passed to `save` or `restore`.
        is_stored: Tells whether an existing checkpoint has a name. With it, a list is stacked only if that
            checkpoint stacked it, since its variables may have been sharded or mirrored differently then.

    Raises:
        InvalidArgumentError: The structure is not a container, is too deep, has a key that is not printable text, or
            gives two values the same name.
    """
    if structure is None or _children(structure, depth=0) is None:
        raise errors.InvalidTypeError(
            f"A checkpoint holds named values, and this is a bare {type(structure).__name__}. Put it in a dict."
        )
    values: dict[str, Any] = {}

    def is_stacked(name: str, value: Any) -> bool:
        if is_stored is not None and not is_stored(name):
            return False
        return stacked_spec(value, allow_distributed=is_stored is not None) is not None

    def visit(value: Any, path: tuple[str, ...]) -> None:
        children = _children(value, len(path))
        if children is not None and len(path) == 1 and isinstance(structure, Mapping) and is_stacked(path[0], value):
            children = None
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


def stacked_spec(value: Any, *, allow_distributed: bool = True, depth: int = 0) -> Spec | None:
    """Return the dtype and shape of the array that NumPy would make of a value, or None. No tensor's data is read.

    Args:
        value: A tensor, anything that NumPy converts, or nested lists of those.
        allow_distributed: Whether to accept sharded variables and tensors with several components, which NumPy cannot
            read.
        depth: The number of lists around `value`.
    """
    if isinstance(value, Tensor | RowShards):
        is_accepted = allow_distributed or (isinstance(value, Tensor) and not _has_several_components(value))
        return Spec(value.dtype, value.shape) if is_accepted else None
    if not isinstance(value, list | tuple) or not value:
        try:
            return HostArray(value).meta.spec
        except errors.InvalidArgumentError:
            return None
    if depth > MAX_DEPTH:
        return None
    specs: list[Spec] = []
    for item in value:
        spec = stacked_spec(item, allow_distributed=allow_distributed, depth=depth + 1)
        if spec is None or (specs and spec.shape != specs[0].shape):
            return None
        specs.append(spec)
    try:
        dtype = functools.reduce(np.promote_types, [spec.dtype for spec in specs])
    except TypeError:  # The dtypes have no common one.
        return None
    return Spec(dtype, (len(specs), *specs[0].shape))


def _has_several_components(tensor: Tensor) -> bool:
    """Return whether a tensor is on a parallel device of more than one device, or wraps a tensor that is."""
    handle = stored_handle(tensor)
    if type(handle) is not CustomHandle:
        return False
    parts = handle.payload if isinstance(handle.owner, ParallelDevice) else [handle.payload]
    return len(parts) > 1 or (isinstance(parts[0], Tensor) and _has_several_components(parts[0]))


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
