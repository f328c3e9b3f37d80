"""Take the leaves out of nested containers, and put other leaves back in their places.

This is the project's one tree walker. Its callers differ only in which values they treat as containers, and they say
so with a `Splitter`. The arguments of a traced function use the splitter in `eagerly.tensors.structures`, which also
handles tensors and dataclasses. The results of `eagerly.call` use `split_builtin`.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

LEAF = "leaf"
"""Marks the place of a leaf in a structure."""

Layout = tuple[Callable[[Any, Any, list[Any]], Any], Any, Any]
"""Describes one container without its children, as `(build, container, keys)`.

`build(container, keys, children)` makes the container again. `container` identifies its type, as the class or a
constructor does, and `keys` names its children, as a dict's keys do. Either is None if `build` does not need it.
"""

Splitter = Callable[[Any, int], tuple[Layout | None, Any]]
"""Takes a value and its depth. Returns `(layout, children)` for a container, and `(None, leaf)` for anything else."""


def flatten(value: Any, leaves: list[Any], split: Splitter, depth: int = 0) -> Any:
    """Append the leaves of `value` to `leaves`, from left to right, and return the structure that held them.

    The structure is `LEAF`, or a tuple of a layout's three items followed by the children's structures. It can be
    hashed and compared if the layouts can.
    """
    layout, content = split(value, depth)
    if layout is None:
        leaves.append(content)
        return LEAF
    return *layout, *[flatten(child, leaves, split, depth + 1) for child in content]


def rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    """Return a value with the structure that `flatten` returned, taking its leaves from `leaves`."""
    if structure is LEAF:
        return next(leaves)
    build, container, keys, *children = structure
    return build(container, keys, [rebuild(child, leaves) for child in children])


def split_builtin(value: Any, _depth: int) -> tuple[Layout | None, Any]:
    """Treat tuples, lists, dicts and named tuples as containers. Anything else is a leaf, even a subclass of dict.

    The wire protocol depends on this rule. In the result of `eagerly.call`, a worker replaces each array in these
    containers with a placeholder, and a client of any version searches the same containers for the placeholders.
    """
    value_type = type(value)
    if value_type is dict:
        keys = tuple(value)
        return (_build_dict, dict, keys), value.values()
    if value_type in (tuple, list) or hasattr(value_type, "_make"):  # `_make` builds a named tuple from an iterable.
        constructor, no_keys = getattr(value_type, "_make", value_type), None
        return (_build_sequence, constructor, no_keys), value
    return None, value


def map_leaves(value: Any, change: Callable[[Any], Any], split: Splitter = split_builtin) -> Any:
    """Return a copy of `value` in which each leaf is replaced by `change(leaf)`."""
    leaves: list[Any] = []
    return rebuild(flatten(value, leaves, split), map(change, leaves))


def _build_dict(_container: type, keys: Iterable[Any], children: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, children, strict=True))


def _build_sequence(container: Callable[[list[Any]], Any], _keys: None, children: list[Any]) -> Any:
    return container(children)
