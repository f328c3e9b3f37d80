"""Matches the arguments of a call to the inputs of an exported graph, and checks them against what was exported.

An exported graph is correct only for the structure, dtypes and constants of the example arguments, and for the lengths
that `dynamic_shapes` allows. The checks run while a model is traced, so a call with familiar shapes does not pay for
them.
"""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from eagerly.tensors.tensor import Tensor
from eagerly.torch.arrays import numpy_dtype, to_numpy
from eagerly.xp.arguments import as_tensor
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.specs import UNKNOWN, DType

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


class _ExpectedTensor(NamedTuple):
    """The dtype that a tensor must have, and for each axis an integer or a SymPy expression."""

    dtype: DType
    lengths: list[Any]


class _ExpectedInteger(NamedTuple):
    """A Python integer that `dynamic_shapes` made dynamic, with its SymPy expression."""

    expression: Any


class ArgumentChecker:
    """What an exported graph requires of its arguments. It is immutable.

    Args:
        module: The module that was exported.
        args: The positional example arguments.
        kwargs: The keyword example arguments.
        exported: The `ExportedProgram`.
    """

    def __init__(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], exported: Any) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        self._positional_names = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
        nodes = exported.graph.find_nodes(op="placeholder")
        placeholders = [
            node.meta.get("val")
            for node, spec in zip(nodes, exported.graph_signature.input_specs, strict=True)
            if spec.kind.name == "USER_INPUT"
        ]
        remaining = iter(placeholders)
        self._expected: dict[str, tuple[Any, list[Any]]] = {}  # The structure of each argument, and its leaves.
        for name, example in self._by_name(args, kwargs).items():
            leaves, structure = pytree.tree_flatten(example)
            self._expected[name] = structure, [_expectation(leaf, next(remaining)) for leaf in leaves]
        self._ranges = exported.range_constraints
        self._guards = _guards_of(placeholders)

    @property
    def names(self) -> list[str]:
        """The names of the example arguments."""
        return list(self._expected)

    def inputs_for(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Check a call's arguments, and return the graph's inputs. An omitted constant takes the example's value."""
        given, inputs = self._by_name(args, kwargs), []
        if unknown := [name for name in given if name not in self._expected and given[name] is not None]:
            raise InvalidArgumentError(
                f"The model was converted with the arguments {self.names}, so it cannot take {unknown}. "
                "Leave them out, or add them to the example arguments of convert."
            )
        dynamic_lengths: list[tuple[str, Any, int]] = []
        for name, (structure, expected) in self._expected.items():
            for value, expectation in zip(_leaves_of(name, given, structure, expected), expected, strict=True):
                inputs.append(_check_leaf(name, value, expectation, dynamic_lengths))
        self._check_dynamic_lengths(dynamic_lengths)
        return inputs

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        further_names = map("args[{}]".format, itertools.count())
        positional = dict(zip(itertools.chain(self._positional_names, further_names), args, strict=False))
        if repeated := positional.keys() & kwargs.keys():
            raise InvalidTypeError(f"The argument {min(repeated)} was given both by position and by keyword.")
        return {**positional, **kwargs}

    def _check_dynamic_lengths(self, lengths: list[tuple[str, Any, int]]) -> None:
        """Check lengths against their ranges and each other. Each comes with a description and its expression."""
        symbols: dict[Any, int] = {}
        for what, expression, length in lengths:
            bounds = self._ranges.get(expression)
            # torch exports as if each dynamic length were at least 2, and accepts 0 and 1 in calls all the same.
            if bounds is not None and (length > bounds.upper or (length < bounds.lower and bounds.lower > 2)):
                limit = f"at most {bounds.upper}" if length > bounds.upper else f"at least {bounds.lower}"
                raise InvalidArgumentError(f"{what} is {length}, but the model was converted for {limit}.")
            remainder = expression.subs(symbols)
            if remainder.free_symbols:  # torch allows only the form `factor * symbol + offset`.
                (symbol,) = remainder.free_symbols
                offset = remainder.subs(symbol, 0)
                symbols[symbol] = (length - offset) // (remainder.subs(symbol, 1) - offset)
            if (required := expression.subs(symbols)) != length:
                raise InvalidArgumentError(
                    f"{what} is {length}, but dynamic_shapes and the other lengths require {required}."
                )
        for guard in self._guards:
            if guard.free_symbols <= symbols.keys() and not guard.subs(symbols):
                legend = dict.fromkeys(f"{what} is {expression} = {length}" for what, expression, length in lengths)
                raise InvalidArgumentError(
                    f"The model was converted for lengths that satisfy {guard}. {'. '.join(legend)}. Convert it again "
                    "with example arguments like these."
                )


def without_torch_tensors(args: Any, kwargs: Any) -> tuple[Any, Any, Sequence[None]]:
    """Replace the torch tensors among a call's arguments with NumPy arrays, before a model looks for a cached trace.

    The third result is empty, which tells `Function` that no `input_signature` declares any shapes.
    """
    args, kwargs = pytree.tree_map_only(torch.Tensor, to_numpy, (args, kwargs))
    return args, kwargs, ()


def _expectation(example: Any, placeholder: Any) -> Any:
    """Return what a leaf of the arguments must be, given the value that stood for it during the export."""
    if isinstance(placeholder, torch.Tensor):
        lengths = [length if isinstance(length, int) else length.node.expr for length in placeholder.shape]
        return _ExpectedTensor(numpy_dtype(placeholder.dtype), lengths)
    return _ExpectedInteger(placeholder.node.expr) if isinstance(placeholder, torch.SymInt) else example


def _guards_of(placeholders: list[Any]) -> list[Any]:
    """Return the conditions on the dynamic lengths that the module's Python code relied on, as SymPy expressions."""
    tensor = next((value for value in placeholders if isinstance(value, torch.Tensor)), None)
    environment = None if tensor is None else tensor.fake_mode.shape_env
    return [] if environment is None else [environment.replace(guard.expr) for guard in environment.guards]


def _leaves_of(name: str, given: dict[str, Any], structure: Any, expected: list[Any]) -> list[Any]:
    if name not in given:
        if any(isinstance(item, _ExpectedTensor | _ExpectedInteger) for item in expected):
            raise InvalidTypeError(f"The argument {name} is missing. The model needs it, because the example had it.")
        return expected
    try:
        return list(structure.flatten_up_to(given[name]))
    except ValueError as error:
        raise InvalidArgumentError(f"The argument {name} does not have the example's structure: {error}") from None


def _check_leaf(name: str, value: Any, expected: Any, dynamic_lengths: list[tuple[str, Any, int]]) -> Any:
    """Check one leaf of the argument `name`, append its dynamic lengths to the list, and return the graph's input."""
    is_tensor = isinstance(value, Tensor | np.ndarray | np.generic)
    if isinstance(expected, _ExpectedTensor):
        if not is_tensor:
            raise InvalidTypeError(
                f"The argument {name} is of type {type(value).__name__}. Give a tensor, a NumPy array or a torch "
                "tensor."
            )
        return _check_tensor(name, as_tensor(value), expected, dynamic_lengths)
    if isinstance(expected, _ExpectedInteger):
        if type(value) is not int:
            raise InvalidTypeError(f"The argument {name} is of type {type(value).__name__}. Give an int.")
        dynamic_lengths.append((f"The argument {name}", expected.expression, value))
    elif is_tensor or value != expected:
        raise InvalidArgumentError(
            f"The model was converted with {name}={expected!r}, which is now a constant of its graph. To pass "
            f"{'a tensor' if is_tensor else repr(value)}, convert the module with such an example."
        )
    return value


def _check_tensor(
    name: str, tensor: Tensor, expected: _ExpectedTensor, dynamic_lengths: list[tuple[str, Any, int]]
) -> Tensor:
    if tensor.dtype != expected.dtype:
        raise InvalidArgumentError(
            f"The argument {name} is {tensor.dtype}, but the model was converted for {expected.dtype}. Use astype."
        )
    if tensor.ndim != len(expected.lengths):
        raise InvalidArgumentError(
            f"The argument {name} has the shape {tensor.shape}, but the example had {len(expected.lengths)} axes."
        )
    if UNKNOWN in tensor.shape:
        raise InvalidArgumentError(
            f"A converted model needs every length, but the argument {name} has the shape {tensor.shape}. Remove the "
            "input_signature of the function that calls the model."
        )
    for axis, (length, required) in enumerate(zip(tensor.shape, expected.lengths, strict=True)):
        if getattr(required, "free_symbols", None):
            dynamic_lengths.append((f"The length of axis {axis} of {name}", required, length))
        elif length != required:
            raise InvalidArgumentError(
                f"The argument {name} has the shape {tensor.shape}, but the model was converted for a length of "
                f"{required} along axis {axis}. To allow other lengths, pass dynamic_shapes to convert, with an "
                "example whose length there is at least 2."
            )
    return tensor
