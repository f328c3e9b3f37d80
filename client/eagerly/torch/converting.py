"""`convert`, which turns a torch module into a traced function whose weights are variables on tasks.

It exports the module (`exporting.py`), assigns weights and steps to devices (`stages.py`), and only then creates the
variables (`weights.py`). So every error that depends only on the module is raised before any weight is sent.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from eagerly import xp
from eagerly.runtime.state import CURRENT
from eagerly.tensors.tensor import Tensor
from eagerly.tensors.variable import Variable
from eagerly.torch import stages
from eagerly.torch.arrays import to_numpy
from eagerly.torch.exporting import Export, export
from eagerly.torch.model import ConvertedModel
from eagerly.torch.weights import Weight, create_variables, existing_variables, find_weights, list_names
from eagerly.xp.arguments import optional_device_scope
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError
from eagerly_core.files.urls import PathOrUrl

Devices = str | Sequence[str] | Mapping[str, str] | None


def convert(
    module: Any,
    example_args: Sequence[Any] = (),
    devices: Devices = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    checkpoint: PathOrUrl | None = None,
    variables: Mapping[str, Variable] | None = None,
) -> ConvertedModel:
    """Convert a torch module into a traced function that runs on one or several tasks, which do not need torch.

    The module is exported with `torch.export` in its current mode, so call `module.eval()` first for inference. Its
    weights are sent once, and become variables. The module is not changed, and is not needed afterwards.

    Args:
        module: A `torch.nn.Module`.
        example_args: A tuple of example positional arguments. Their tensors fix the dtypes and shapes that the model
            accepts, and their other values become constants.
        devices: One device, a list of devices, or a dict from submodule name to device. A list divides the model into
            consecutive stages with about equal bytes of weights. In a dict, the innermost name applies, and "" stands
            for the whole module. By default, the model is on the current scope's device, or where `variables` are.
        example_kwargs: Example keyword arguments.
        dynamic_shapes: The lengths that may differ between calls, in the form that `torch.export.export` takes.
        checkpoint: The path or URL of weights in any format that `eagerly.load` reads. Each task then loads its own
            weights, so the module can be on torch's `meta` device.
        variables: The `variables` of another converted model, to share instead of creating new ones. Use this to
            evaluate a model that is being trained.

    Returns:
        A `ConvertedModel`, which takes the module's arguments.

    Raises:
        UnimplementedError: The module uses operators or dtypes that eagerly lacks. The message lists them all.
        InvalidArgumentError: torch cannot export the module, or `devices` does not fit it.
        FailedPreconditionError: A weight is on the `meta` device, and there is no checkpoint. Or a lazy module has
            never been called, or `convert` is called inside a traced function.
        NotFoundError: The checkpoint does not exist, or lacks a weight that is on the `meta` device.

    Example:
        ```python
        import torch
        import eagerly as eg

        module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
        with eg.LocalCluster({"worker": 2}) as cluster, eg.connect(cluster):
            model = eg.torch.convert(module, (torch.ones(8, 4),), devices=["/job:worker/task:0", "/job:worker/task:1"])
            assert model(torch.ones(8, 4)).shape == (8, 2)
        ```
    """
    _check_call(module, example_args, example_kwargs, variables)
    weights = find_weights(module)
    shared = existing_variables(weights, variables or {})
    layout = _resolve_devices(devices, module, weights, shared)
    exported = export(module, weights, example_args, example_kwargs or {}, dynamic_shapes)
    updated = [exported.weights[name] for name in exported.updated_inputs]
    stateful = [weight for weight in weights if weight.is_persistent or weight in updated]
    constants = _create_constants(exported, stateful)
    placement = _place(exported, stateful, layout)
    missing = [weight for weight in stateful if weight not in shared]
    created = create_variables(module, missing, placement.weights, checkpoint)
    ordered = {weight: shared[weight] if weight in shared else created[weight] for weight in stateful}
    return ConvertedModel(type(module).__name__, exported, ordered, constants, placement.steps)


def _check_call(module: Any, example_args: Any, example_kwargs: Any, variables: Any) -> None:
    """Refuse arguments of the wrong type, and a call of `convert` while a function is being traced."""
    if CURRENT.get().trace is not None:
        raise FailedPreconditionError(
            "convert cannot run inside a traced function. Convert the module outside, and call the model inside."
        )
    if isinstance(module, type):
        raise InvalidTypeError(f"convert takes a torch.nn.Module, not the class {module.__name__}. Give an instance.")
    if not isinstance(module, torch.nn.Module):
        raise InvalidTypeError(f"convert takes a torch.nn.Module, not a {type(module).__name__}.")
    if not isinstance(example_args, tuple | list):
        raise InvalidTypeError(
            f"example_args is a {type(example_args).__name__}. Give a tuple, such as (x,), and pass keyword arguments "
            "as example_kwargs."
        )
    if not isinstance(example_kwargs, Mapping | None):
        raise InvalidTypeError(f"example_kwargs is a {type(example_kwargs).__name__}. Give a dict from name to value.")
    if not isinstance(variables, Mapping | None):
        raise InvalidTypeError(f"variables is a {type(variables).__name__}. Give a dict, such as model.variables.")


def _resolve_devices(
    devices: Any, module: Any, weights: Sequence[Weight], shared: Mapping[Weight, Variable]
) -> list[str] | dict[str, str]:
    """Check the `devices` argument. Return a list of stages or a dict, with full device names."""
    if isinstance(devices, Mapping | list | tuple) and not devices:
        raise InvalidArgumentError("devices is empty. Give at least one device, such as '/job:worker/task:0'.")
    if isinstance(devices, list | tuple):
        if shared:
            raise InvalidArgumentError("The variables are on their devices already, so devices cannot be a list.")
        return list(map(_full_name, devices))
    if isinstance(devices, Mapping):
        submodules = [name for name, _ in module.named_modules(remove_duplicate=False)]
        stages.check_names(devices, [*submodules, *(name for weight in weights for name in weight.names)])
        named = {name: _full_name(value) for name, value in devices.items()}
    else:
        named = {"": _full_name(next(iter(shared.values())).device if devices is None and shared else devices)}
    return named | {name: str(variable.device) for weight, variable in shared.items() for name in weight.names}


def _full_name(name: Any) -> str:
    """Return the full name of the device that a name selects in the current scope. None selects the scope's device."""
    with optional_device_scope(name):
        return str(xp.zeros(()).device)


def _place(exported: Export, stateful: Sequence[Weight], layout: list[str] | dict[str, str]) -> stages.ModelPlacement:
    inputs = {name: weight for name, weight in exported.weights.items() if weight in stateful}
    if isinstance(layout, dict):
        return stages.place_by_name(exported.program, inputs, stateful, layout)
    return stages.place_in_stages(exported.program, inputs, stateful, layout)


def _create_constants(exported: Export, stateful: Sequence[Weight]) -> dict[str, Tensor]:
    """Return a local tensor for each constant of the graph, including the non-persistent buffers that never change.

    A task gets its copy of a local tensor at the first call that needs it, and again after it has restarted.
    """
    buffers = {name: weight for name, weight in exported.weights.items() if weight not in stateful}
    if names := [weight.name for weight in buffers.values() if weight.tensor.is_meta]:
        raise FailedPreconditionError(
            f"These buffers are on torch's meta device, and no checkpoint holds non-persistent buffers: "
            f"{list_names(names)}. Assign CPU tensors with the right values to them before you convert the module."
        )
    tensors = exported.constants | {name: weight.tensor for name, weight in buffers.items()}
    return {
        name: xp.asarray(to_numpy(tensor), device="/job:localhost/task:0/device:CPU:0")
        for name, tensor in tensors.items()
    }
