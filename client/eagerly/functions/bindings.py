"""Warns when a global, closure variable or attribute that a traced function read has changed since tracing.

A trace holds the tensors, numbers and arrays that its Python saw. It follows a tensor that changes in place, but it
cannot follow `self.scale = other`, because the Python does not run again. A *binding* is a path from the function to
such a value, such as `self.layers[0].weight`. Each call follows the paths again and compares what it finds.

The paths come from bytecode. Every chain of attribute loads that starts at a global, a closure variable or `self` is
resolved against the live objects, and the functions that it reaches are searched in turn. An object at the end of a
chain may be assigned to any local variable, as in `for layer in self.layers`, so the chains that start at local
variables are tried on all such objects. The search runs no property or `__getattr__`.

Three rules prevent false alarms. A tensor counts only if the trace captured it. A Python value in a dict counts only if
the code names its key. A value in a list counts only if it appears in the graph, as a float operand or a captured
array. A Python value that tracing itself changed, such as a counter, does not count.

A path is stored as getters and not as the objects along it, so a method's trace does not keep its instance alive.
"""

import dis
import functools
import inspect
import itertools
import operator
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from eagerly.functions.graph import Graph
from eagerly.runtime.dispatch import TensorBase
from eagerly.runtime.handles import HostArray
from eagerly.runtime.user_frames import find_user_frame, is_library
from eagerly.tensors.tensor import Tensor, handle_of, storage_of
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.specs import SCALAR_TYPES, Array

MAX_STEPS = 50_000
"""The search stops after it has scheduled this many chains and items. It visits the nearest ones first."""
MAX_ITEMS = 1000
"""The search looks at this many items of each container."""
SAMPLED_ELEMENTS = 64
"""About this many evenly spaced elements of a NumPy array are compared, to notice a change in place."""

_PLAIN_TYPES = SCALAR_TYPES | {str, bytes, type(None)}
_ARRAY_METADATA = ("dtype", "ndim", "shape", "size")
_MISSING: Any = object()

Getter = Callable[[Any], Any]
Chain = tuple[str, ...]
"""The names of consecutive attribute loads, such as `("layer", "weight")` for `self.layer.weight`."""


@dataclass(eq=False)
class _Path:
    """A getter to apply to the value of the parent path, with the value that it gave before tracing."""

    parent: "_Path | None"
    getter: Getter
    label: str
    value: Any
    is_named: bool = False  # Whether the code refers to this attribute, variable or key by name.


class Bindings:
    """The paths that one trace depends on, with the values that were traced. Any thread may call `check`.

    Args:
        name: The traced function's name, for use in warnings.
        expected: The value that each path gave when the function was traced.
    """

    def __init__(self, name: str, expected: dict[_Path, Any]) -> None:
        self._name = name
        # `check` builds a list of values, in which position 0 holds None as the parent of every root. Each step
        # appends one value, by applying its getter to the value at the given position.
        self._steps: list[tuple[int, Getter]] = []
        positions: dict[_Path | None, int] = {None: 0}

        def position_of(path: _Path | None) -> int:
            if path is not None and path not in positions:
                self._steps.append((position_of(path.parent), path.getter))
                positions[path] = len(self._steps)
            return positions[path]

        self._expected = [(position_of(path), value, path.label) for path, value in expected.items()]

    def check(self) -> None:
        """Warn, once for each binding, if it no longer has the value that was traced."""
        values = [None]
        for parent, getter in self._steps:
            try:
                values.append(getter(values[parent]))
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                reraise_if_from_signal_handler(error)
                values.append(_MISSING)  # A deleted name has no new value, so it causes no warning.
        changed = [
            label
            for position, traced, label in self._expected
            if (value := values[position]) is not traced and value is not _MISSING and not _is_equal(value, traced)
        ]
        if changed:
            self._expected = [
                (position, traced, label) for position, traced, label in self._expected if label not in changed
            ]
            labels = list(dict.fromkeys(changed))
            summary = ", ".join(labels[:3]) + (f" and {len(labels) - 3} more" if len(labels) > 3 else "")
            warnings.warn(
                f"{summary} changed after {self._name} was traced, and the trace still uses the old value. Pass the "
                "value as an argument, or keep it in an eg.Variable and change it with assign().",
                RuntimeWarning,
                stacklevel=find_user_frame()[1],
            )


class BindingSearch:
    """Finds the paths that a function may read. Create it before tracing, and call `finish` afterwards.

    Args:
        fn: The function that will be traced.
        instance: For a method, a weak reference to its instance.
        arguments: The arguments that it will be traced with, keyed by the name to use in a warning.
    """

    def __init__(self, fn: Callable[..., Any], instance: Callable[[], Any] | None, arguments: dict[str, Any]) -> None:
        self._paths: dict[tuple[_Path | None, Any], _Path] = {}
        self._searched_functions: set[tuple[int, int]] = set()  # The ids of each function and of its instance.
        self._searched_values: set[int] = set()
        self._objects: list[_Path] = []  # The objects that a local variable may hold.
        self._local_chains: dict[Chain, None] = {}  # The chains that start at a local variable, as an ordered set.
        self._strings: set[str] = set()  # The string constants in the searched code, which may be dict keys.
        self._keys: dict[_Path, Any] = {}  # The key or index of each path that ends at a container's item.
        self._pending: deque[Callable[[], None]] = deque()
        self._steps_left = MAX_STEPS
        if instance is None:
            self._search_value(self._root(fn, "self"))
        else:
            self._search_function(
                self._root(fn, label=""),
                self._child(parent=None, key="instance", getter=lambda _: instance(), label="self", value=instance()),
            )
        for label, value in arguments.items():
            self._search_value(self._root(value, label))
        while self._pending and self._steps_left:
            self._pending.popleft()()
        self._samples = {path: _sample(path.value) for path in self._paths.values() if type(path.value) is np.ndarray}

    def finish(self, graph: Graph, tensors: Sequence[TensorBase]) -> Bindings:
        """Return the bindings that matter to a graph, given the tensors that it captured or that its Python read."""
        used = set(map(id, tensors))
        # The samples of the captured NumPy arrays that no path has been matched with yet.
        unmatched = Counter(
            _sample(handle_of(tensor).array) for tensor in tensors if type(handle_of(tensor)) is HostArray
        )
        literals = {operand for node in graph.walk() for operand in node.inputs if type(operand) is float}
        expected: dict[_Path, Any] = {}
        for path in list(self._paths.values()):
            value, is_named = path.value, path.is_named or self._keys.get(path) in self._strings
            if path.parent is None:
                continue
            is_in_list = isinstance(path.parent.value, list | tuple)
            if isinstance(value, Tensor):
                if id(value) in used or id(storage_of(value)) in used:
                    expected[path] = value
            elif not _is_current(path):
                continue
            elif path in self._samples:
                # An array in a list is watched only if it equals a captured array, and each captured array is matched
                # once. Otherwise a list that holds a whole data set would be sampled on every call.
                sample = self._samples[path]
                is_used = (is_named and not _passes_through_list(path)) or unmatched[sample] > 0
                if is_used and _sample(value) == sample:
                    unmatched[sample] -= 1
                    expected[_Path(path, _sample, path.label, value=None)] = sample
            elif _is_plain(value) and (is_named or (is_in_list and type(value) is float and value in literals)):
                expected[path] = value
            elif is_named and _is_library_function(value):
                expected[path] = value  # Our own functions may be compiled, and many of them share one code object.
            elif type(value) is FunctionType and is_named:
                expected[_Path(path, _code_of, path.label, value=None)] = value.__code__
        return Bindings(graph.name, expected)

    def _schedule(self, step: Callable[..., None], *arguments: Any) -> None:
        """Queue one step of the breadth-first search, unless the search has reached `MAX_STEPS`."""
        if self._steps_left:
            self._steps_left -= 1
            self._pending.append(functools.partial(step, *arguments))

    def _root(self, value: Any, label: str) -> _Path:
        """Return a path that has no parent and always gives `value`."""
        return self._child(parent=None, key=id(value), getter=lambda _: value, label=label, value=value)

    def _child(self, parent: _Path | None, key: Any, getter: Getter, label: str, value: Any) -> _Path:
        """Return the path that extends `parent` by one getter. The same parent and key always give the same path."""
        return self._paths.setdefault((parent, key), _Path(parent, getter, label, value))

    def _attribute(self, parent: _Path, name: str) -> _Path:
        return self._child(
            parent, name, operator.attrgetter(name), f"{parent.label}.{name}", getattr(parent.value, name)
        )

    def _item(self, parent: _Path, key: Any, label: str) -> _Path:
        """Return the path of a container's item. Following the path never inserts a key into a `defaultdict`."""
        value = parent.value[key]
        getter = operator.methodcaller("get", key, _MISSING) if hasattr(parent.value, "__missing__") else None
        return self._child(parent, (key,), getter or operator.itemgetter(key), label, value)

    def _search_function(self, function: _Path, instance: _Path | None = None) -> None:
        """Schedule the chains of a Python function, which is called as a method of `instance` if that is given."""
        fn, key = function.value, (id(function.value), id(instance and instance.value))
        if type(fn) is not FunctionType:
            # A static method, a class method and another traced function all keep their function in this attribute.
            if inspect.getattr_static(fn, "__wrapped__", None) and not isinstance(fn, type):
                self._search_function(self._attribute(function, "__wrapped__"), instance)
            return
        if key in self._searched_functions or is_library(fn.__globals__.get("__name__")):
            return
        self._searched_functions.add(key)
        code = fn.__code__
        receiver = code.co_varnames[0] if instance and code.co_argcount else None
        if instance and not receiver:  # A decorator's wrapper passes the instance on among its *args.
            self._search_value(instance)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(fn, name):
                self._search_value(self._attribute(function, name))
        if instance and "super" in code.co_names:
            for base in type(instance.value).__mro__:
                for name in vars(base).keys() & code.co_names:
                    self._search_function(self._root(vars(base)[name], name), instance)
        self._strings.update(_strings_in(code))
        for is_global, name, chain in _chains_in(code):
            if is_global or name in code.co_freevars:
                start = self._variable(function, name, is_global)
            else:
                start = instance if name == receiver else None
                if start is None and chain and chain not in self._local_chains:
                    self._local_chains[chain] = None
                    for path in self._objects:
                        self._schedule(self._follow_chain, path, chain)
            if start:
                self._schedule(self._follow_chain, start, chain)

    def _variable(self, function: _Path, name: str, is_global: bool) -> _Path | None:
        """Return the path of a function's global or closure variable, or None if that has no value."""
        try:
            if is_global:
                return self._item(self._attribute(function, "__globals__"), name, name)
            cell = self._item(
                self._attribute(function, "__closure__"), function.value.__code__.co_freevars.index(name), label=""
            )
            return self._child(cell, name, operator.attrgetter("cell_contents"), name, cell.value.cell_contents)
        except (KeyError, ValueError) as error:
            reraise_if_from_signal_handler(error)
            return None

    def _follow_chain(self, path: _Path, chain: Chain) -> None:
        """Resolve a chain of attribute names through stored attributes. At a method or property, search its code."""
        for name in chain:
            owner = path.value
            if isinstance(owner, np.ndarray | Tensor) or _is_plain(owner):
                path.is_named |= name not in _ARRAY_METADATA
                return
            if isinstance(owner, dict) and name in ("get", "items", "values"):
                break
            if type(owner) is ModuleType and is_library(owner.__name__):
                return
            attribute = inspect.getattr_static(owner, name, _MISSING)
            is_stored = type(attribute) is MemberDescriptorType or name in getattr(type(owner), "_fields", ())
            is_inherited = attribute is inspect.getattr_static(type(owner), name, _MISSING) or isinstance(owner, type)
            if is_inherited and not is_stored and hasattr(type(attribute), "__get__"):
                method = attribute.fget if isinstance(attribute, property) else attribute
                self._search_function(self._root(method, name), None if isinstance(attribute, staticmethod) else path)
                return
            if attribute is _MISSING or (is_stored and not hasattr(owner, name)):
                return
            path = self._attribute(path, name)
        path.is_named = True
        self._search_value(path)

    def _search_value(self, path: _Path) -> None:
        """Search a value that the code may call, iterate over or assign to a local variable."""
        value = path.value
        if isinstance(value, np.ndarray | Tensor) or _is_plain(value) or id(value) in self._searched_values:
            return
        if type(value) is MethodType:
            self._search_function(self._attribute(path, "__func__"), self._attribute(path, "__self__"))
            return
        self._search_function(path)
        if type(value) is FunctionType:
            return
        self._searched_values.add(id(value))
        if type(value) not in (dict, list, tuple):
            self._objects.append(path)
            for chain in [("__call__",), *self._local_chains]:
                self._schedule(self._follow_chain, path, chain)
        children = []
        if type(value) is functools.partial:
            children = [self._attribute(path, name) for name in ("func", "args", "keywords")]
        elif isinstance(value, dict | list | tuple):
            for key in itertools.islice(value if isinstance(value, dict) else range(len(value)), MAX_ITEMS):
                children.append(self._item(path, key, f"{path.label}[{key!r}]"))
                self._keys[children[-1]] = key
        for child in children:
            self._schedule(self._search_value, child)


def _chains_in(code: CodeType) -> Iterator[tuple[bool, str, Chain]]:
    """Yield each variable that is loaded, as whether it is global, its name and the attributes loaded from it."""
    variable: tuple[bool, str] | None = None
    attributes: list[str] = []
    for instruction in dis.get_instructions(code):
        opname, argument = instruction.opname, instruction.argval
        if opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.append(argument)
        elif opname not in ("EXTENDED_ARG", "COPY"):  # `self.total += x` copies `self` before it loads the attribute.
            # A variable that is loaded only to assign to one of its attributes does not count as read.
            if variable and (attributes or opname != "STORE_ATTR"):
                yield *variable, tuple(attributes)
            variable, attributes = None, []
            if opname in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in opname:
                # Since Python 3.13, one instruction can name two local variables.
                *earlier, name = argument if isinstance(argument, tuple) else [argument]
                yield from ((False, other, ()) for other in earlier)
                variable = opname == "LOAD_GLOBAL", name
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains_in(constant)


def _strings_in(code: CodeType) -> Iterator[str]:
    """Yield the string constants of a code object and of the code objects that are nested in it."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _strings_in(constant)
        elif isinstance(constant, str):
            yield constant


def _is_plain(value: Any) -> bool:
    """Return whether a value is immutable and can be compared with `_is_equal`."""
    if type(value) is tuple:
        return len(value) <= MAX_ITEMS and all(type(item) in _PLAIN_TYPES for item in value)
    return type(value) in _PLAIN_TYPES or isinstance(value, Enum | np.number | np.bool)


def _is_library_function(value: Any) -> bool:
    """Return whether a value is one of eagerly's functions, and not a bound method."""
    is_function = inspect.isroutine(value) and type(value) is not MethodType
    return is_function and str(getattr(value, "__module__", "")).startswith("eagerly.")


def _is_equal(value: Any, traced: Any) -> bool:
    """Compare plain values and code objects. Distinct tensors never count as equal, since either may change."""
    if type(traced) is CodeType or (_is_plain(traced) and _is_plain(value)):
        is_comparable = (type(value) is tuple) == (type(traced) is tuple)
        return is_comparable and bool(value == traced or (value != value and traced != traced))
    return False


def _passes_through_list(path: _Path) -> bool:
    parent = path.parent
    return parent is not None and (isinstance(parent.value, list) or _passes_through_list(parent))


def _is_current(path: _Path) -> bool:
    """Return whether a path's last step still gives the value that it gave before tracing."""
    try:
        return path.getter(path.parent and path.parent.value) is path.value
    except (AttributeError, LookupError, ValueError) as error:
        reraise_if_from_signal_handler(error)
        return False


def _sample(array: Array | Any) -> Any:
    """Return an evenly spaced sample of an array's bytes. A value that is not an array is returned unchanged."""
    if type(array) is not np.ndarray:
        return array
    # An odd stride avoids sampling only one column of a matrix whose width is a power of two.
    return array.flat[:: array.size // SAMPLED_ELEMENTS | 1].tobytes()


def _code_of(function: Any) -> Any:
    return getattr(function, "__code__", function)
