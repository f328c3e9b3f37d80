"""`TensorSpec`, and the check of a call's arguments against a function's `input_signature`.

A signature does two things. It refuses an argument that does not fit, and it replaces the shape of each tensor argument
with the declared one, whose unknown lengths make calls of different lengths share a trace.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from eagerly.runtime.dispatch import holds_tensors
from eagerly.runtime.handles import HostArray, TensorMeta, meta_of
from eagerly.tensors.structures import MAX_DEPTH, flatten
from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import as_tensor, integer
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.specs import SCALAR_TYPES, UNKNOWN, DType, Shape, Spec, category, checked_spec

Conform = Callable[[Any, Any], tuple[Any, Any, Sequence[Spec | None]]]
"""Takes a call's `args` and `kwargs`. Returns them converted, with each leading tensor's declared spec or None."""

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
_CATEGORY_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}  # A Python number converts to the same rank or a higher one.


@dataclass(frozen=True, init=False, repr=False)
class TensorSpec:
    """The shape and dtype that an argument of a traced function must have. Use it in an `input_signature`.

    Args:
        shape: The length of each axis. None accepts any length.
        dtype: The data type of the elements.

    Raises:
        InvalidArgumentError: No tensor can have this shape or dtype.

    Example:
        ```python
        @eg.function(input_signature=[eg.TensorSpec((None, 2), xp.float64)])
        def centre(points):
            return points.mean(axis=0)

        assert centre(xp.ones((5, 2))).tolist() == centre(xp.ones((9, 2))).tolist() == [1, 1]  # It is traced once.
        ```
    """

    shape: tuple[int | None, ...]
    dtype: DType

    def __init__(self, shape: Sequence[int | None], dtype: Any) -> None:
        if not isinstance(shape, tuple | list):
            raise InvalidTypeError(f"shape is {shape!r}. Give a tuple with a length or None for each axis.")
        if dtype is None:  # NumPy would take this for float64.
            raise InvalidTypeError("A TensorSpec needs a dtype, such as xp.float32.")
        spec = checked_spec(dtype, tuple([UNKNOWN if item is None else integer(item, "A length") for item in shape]))
        object.__setattr__(self, "shape", spec.shape)
        object.__setattr__(self, "dtype", spec.dtype)

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {self.dtype})"


class InputSignature:
    """The declared specs of a function's leading positional parameters. It is immutable.

    Args:
        fn: The Python function.
        entries: The user's `input_signature`.
        is_bound: Whether the function is a method whose instance is not among the arguments of a call.

    Raises:
        InvalidTypeError: The entries are malformed, or outnumber the parameters.
    """

    def __init__(self, fn: Callable[..., Any], entries: Sequence[Any], is_bound: bool) -> None:
        self._function_name = getattr(fn, "__name__", "function")
        if not isinstance(entries, tuple | list):
            raise InvalidTypeError(f"input_signature is {entries!r}. Give a list with a TensorSpec for each argument.")
        self._entries = [_parse_entry(entry, depth=0) for entry in entries]
        parameters = _parameters_of(fn)
        if parameters and parameters[0].kind in _POSITIONAL:
            if is_bound:
                del parameters[0]
            elif parameters[0].name == "self":  # The method is called through its class, as in `Base.step(self, x)`.
                self._entries.insert(0, None)
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._names = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
        for rest in [parameter for parameter in parameters if parameter.kind is parameter.VAR_POSITIONAL]:
            self._names += [f"{rest.name}[{index}]" for index in range(len(self._entries))]
        if len(self._entries) > len(self._names):
            raise InvalidTypeError(
                f"The input_signature has {len(entries)} entries, which is more than {self._function_name} has "
                "positional parameters."
            )

    def conform(self, args: Any, kwargs: Any) -> tuple[Any, Any, list[Spec | None]]:
        """Check a call's arguments, as `Conform` describes. The declared arguments are returned as positional ones."""
        if len(args) < len(self._entries):
            args, kwargs = self._bind(args, kwargs)
        declared: list[Spec | None] = []
        conformed = [
            self._conform(value, entry, name, declared)
            for value, entry, name in zip(args, self._entries, self._names, strict=False)
        ]
        return (*conformed, *args[len(conformed) :]), kwargs, declared

    def _bind(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Make the declared arguments positional, if they were given by keyword or left to their defaults."""
        positional, keywords = list(args), dict(kwargs)
        for name in self._names[len(args) : len(self._entries)]:
            parameter = self._parameters.get(name)
            if name in keywords and parameter and parameter.kind is not parameter.POSITIONAL_ONLY:
                positional.append(keywords.pop(name))
            elif parameter and parameter.default is not parameter.empty:
                positional.append(parameter.default)
            else:
                raise InvalidTypeError(f"The argument {name} of {self._function_name} is missing.")
        return positional, keywords

    def _conform(self, value: Any, entry: Any, name: str, declared: list[Spec | None]) -> Any:
        """Check and convert one argument or a part of one, and append the spec of each tensor in it to `declared`."""
        if entry is None or type(entry) is Spec:
            value = value if entry is None else self._conform_tensor(value, entry, name)
            leaves: list[Any] = []
            flatten(value, leaves)
            # A tensor on a custom device is flattened to the tensors that it wraps, which the entry does not describe.
            declared += [entry if leaf is value else None for leaf in leaves]
            return value
        if isinstance(entry, dict):
            if not isinstance(value, dict) or value.keys() != entry.keys():
                raise self._misfit(name, _describe(value), _describe(entry))
            return {key: self._conform(value[key], entry[key], f"{name}[{key!r}]", declared) for key in entry}
        if not isinstance(value, tuple | list) or len(value) != len(entry):
            raise self._misfit(name, _describe(value), _describe(entry))
        items = [self._conform(item, entry[index], f"{name}[{index}]", declared) for index, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)  # `_make` builds a named tuple.

    def _conform_tensor(self, value: Any, spec: Spec, name: str) -> Any:
        """Return a tensor or an array that fits the spec. Python numbers and lists of them take the spec's dtype."""
        if not isinstance(value, Tensor | np.ndarray | np.generic):
            if type(value) not in (*SCALAR_TYPES, tuple, list):
                raise self._misfit(name, _describe(value), str(spec))
            try:
                value = as_tensor(value) if holds_tensors(value) else _from_python(value, spec.dtype)
            except InvalidArgumentError as error:
                raise self._misfit(name, _describe(value), str(spec)) from error
        actual = Spec(value.dtype if value.dtype.isnative else value.dtype.newbyteorder(), value.shape)
        if not fits(actual, spec):
            raise self._misfit(name, str(actual), str(spec))
        return value

    def _misfit(self, name: str, actual: str, expected: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"The argument {name} of {self._function_name} is {actual}, but its input_signature requires {expected}."
        )


def fits(actual: Spec, declared: Spec) -> bool:
    """Return whether a value has the declared dtype, rank and lengths. An unknown length matches any other."""
    return (
        actual.dtype == declared.dtype
        and len(actual.shape) == len(declared.shape)
        and all(UNKNOWN in pair or pair[0] == pair[1] for pair in zip(actual.shape, declared.shape, strict=True))
    )


def generalise(metas: Sequence[TensorMeta], declared: Sequence[Spec | None]) -> list[TensorMeta]:
    """Return the arguments' metadata with their declared shapes. A variable keeps its own, which never changes."""
    return [
        meta_of(spec, meta.device, is_shared=meta.is_shared)
        if spec and not meta.is_resource and fits(meta.spec, spec)
        else meta
        for meta, spec in zip(metas, itertools.chain(declared, itertools.repeat(None)), strict=False)
    ]


def _parse_entry(entry: Any, depth: int) -> Any:
    """Copy an entry of an `input_signature`, with a `Spec` for each `TensorSpec` and a list for each sequence."""
    if entry is None:
        return None
    if isinstance(entry, TensorSpec):
        return Spec(entry.dtype, cast(Shape, entry.shape))
    if depth > MAX_DEPTH:
        raise InvalidArgumentError(f"An input_signature can be nested at most {MAX_DEPTH} deep.")
    if isinstance(entry, dict):
        return {key: _parse_entry(item, depth + 1) for key, item in entry.items()}
    if isinstance(entry, tuple | list):
        return [_parse_entry(item, depth + 1) for item in entry]
    raise InvalidTypeError(
        f"An input_signature holds {entry!r}. Use TensorSpec objects and None, or tuples, lists and dicts of those."
    )


def _parameters_of(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(fn).parameters.values())
    except ValueError as error:  # Some functions that are written in C do not describe their parameters.
        reraise_if_from_signal_handler(error)
        return [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]


def _from_python(value: Any, dtype: DType) -> Any:
    """Convert a number or nested lists to an array of `dtype`, or of their own dtype if they are of a higher kind."""
    array = HostArray(value).array
    is_convertible = not array.size or _CATEGORY_RANKS[category(array.dtype)] <= _CATEGORY_RANKS[category(dtype)]
    return HostArray(value, dtype).array if is_convertible else array


def _describe(value: Any) -> str:
    """Describe a container, or a value that is not a tensor, for an error message."""
    if isinstance(value, dict):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a sequence of length {len(value)}"
    return repr(value) if value is None or type(value) in SCALAR_TYPES else f"of type {type(value).__name__}"
