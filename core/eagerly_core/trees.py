"""Take the leaves out of nested containers, and put other leaves back in their places.

This is the project's one tree walker. Its callers differ only in which values they treat as containers, and they say
so with a `Splitter`. A function's arguments use the splitter in `eagerly.tensors.structures`, which knows tensors and
dataclasses. The results of `eagerly.call` use `split_builtin`.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

LEAF = "leaf"
"""Marks the place of a leaf in a structure."""

Layout = tuple[Callable[[Any, Any, list[Any]], Any], Any, Any]
"""`(build, container, keys)`, where `build(container, keys, children)` makes the container again."""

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
    """Treat tuples, lists, dicts and named tuples as containers, and all else, subclasses included, as leaves.

    The wire protocol depends on this rule: a worker replaces the arrays that it finds in these containers, and a
    client of any version looks for the replacements in the same ones.
    """
    container = type(value)
    if container is dict:
        return (_build_dict, None, tuple(value)), value.values()
    if container in (tuple, list) or hasattr(container, "_make"):
        return (_build_sequence, getattr(container, "_make", container), None), value
    return None, value


def map_leaves(value: Any, change: Callable[[Any], Any], split: Splitter = split_builtin) -> Any:
    """Return a copy of `value` in which each leaf is replaced by `change(leaf)`."""
    leaves: list[Any] = []
    return rebuild(flatten(value, leaves, split), map(change, leaves))


def _build_dict(_container: None, keys: Iterable[Any], children: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, children, strict=True))


def _build_sequence(make: Callable[[list[Any]], Any], _keys: None, children: list[Any]) -> Any:
    return make(children)
