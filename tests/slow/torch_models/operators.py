"""Compares ATen operators in a converted model with torch, for values, dtypes, shapes and gradients.

Exporting a module takes far longer than running it, so one module calls several operators on all of their samples.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import eagerly as eg
from eagerly import xp

OPERATORS_IN_A_MODULE = 16
TOLERANCES = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": 2e-5,
    "complex64": 2e-5,
    "float16": 4e-3,
    "bfloat16": 3e-2,
}

_generator = torch.Generator().manual_seed(0)


class Sample(NamedTuple):
    """The arguments of one call of an operator."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_gradient: bool = True

    def without_gradient(self):
        """Return the sample for a check of values alone, because torch has no gradient for it."""
        return self._replace(has_gradient=False)


def sample(*args, **kwargs):
    return Sample(args, kwargs)


def floats(*shape, low=-2.0, high=2.0, dtype=torch.float64):
    return (torch.rand(shape, generator=_generator, dtype=torch.float64) * (high - low) + low).to(dtype)


def integers(*shape, low=-5, high=6, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=_generator).to(dtype)


def booleans(*shape):
    return integers(*shape, low=0, high=2, dtype=torch.bool)


def in_groups(samples):
    """Parametrise a test with parts of a dict from operator name to samples. The test calls `check_operators`."""
    names = list(samples)
    groups = [names[start : start + OPERATORS_IN_A_MODULE] for start in range(0, len(names), OPERATORS_IN_A_MODULE)]
    parts = [pytest.param({name: samples[name] for name in group}, id=f"{group[0]}-{group[-1]}") for group in groups]
    return pytest.mark.parametrize("samples", parts)


def check_operators(samples, clusters):
    """Assert that each operator gives torch's results and gradients for its samples, on each of the clusters."""
    calls = [(name, number, each) for name in samples for number, each in enumerate(samples[name])]
    module = _Calls(calls)
    inputs = [[leaf.clone() for leaf in _tensors_in(each)] for _, _, each in calls]
    expected = _results_in_torch(module, inputs, [each.has_gradient for _, _, each in calls])
    model = None
    for backend, cluster in clusters.items():
        with eg.connect(cluster):
            model = model or eg.torch.convert(module, (inputs,), devices="/job:worker/task:0")
            actual = _results_in_eagerly(model, inputs, expected)
            for (name, number, _), ours, theirs in zip(calls, actual, expected, strict=True):
                for kind, found, wanted in zip(("result", "gradient"), ours, theirs, strict=True):
                    for position, pair in enumerate(zip(found, wanted, strict=True)):
                        assert_same(*pair, f"{name}, sample {number}, {kind} {position}, on {backend}")


def assert_same(tensor, expected, label=""):
    """Assert that one of our tensors has the dtype, the shape and nearly the values of torch's. None means zeros."""
    if expected is None:
        return
    dtype, wanted = str(expected.dtype).removeprefix("torch."), _as_array(expected)
    actual = np.zeros_like(wanted) if tensor is None else tensor.numpy(timeout=60)
    assert tensor is None or (actual.dtype.name, actual.shape) == (dtype, wanted.shape), label
    tolerance = TOLERANCES.get(dtype, 0)
    np.testing.assert_allclose(actual.astype(wanted.dtype), wanted, tolerance, tolerance, err_msg=label)


class _Calls(torch.nn.Module):
    """Calls operators. Its argument has a list of tensors for each call, and its result has a list for each too."""

    def __init__(self, calls):
        super().__init__()
        self.calls = [(name, lambda each=each: each) for name, _, each in calls]  # Export would lift bare tensors.

    def forward(self, inputs):
        results = []
        for (name, get_sample), tensors in zip(self.calls, inputs, strict=True):
            packet, _, overload = name.partition(".")
            remaining = iter(tensors)
            args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _, rest=remaining: next(rest), get_sample()[:2])
            results.append(
                _tensors_in(getattr(getattr(torch.ops.aten, packet), overload or "default")(*args, **kwargs))
            )
        return results


def _results_in_torch(module, inputs, have_gradients):
    """Return the results of each call, and the gradient for each of its inputs, or None where torch has none."""
    leaves = [
        [tensor.clone().requires_grad_(has_gradient and tensor.is_floating_point()) for tensor in tensors]
        for tensors, has_gradient in zip(inputs, have_gradients, strict=True)
    ]
    results = module(leaves)
    targets = [result for result in itertools.chain(*results) if result.requires_grad]
    torch.autograd.backward(targets, list(map(_cotangent, targets)))
    return [(outputs, [leaf.grad for leaf in tensors]) for outputs, tensors in zip(results, leaves, strict=True)]


def _results_in_eagerly(model, inputs, expected):
    tensors = [[xp.from_dlpack(tensor, copy=True) for tensor in call] for call in inputs]
    sources = [
        [None if gradient is None else tensor for tensor, gradient in zip(call, gradients, strict=True)]
        for call, (_, gradients) in zip(tensors, expected, strict=True)
    ]
    watched = [tensor for tensor in itertools.chain(*sources) if tensor is not None]
    with eg.GradientTape() as tape:
        tape.watch(watched)
        taped = model(tensors)
    pairs = zip(itertools.chain(*taped), itertools.chain(*(results for results, _ in expected)), strict=True)
    targets = [(ours, xp.from_dlpack(_cotangent(theirs), copy=True)) for ours, theirs in pairs if theirs.requires_grad]
    found = iter(
        tape.gradient([ours for ours, _ in targets], watched, [seed for _, seed in targets]) if targets else []
    )
    gradients = [[None if tensor is None else next(found) for tensor in call] for call in sources]
    return list(zip(model(tensors), gradients, strict=True))


def _cotangent(result):
    """Return unequal weights for the elements of a result, so that a gradient in the wrong place is noticed."""
    return torch.cos(torch.arange(result.numel(), dtype=torch.float64)).reshape(result.shape).to(result.dtype)


def _tensors_in(value):
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _as_array(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    return (plain.float() if plain.dtype is torch.bfloat16 else plain).numpy()
