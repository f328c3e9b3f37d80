"""Finds a torch module's weights, and turns them into variables, from the module's own values or from a checkpoint."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.nn.parameter import is_lazy

from eagerly import xp
from eagerly.checkpoints.loading import CheckpointReader, load
from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.operations import FETCH_SHAPE
from eagerly.runtime.scopes import device
from eagerly.tensors.structures import components
from eagerly.tensors.tensor import Tensor
from eagerly.tensors.variable import Variable
from eagerly.torch.arrays import numpy_dtype, to_numpy
from eagerly.torch.hugging_face import compute_buffer, name_translator
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from eagerly_core.files.urls import PathOrUrl
from eagerly_core.ops.specs import Spec

MAX_LISTED_NAMES = 10


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter or a buffer of a module.

    Attributes:
        names: Its names in the module. A tied weight has several.
        spec: Its dtype and shape.
        tensor: The module's torch tensor, which has no values if it is on the `meta` device.
        is_parameter: Whether it is a parameter and not a buffer.
        is_persistent: Whether it belongs to the module's `state_dict`.
    """

    names: list[str]
    spec: Spec
    tensor: Any
    is_parameter: bool
    is_persistent: bool

    @property
    def name(self) -> str:
        """The first of its names."""
        return self.names[0]


def find_weights(module: Any) -> list[Weight]:
    """Return a module's parameters and buffers, in the order of its `state_dict`, with each tied one once."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    tensors = parameters | dict(module.named_buffers(remove_duplicate=False))
    persistent = {name: tensors[name] for name in module.state_dict(keep_vars=True) if name in tensors}
    weights: dict[int, Weight] = {}
    for name, tensor in (persistent | tensors).items():
        if is_lazy(tensor):
            raise FailedPreconditionError(f"{name} has no shape yet. Call the lazy module once before you convert it.")
        spec = Spec(numpy_dtype(tensor.dtype), tuple(tensor.shape))
        computed = compute_buffer(module, name) if tensor.is_meta and name not in persistent else None
        value = tensor if computed is None else computed
        weights.setdefault(id(tensor), Weight([], spec, value, name in parameters, name in persistent))
        weights[id(tensor)].names.append(name)
    return list(weights.values())


def existing_variables(weights: Sequence[Weight], variables: Mapping[str, Variable]) -> dict[Weight, Variable]:
    """Return the variable that the user gave for each weight that has one, after checking that it fits."""
    found = {weight: variables[name] for weight in weights for name in weight.names if name in variables}
    if variables and not found:
        raise InvalidArgumentError(
            f"None of the names in variables is a weight of the module. It has {list_names(list(variables))}, and the "
            f"module has {list_names([weight.name for weight in weights])}."
        )
    for weight, variable in found.items():
        actual = Spec(variable.dtype, variable.shape) if isinstance(variable, Variable) else type(variable).__name__
        if actual != weight.spec:
            raise InvalidArgumentError(f"{weight.name} must be a Variable of {weight.spec}, but it is {actual}.")
    return found


def create_variables(
    module: Any, weights: Sequence[Weight], devices: Mapping[str, str], checkpoint: PathOrUrl | None
) -> dict[Weight, Variable]:
    """Create each weight's variable on its device, and wait until all of them exist.

    Args:
        module: The module.
        weights: Those of its weights that need variables.
        devices: The device for each weight's first name.
        checkpoint: The checkpoint from which each device's task reads the values, or None to send the module's own.
    """
    stored = {} if checkpoint is None else _stored_names(weights, CheckpointReader(checkpoint), module)
    _check_sources(weights, stored, checkpoint)
    stored_devices = {name: devices[weight.name] for weight, name in stored.items()}
    loaded = {} if checkpoint is None else load(checkpoint, names=stored_devices, devices=stored_devices)
    variables = {}
    for weight in weights:
        with device(devices[weight.name]):
            if weight in stored:
                variables[weight] = Variable(xp.astype(loaded.pop(stored[weight]), weight.spec.dtype, copy=False))
            else:
                variables[weight] = Variable(to_numpy(weight.tensor))
    # Fetching a shape moves no data. It reports a failure, such as a worker's memory limit, now and not in a later
    # call.
    shapes = [dispatch(FETCH_SHAPE, part) for variable in variables.values() for part in components(variable.read())]
    for shape in shapes:
        Tensor(shape).numpy()
    return variables


def list_names(names: Sequence[str]) -> str:
    """Join the first few names for a message, and count the others."""
    further = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + (f" and {further} more" if further > 0 else "")


def _stored_names(weights: Sequence[Weight], reader: CheckpointReader, module: Any) -> dict[Weight, str]:
    """Return the name in the checkpoint of each weight that it holds, after checking the shapes."""
    by_name, translate = {name: weight for weight in weights for name in weight.names}, name_translator(module)
    stored: dict[Weight, str] = {}
    for stored_name in reader.names():
        weight = next(filter(None, map(by_name.get, translate(stored_name))), None)
        if weight is not None and (weight not in stored or stored_name == weight.name):
            stored[weight] = stored_name
    for weight, name in stored.items():
        if reader.shape(name) != weight.spec.shape:
            raise InvalidArgumentError(
                f"{weight.name} has the shape {weight.spec.shape} in the module, but {reader.shape(name)} in the "
                "checkpoint. Build the module with the configuration that the checkpoint was made with."
            )
    if weights and not stored:
        raise NotFoundError(
            f"The checkpoint has none of the module's weights. It has {list_names(reader.names())}, and the module has "
            f"{list_names([weight.name for weight in weights])}."
        )
    return stored


def _check_sources(weights: Sequence[Weight], stored: Mapping[Weight, str], checkpoint: PathOrUrl | None) -> None:
    """Raise if some weight has no value anywhere. Warn if the checkpoint lacks one whose value the module has."""
    unstored = [weight for weight in weights if weight not in stored]
    if names := [weight.name for weight in unstored if weight.tensor.is_meta]:
        if checkpoint is None:
            raise FailedPreconditionError(
                f"These weights are on torch's meta device, so they have no values: {list_names(names)}. Pass the URL "
                "of their file as checkpoint."
            )
        raise NotFoundError(
            f"The checkpoint lacks these weights, which are on torch's meta device: {list_names(names)}. Create their "
            "submodules on the CPU, or remove those submodules."
        )
    if checkpoint is not None and (names := [weight.name for weight in unstored if weight.is_persistent]):
        message = f"The checkpoint lacks these weights, so they keep the module's values: {list_names(names)}."
        warnings.warn(message, RuntimeWarning, stacklevel=4)
