"""The table of operators is complete, and each of its entries is tested."""

import importlib
import pkgutil
import re
from pathlib import Path

import torch

import eagerly as eg
from eagerly.torch.operators.table import OPERATORS
from tests.slow.torch_models.operators import assert_same

WITHOUT_SAMPLES = r"""
    (bernoulli|empty|exponential|multinomial|native_dropout|normal|rand|resize_|uniform).*  # The values are arbitrary.
    | _?linalg_.*  # The samples of the public functions of torch.linalg reach these.
    | _embedding_bag.*  # Only the first result is defined.
    | cond | while_loop | detach | item | _local_scalar_dense | lift_fresh_copy | sym_.*  # These need a module.
"""


def core_operators():
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        packet, _, overload = name.partition(".")
        if (
            namespace == "aten"
            and torch.Tag.core in getattr(getattr(torch.ops.aten, packet), overload or "default").tags
        ):
            yield name


def test_every_core_operator_has_a_lowering():
    # Exporting replaces an overload that writes to `out` with the one that returns its result.
    assert {name.removesuffix(".out") for name in core_operators()} - OPERATORS.keys() == set()


def test_every_lowering_has_samples_or_a_test_of_its_own():
    names = [module.name for module in pkgutil.iter_modules([Path(__file__).parent]) if "operators" in module.name]
    modules = [importlib.import_module(f"{__package__}.{name}") for name in names]
    sampled = {name for module in modules for name in getattr(module, "SAMPLES", {})}
    untested = {name for name in OPERATORS.keys() - sampled if not re.fullmatch(WITHOUT_SAMPLES, name, re.VERBOSE)}
    assert untested == set()


class Introspects(torch.nn.Module):
    def forward(self, x):
        aten = torch.ops.aten
        numbers = [aten.sym_numel(x), aten.sym_size(x, 0), aten.sym_stride(x, 0), aten.sym_storage_offset(x)]
        return [*numbers, torch.tensor([1.0, 2.0]), torch.atan2(x, x + 1, out=torch.empty_like(x))]


def test_lengths_constants_and_out_arguments():
    dynamic = [[torch.export.Dim.DYNAMIC] * 2]
    model = eg.torch.convert(Introspects(), (torch.ones(2, 3),), dynamic_shapes=dynamic)
    *numbers, constant, angles = model(torch.ones(4, 5))
    assert (numbers, constant.tolist()) == ([20, 4, 5, 0], [1, 2])
    assert_same(angles, torch.full((4, 5), 0.5).atan())
