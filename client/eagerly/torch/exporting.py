"""Exports a torch module, decomposes it into the operators of our table, and translates the resulting graph."""

import copy
import dataclasses
import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from eagerly.functions.tracing import trace
from eagerly.runtime.handles import meta_of
from eagerly.runtime.state import CURRENT
from eagerly.tensors.structures import flatten
from eagerly.tensors.tensor import Tensor
from eagerly.torch.arguments import ArgumentChecker
from eagerly.torch.arrays import numpy_dtype, to_torch
from eagerly.torch.hugging_face import configurations_with_a_cache
from eagerly.torch.operators.table import OPERATORS
from eagerly.torch.program import AtenProgram
from eagerly.torch.translating import translate
from eagerly.torch.weights import Weight
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.specs import Spec

_ADVICE = {
    "Cache'>": "A key-value cache cannot be exported, so pass use_cache=False.",
    "BatchEncoding'>": "Pass a tokenizer's output as example_kwargs, and call the model with model(**inputs).",
}
"""What to tell the user when torch's error message contains each key."""


class Export(NamedTuple):
    """An exported module.

    Attributes:
        program: The graph. Its inputs are the weights and constants, and then the leaves of the arguments. Its outputs
            are the new values of the updated inputs, and then the leaves of the result.
        weights: The weight for each input that is one.
        constants: The torch tensor for each input that the module's code created or holds as a plain attribute.
        updated_inputs: The inputs that are weights which the module changes, such as running statistics.
        arguments: What the graph requires of its arguments.
        result_structure: torch's description of the containers in the module's result.
    """

    program: AtenProgram
    weights: dict[str, Weight]
    constants: dict[str, Any]
    updated_inputs: list[str]
    arguments: ArgumentChecker
    result_structure: Any


def export(
    module: Any, weights: Sequence[Weight], args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> Export:
    """Export a module for these example arguments.

    Raises:
        InvalidArgumentError: torch cannot export the module.
        UnimplementedError: The graph has operators that eagerly lacks, or uses one in a way that eagerly cannot run.
    """
    _check_examples(module, args, kwargs)
    with torch.inference_mode(False):
        args, kwargs = pytree.tree_map(_example_tensor, (tuple(args), dict(kwargs)))
    try:
        with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch warns about its own code.
            warnings.filterwarnings("ignore", r"The tensor attributes \S*_flat_weights", UserWarning)
            exported = torch.export.export(
                _exportable(module), args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
            )
            arguments = ArgumentChecker(module, args, kwargs, exported)
            _detach_inputs_of_no_grad_blocks(exported.graph_module)
            exported = exported.run_decompositions(_decompositions())
    except Exception as error:
        reraise_if_from_signal_handler(error)
        hint = "".join(f" {advice}" for symptom, advice in _ADVICE.items() if symptom in str(error))
        raise InvalidArgumentError(f"torch.export cannot export the {type(module).__name__}.{hint}\n{error}") from error
    by_name = {name: weight for weight in weights for name in weight.names}
    targets = {spec.arg.name: spec.target for spec in exported.graph_signature.input_specs if spec.target}
    weight_inputs = {name: by_name[target] for name, target in targets.items() if target in by_name}
    constants = {name: exported.constants[target] for name, target in targets.items() if target not in by_name}
    input_names = {target: name for name, target in targets.items()}
    # The outputs that are left out are the new values of arguments that the module changed in place.
    specs = list(enumerate(exported.graph_signature.output_specs))
    updates = {position: input_names[spec.target] for position, spec in specs if spec.target in by_name}
    results = [position for position, spec in specs if spec.kind.name == "USER_OUTPUT"]
    program = translate(exported.graph_module, [*updates, *results])
    # The leading inputs may be tokens, which only order side effects such as torch's check for a singular matrix.
    tokens = len(exported.graph_signature.input_tokens)
    program = dataclasses.replace(program, inputs=program.inputs[tokens:])
    _check_lowerings(program, [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")[tokens:]])
    return Export(program, weight_inputs, constants, list(updates.values()), arguments, exported.call_spec.out_spec)


def _check_examples(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise InvalidTypeError unless the module's `forward` can be called with the example arguments."""
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidTypeError(
            f"The example arguments do not fit {type(module).__name__}.forward: {error}. Call convert(module, (x,), "
            "devices), where x is an input like those that the model will get."
        ) from None


def _exportable(module: Any) -> Any:
    """Return the module itself if torch can export it as it is, and otherwise an adjusted copy that shares its weights.

    Exporting needs no values, but it refuses to combine tensors of different devices, and a module's code may take
    other paths on the `meta` device. So in the copy, CPU tensors stand in for those on that device. They also stand in
    for weights that were created under `torch.inference_mode`, which torch cannot export.
    """
    tensors = [*module.parameters(), *module.buffers()]
    stand_ins = {id(tensor): _stand_in(tensor) for tensor in tensors if tensor.is_meta or tensor.is_inference()}
    if not (stand_ins or configurations_with_a_cache(module)):
        return module
    # `deepcopy` takes each object in its memo as already copied, which keeps weights tied and copies no values.
    adjusted = copy.deepcopy(module, {id(tensor): tensor for tensor in tensors} | stand_ins)
    for configuration in configurations_with_a_cache(adjusted):
        configuration.use_cache = False
    return adjusted


def _stand_in(tensor: Any) -> Any:
    """Return a CPU tensor with a weight's dtype and shape. A parameter's elements all share one place in memory."""
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(torch.zeros((), dtype=tensor.dtype).expand(tensor.shape), tensor.requires_grad)
    return torch.empty_like(tensor, device="cpu")  # A module may write to a buffer, which an expanded tensor forbids.


def _check_lowerings(program: AtenProgram, placeholders: list[Any]) -> None:
    """Trace a program for its example shapes, and discard the trace.

    A lowering, which is the function that implements an ATen operator with our ops, may support only some arguments.
    Tracing raises its error now, before any weight is sent, and not in the model's first call.
    """
    arrays: list[Any] = []
    structure = flatten(((list(map(_example_input, placeholders)),), {}), arrays)
    metas = [meta_of(Spec(array.dtype, array.shape), None) for array in arrays]
    trace(program.run, None, structure, metas, CURRENT.get().without_custom_device)


def _example_input(placeholder: Any) -> Any:
    """Return an array that uses no memory, or a constant, for the value that stood for an input during the export."""
    if isinstance(placeholder, torch.Tensor):
        return np.broadcast_to(
            np.empty((), numpy_dtype(placeholder.dtype)), list(map(_example_input, placeholder.shape))
        )
    return placeholder.node.hint if isinstance(placeholder, torch.SymInt) else placeholder


def _example_tensor(value: Any) -> Any:
    """Return a new CPU tensor for an example array, and any other value unchanged.

    torch would take one tensor that is passed twice for one input, and would rely on an example's strides.
    """
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return to_torch(np.asarray(value.numpy() if isinstance(value, Tensor) else value))
    if isinstance(value, torch.Tensor):
        return torch.zeros(value.shape, dtype=value.dtype)
    return value


def _detach_inputs_of_no_grad_blocks(graph_module: Any) -> None:
    """Make each `torch.no_grad()` block read detached values, because decomposing inlines it and forgets its mode."""
    for owner in graph_module.modules():
        for node in owner.graph.nodes:
            if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
                block = getattr(owner, node.args[1].target)
                for placeholder in block.graph.find_nodes(op="placeholder"):
                    if isinstance(placeholder.meta.get("val"), torch.Tensor):
                        _detach_for_readers(placeholder)
                block.recompile()


def _detach_for_readers(node: Any) -> None:
    """Detach a value for each of its users, except one that changes it in place, which keeps its gradient."""
    for user in list(node.users):
        schema = getattr(user.target, "_schema", None)
        if not (schema and schema.is_mutable and user.args[0] is node):
            with node.graph.inserting_before(user):
                detached = node.graph.call_function(torch.ops.aten.detach.default, (node,))
            detached.meta.update(user.meta | {"val": node.meta["val"]})
            user.replace_input_with(node, detached)


def _decompositions() -> Any:
    """Return torch's decompositions into the core ATen operators, without those of the operators in our table."""
    table = torch.export.default_decompositions()
    for name in OPERATORS:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if operator is not None and operator in table:
            del table[operator]
    return table
