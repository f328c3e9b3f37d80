"""Each kernel's attributes, their defaults and its output names agree with TensorFlow's definition of the op."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from tensorflow.python.framework import op_def_registry

from eagerly_server.tensorflow.attributes import attribute
from eagerly_server.tensorflow.kernels.table import TENSORFLOW_OPS

DEFINITIONS = {name: op_def_registry.get(name) for name in TENSORFLOW_OPS}
KNOWN = [(TENSORFLOW_OPS[name], definition) for name, definition in DEFINITIONS.items() if definition is not None]


def test_tensorflow_defines_every_op():
    unknown = [name for name, definition in DEFINITIONS.items() if definition is None]
    # A build of TensorFlow without oneDNN has none of its ops.
    assert [name for name in unknown if DEFINITIONS["_MklMatMul"] or not name.startswith("_Mkl")] == []


def test_every_kernel_is_compared_with_tensorflows():
    modules = [
        importlib.import_module(f"{__package__}.{path.stem}") for path in Path(__file__).parent.glob("test_*.py")
    ]
    compared = {TENSORFLOW_OPS[name].kernel for module in modules for name in getattr(module, "TESTED", [])}
    assert [name for name, op in TENSORFLOW_OPS.items() if op.kernel not in compared] == []


def test_output_names():
    expected = {op.name: tuple(output.name for output in definition.output_arg) for op, definition in KNOWN}
    wrong = [
        (op.name, expected[op.name])
        for op, _ in KNOWN
        if op.outputs != expected[op.name] and (op.outputs or len(expected[op.name]) > 1)
    ]
    assert wrong == []


def test_attribute_defaults():
    wrong = []
    for op, definition in KNOWN:
        attributes = {each.name: each for each in definition.attr}
        for name, parameter in op.keywords.items():
            if name not in attributes:  # Ops may share a kernel, which then needs a default for what some of them lack.
                if parameter.default is parameter.empty and name not in ("environment", "state"):
                    wrong.append((op.name, name, "no such attribute"))
            elif attributes[name].HasField("default_value"):
                expected = attribute({name: attributes[name].default_value.SerializeToString()}, name)
                if not _is_same(parameter.default, expected):
                    wrong.append((op.name, name, parameter.default, expected))
    assert wrong == []


def _is_same(ours, theirs):
    if isinstance(theirs, float):
        return ours == pytest.approx(theirs)
    if isinstance(theirs, list):
        return isinstance(ours, list | tuple) and list(ours) == theirs
    return isinstance(ours, np.dtype) == isinstance(theirs, np.dtype) and ours == theirs
