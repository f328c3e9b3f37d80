"""Prepares a module that is on torch's `meta` device for export.

A tensor on that device has a shape but no values. Exporting needs no values either, but it refuses to combine tensors
of different devices, and a module's code may take other paths on the `meta` device. So a copy of the module is
exported, in which each such tensor is replaced by a CPU tensor that uses almost no memory.

A checkpoint holds no non-persistent buffers, such as a table of positions, because a module's constructor computes
them. On the `meta` device, that computation gave no values. A Hugging Face model can repeat it, in its `_init_weights`.
"""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from eagerly.torch.weights import Weight


def exportable_copy(module: Any, weights: Sequence[Weight]) -> Any:
    """Return the module itself, or if it has weights on the `meta` device, a copy in which they are CPU tensors."""
    if not any(weight.tensor.is_meta for weight in weights):
        return module
    # `deepcopy` takes each object in its memo as already copied, which keeps ties, and shares the other weights.
    return copy.deepcopy(module, {id(weight.tensor): _stand_in(weight) for weight in weights})


def with_computed_value(module: Any, weight: Weight) -> Weight:
    """Return a non-persistent buffer with its values, if it lacks them and the module can compute them."""
    if weight.is_persistent or not weight.tensor.is_meta:
        return weight
    *path, attribute = weight.name.split(".")
    enclosing = [module.get_submodule(".".join(path[:length])) for length in range(len(path), -1, -1)]
    model = next((candidate for candidate in enclosing if hasattr(candidate, "_init_weights")), None)
    if model is None:
        return weight
    # `_init_weights` ignores a buffer that it does not know. Two different initial values show whether it did.
    results = []
    for initial in (0, 1):
        buffer = torch.full_like(weight.tensor, initial, device="cpu")
        owner = copy.deepcopy(enclosing[0], {id(weight.tensor): buffer})
        with torch.no_grad():
            model._init_weights(owner)
        results.append(getattr(owner, attribute))
    return dataclasses.replace(weight, tensor=results[0]) if torch.equal(*results) else weight


def _stand_in(weight: Weight) -> Any:
    tensor = weight.tensor
    if not tensor.is_meta:
        return tensor
    if weight.is_parameter:
        return torch.nn.Parameter(torch.zeros((), dtype=tensor.dtype).expand(tensor.shape), tensor.requires_grad)
    return torch.empty_like(tensor, device="cpu")  # A module may write to a buffer, which an expanded tensor forbids.
