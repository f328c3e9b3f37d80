"""What `convert` must know about the models of Hugging Face's transformers. Other torch modules are unaffected."""

import copy
import importlib.util
from collections.abc import Callable
from typing import Any

import torch


def name_translator(module: Any) -> Callable[[str], list[str]]:
    """Return a function from a tensor's name in a checkpoint to the names that its weight may have in the module.

    A checkpoint may be of the base model where the module has a head, or the reverse, which adds or removes a prefix.
    Since version 5, transformers also renames the weights of many published checkpoints when it loads them.
    """
    prefix, renamings = getattr(module, "base_model_prefix", ""), []
    if _is_model(module) and importlib.util.find_spec("transformers.conversion_mapping"):
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        renamings = [rule for rule in get_model_conversion_mapping(module) if isinstance(rule, WeightRenaming)]

    def translate(stored_name: str) -> list[str]:
        renamed = stored_name
        for rule in renamings:
            renamed, _ = rule.rename_source_key(renamed)
        names = [renamed, stored_name]
        return [*names, *(f"{prefix}.{name}" for name in names), *(name.removeprefix(f"{prefix}.") for name in names)]

    return translate


def compute_buffer(module: Any, name: str) -> Any:
    """Return the values of a non-persistent buffer that is on the `meta` device, or None if they are not known.

    No checkpoint holds such a buffer, because a module's constructor computes it. On the `meta` device, the
    constructor creates it without values. A Hugging Face model repeats the computation in its `_init_weights`.
    """
    *path, attribute = name.split(".")
    enclosing = [module.get_submodule(".".join(path[:length])) for length in range(len(path), -1, -1)]
    model, buffer_module = next(filter(_is_model, enclosing), None), enclosing[0]
    if model is None:
        return None
    # `_init_weights` ignores a buffer that it does not know. So it runs on zeros and on ones, and equal results
    # show that it wrote the buffer. `deepcopy`'s memo substitutes those CPU tensors for the buffer.
    results, buffer = [], getattr(buffer_module, attribute)
    for initial in (0, 1):
        initialised = copy.deepcopy(buffer_module, {id(buffer): torch.full_like(buffer, initial, device="cpu")})
        with torch.no_grad():
            model._init_weights(initialised)
        results.append(getattr(initialised, attribute))
    return results[0] if torch.equal(*results) else None


def configurations_with_a_cache(module: Any) -> list[Any]:
    """Return the configurations that make a model return its key-value cache. torch cannot export a cache."""
    configurations = [model.config for model in module.modules() if _is_model(model)]
    return [configuration for configuration in configurations if getattr(configuration, "use_cache", False)]


def _is_model(module: Any) -> bool:
    """Return whether a module is a `PreTrainedModel`, without importing transformers."""
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)
