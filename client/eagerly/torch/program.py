"""The form in which a converted model keeps its exported graph, and the interpreter that issues the graph's ops.

`torch.export` gives an FX graph, which refers to the module's weights and to much of torch's compiler. An `AtenProgram`
holds only what is needed to run that graph. Running it inside a trace records eagerly's ops. A dynamic length is a
symbol in the FX graph, but here it is an ordinary integer, on which the graph's arithmetic runs in Python.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import optional_device_scope
from eagerly_core import errors
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.specs import Spec


@dataclass(frozen=True)
class Reference:
    """An argument that stands for one of the program's inputs, or for the result of an earlier step."""

    name: str


class AtenCall(NamedTuple):
    """One node of the exported graph.

    Attributes:
        name: The name by which later steps refer to the result.
        operator: The operator's name, for messages.
        function: The operator's lowering, or a Python function of lengths.
        args: The function's positional arguments, in which a `Reference` may be nested in lists.
        kwargs: The function's keyword arguments.
        submodule: The name of the innermost submodule that called the operator. The root module's name is "".
        expected: The dtype and shape that torch gives the result, with None for a dynamic length. It is a list for
            several results, and None for a result that is not a tensor.
        size_bytes: The size of the result for the example arguments.
    """

    name: str
    operator: str
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    submodule: str
    expected: Spec | list[Spec | None] | None
    size_bytes: int

    @property
    def operands(self) -> list[str]:
        """The names of the values that the step uses."""
        return list(_references([*self.args, *self.kwargs.values()]))


@dataclass(frozen=True)
class AtenProgram:
    """A graph of steps. The branches and loop bodies among a step's arguments are programs too.

    Attributes:
        inputs: The names of the weights and the arguments.
        steps: The steps, in the order in which the module ran them.
        outputs: A `Reference` or a constant for each result.
    """

    inputs: list[str]
    steps: list[AtenCall]
    outputs: list[Any]

    def run(self, inputs: Sequence[Any], devices: Mapping[str, str] | None = None) -> list[Any]:
        """Issue the ops of every step, on the device that `devices` gives for the step's name, and return the outputs.

        A step without a device uses the current device scope.
        """
        values = dict(zip(self.inputs, inputs, strict=True))
        for device, steps in itertools.groupby(self.steps, lambda step: (devices or {}).get(step.name)):
            with optional_device_scope(device):
                for step in steps:
                    values[step.name] = _run_step(step, values)
        return [_resolve(output, values) for output in self.outputs]


def describe_submodule(name: str) -> str:
    """Return the words for a submodule in a message."""
    return name or "the root module"


def _run_step(step: AtenCall, values: dict[str, Any]) -> Any:
    kwargs = {name: _resolve(value, values) for name, value in step.kwargs.items()}
    try:
        return _conform(step.function(*_resolve(step.args, values), **kwargs), step.expected)
    except errors.EagerlyError as error:
        reraise_if_from_signal_handler(error)
        error_class = errors.class_like(error, errors.InternalError)
        raise error_class(f"Cannot run {step.operator} in {describe_submodule(step.submodule)}: {error}") from error


def _resolve(argument: Any, values: dict[str, Any]) -> Any:
    if isinstance(argument, list):
        return [_resolve(item, values) for item in argument]
    return values[argument.name] if isinstance(argument, Reference) else argument


def _references(arguments: list[Any]) -> Iterator[str]:
    for argument in arguments:
        if isinstance(argument, list):
            yield from _references(argument)
        elif isinstance(argument, Reference):
            yield argument.name


def _conform(result: Any, expected: Spec | list[Spec | None] | None) -> Any:
    """Convert a step's results to the dtypes that torch gives them, and check their shapes."""
    if isinstance(expected, list):
        return [_conform(item, spec) for item, spec in zip(result, expected, strict=True)]
    if expected is None or not isinstance(result, Tensor):
        return result
    lengths = zip(result.shape, expected.shape, strict=False)
    if result.ndim != len(expected.shape) or any(None not in pair and pair[0] != pair[1] for pair in lengths):
        raise errors.InternalError(f"its result has the shape {result.shape}, but torch's has {expected.shape}.")
    return result if result.dtype == expected.dtype else xp.astype(result, expected.dtype)
