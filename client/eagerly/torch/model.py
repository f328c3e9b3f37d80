"""`ConvertedModel`, the traced function that `convert` returns, and the description of its stages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from torch.utils import _pytree as pytree

from eagerly.functions.explaining import Explanation, Transfer
from eagerly.functions.function import Function, trace_for_each_shape
from eagerly.gradients.tape import stop_gradient
from eagerly.runtime.scopes import device
from eagerly.tensors.tensor import Tensor
from eagerly.tensors.variable import Variable
from eagerly.torch.arguments import without_torch_tensors
from eagerly.torch.arrays import to_torch
from eagerly.torch.exporting import Export
from eagerly.torch.stages import outermost_submodules
from eagerly.torch.weights import Weight, list_names

_HELP = """The torch module {name}, converted into a traced function. Its arguments are: {arguments}.

It takes eagerly's tensors, NumPy arrays and torch tensors, and returns eagerly's tensors without waiting for them.
See `help(eagerly.torch.ConvertedModel)` for `variables`, `trainable_variables`, `state_dict` and `explain`.
"""

_REPLACEMENTS = {
    **dict.fromkeys(["eval", "train"], "Set the module's mode, and convert it again with variables=model.variables."),
    **dict.fromkeys(["to", "cpu", "cuda"], "Pass devices to convert."),
    **dict.fromkeys(["parameters", "named_parameters"], "Use trainable_variables."),
    "load_state_dict": "Assign to the variables, or use eagerly.restore(url, model.variables).",
    "generate": "Call the model in a loop, with the whole sequence for each token.",
}


class ModelStage(NamedTuple):
    """The part of a converted model that is on one device.

    Attributes:
        device: The device's full name.
        submodules: The names of the outermost submodules whose weights are all on this device. The whole module is "".
        weight_bytes: The size of those weights.
    """

    device: str
    submodules: list[str]
    weight_bytes: int


@dataclass(frozen=True, repr=False)
class ModelExplanation:
    """A description of one call of a converted model. Print it to see the stages and the bytes that cross.

    Attributes:
        stages: A `ModelStage` for each device that holds weights.
        ops: The `Explanation` that any traced function gives, which lists the ops of each task.
    """

    stages: list[ModelStage]
    ops: Explanation

    @property
    def tasks(self) -> list[str]:
        """The names of the tasks that take part in the call."""
        return self.ops.tasks

    @property
    def transfers(self) -> list[Transfer]:
        """The values that cross between tasks in each call, apart from the arguments."""
        return self.ops.transfers

    @property
    def dot(self) -> str:
        """The graph of ops in Graphviz's DOT language."""
        return self.ops.dot

    def __repr__(self) -> str:
        lines = []
        for number, stage in enumerate(self.stages):
            lines.append(f"stage {number} on {stage.device}: {stage.weight_bytes:,} bytes of weights")
            lines.append(f"  {list_names(stage.submodules) or 'the whole module'}")
        crossing = Counter[tuple[str, str]]()
        for transfer in self.transfers:
            crossing[transfer.source, transfer.target] += transfer.bytes
        lines += [f"{source} sends {count:,} bytes to {target}" for (source, target), count in crossing.items()]
        return "\n".join([*lines, f"{crossing.total():,} bytes cross between tasks in each call"])


class ConvertedModel(Function[..., Any]):
    """A torch module as a traced function, whose weights are variables on tasks. `convert` creates it.

    Call it as you would call the module. It takes eagerly's tensors, NumPy arrays and torch tensors, and returns
    eagerly's tensors, in the structure that the module returns, without waiting for their values.

    Args:
        name: The name of the module's class.
        export: The module's exported graph.
        variables: The variable of each weight that has one.
        constants: The tensor for each other input of the graph that is not an argument.
        step_devices: The device of each step of the graph.

    Attributes:
        variables: The parameters and buffers, by their names in the module's `state_dict`. A tied weight is one
            variable under several names. A non-persistent buffer is included only if the model updates it.
        trainable_variables: The parameters that require gradients, with each tied weight once. Pass this to an
            optimiser and to `GradientTape.gradient`.
    """

    def __init__(
        self,
        name: str,
        export: Export,
        variables: Mapping[Weight, Variable],
        constants: Mapping[str, Tensor],
        step_devices: Mapping[str, str],
    ) -> None:
        self.variables = {name: variable for weight, variable in variables.items() for name in weight.names}
        self.trainable_variables = {
            weight.name: variable for weight, variable in variables.items() if weight.tensor.requires_grad
        }
        self._state_names = [weight.names for weight in variables if weight.is_persistent]
        self._stages = _stages_of(variables)
        # A `Weight` holds the module's tensor, so the model keeps none, and the user can free the module.
        inputs = {name: variables[weight] for name, weight in export.weights.items() if weight in variables}
        captured, program, arguments = {**inputs, **constants}, export.program, export.arguments
        updated, result_structure = [inputs[name] for name in export.updated_inputs], export.result_structure

        def forward(*args: Any, **kwargs: Any) -> Any:
            values = {name: value.read() if isinstance(value, Variable) else value for name, value in captured.items()}
            leading = [values[name] for name in program.inputs[: len(values)]]
            outputs = program.run([*leading, *arguments.inputs_for(args, kwargs)], step_devices)
            for variable, value in zip(updated, outputs, strict=False):
                with device(str(variable.device)):
                    variable.assign(stop_gradient(value))
            return pytree.tree_unflatten(outputs[len(updated) :], result_structure)

        forward.__name__ = forward.__qualname__ = name
        forward.__doc__ = _HELP.format(name=name, arguments=", ".join(arguments.names) or "none")
        super().__init__(forward)
        trace_for_each_shape(self, without_torch_tensors)

    def __repr__(self) -> str:
        stages = [f"{stage.weight_bytes:,} bytes on {stage.device}" for stage in self._stages]
        return f"<ConvertedModel {self._fn.__name__}: {', '.join(stages) or 'no weights'}>"

    def __getattr__(self, name: str) -> NoReturn:
        """Raise AttributeError, and name the replacement if the attribute is a common one of torch modules."""
        raise AttributeError(f"A ConvertedModel has no attribute {name!r}. {_REPLACEMENTS.get(name, '')}".rstrip())

    def state_dict(self) -> dict[str, Any]:
        """Fetch the current weights, and wait for them.

        Returns:
            A torch tensor on the CPU for each name, which the module's `load_state_dict` accepts. The names of a tied
            weight share one tensor.
        """
        snapshots = [self.variables[names[0]].read() for names in self._state_names]
        tensors = [to_torch(snapshots.pop(0).numpy()) for _ in self._state_names]
        return {name: tensor for names, tensor in zip(self._state_names, tensors, strict=True) for name in names}

    def explain(self, *args: Any, **kwargs: Any) -> ModelExplanation:  # type: ignore[override]
        """Describe the stages, and the bytes that would cross between tasks in a call with these arguments.

        Args:
            *args: The positional arguments of the call.
            **kwargs: The keyword arguments of the call.

        Returns:
            A `ModelExplanation`. Print it, or read its `stages`, `transfers` and `ops` attributes.
        """
        return ModelExplanation(self._stages, super().explain(*args, **kwargs))


def _stages_of(variables: Mapping[Weight, Variable]) -> list[ModelStage]:
    devices = {weight.name: str(variable.device) for weight, variable in variables.items()}
    sizes = Counter[str]()
    for weight in variables:
        sizes[devices[weight.name]] += weight.spec.size_bytes
    return [ModelStage(name, outermost_submodules(devices, name), size_bytes) for name, size_bytes in sizes.items()]
