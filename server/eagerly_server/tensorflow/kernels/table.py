"""The table of the TensorFlow ops that a worker can run, each with its kernel.

A kernel takes the op's inputs by position, with lists of inputs flattened. They are NumPy arrays, which it must not
change, or values such as a `ResourceVariable`. It returns one value, a list or tuple of several, or None.

Its keyword-only parameters name the attributes that it needs, and TensorFlow leaves out an attribute that has its
default, so their defaults must be TensorFlow's. A type is given as a dtype, a string as `str`, a shape as a tuple and
a tensor as an array. Two names are not attributes: `environment` is the `KernelEnvironment`, and `state` is a dict that
lasts between the runs of one node, or of single ops with equal attributes.

A kernel calls `memory.reserve` before it allocates an array that may be much larger than its inputs, which `compute`
does by itself. It may then be stopped and run again, so it must have changed nothing by then. A ValueError, TypeError
or IndexError becomes TensorFlow's InvalidArgumentError.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from eagerly_core.files.urls import Roots
from eagerly_core.ops.op import Kernel
from eagerly_core.ops.specs import Operand, describe
from eagerly_core.ops.table import OPS
from eagerly_server.backends.base import Backend
from eagerly_server.tensorflow.memory import reserve_bytes
from eagerly_server.tensorflow.variables import ResourceVariable

K = TypeVar("K", bound=Kernel)

MAX_BOUND_KERNELS = 4096


@dataclass(frozen=True)
class KernelEnvironment:
    """What a kernel may use of its context.

    Attributes:
        data_roots: The locations that checkpoint ops may read and write.
        shared_variables: The context's variables that have a `shared_name`, by container and name.
    """

    data_roots: Roots
    shared_variables: dict[tuple[str, str], ResourceVariable] = field(default_factory=dict)


@dataclass(frozen=True)
class TensorFlowOp:
    """One row of the table.

    Attributes:
        name: TensorFlow's name of the op.
        kernel: The function that computes it.
        outputs: The names of the op's output arguments, if it has several. A function's nodes refer to them by name.
        is_cheap: Whether the kernel is quick however large its inputs are, as one that returns a view is.
        is_blocking: Whether the kernel reads or writes files, so that it never runs on the I/O thread.
    """

    name: str
    kernel: Kernel
    outputs: tuple[str, ...]
    is_cheap: bool
    is_blocking: bool

    @functools.cached_property
    def keywords(self) -> dict[str, inspect.Parameter]:
        """The kernel's keyword-only parameters."""
        parameters = inspect.signature(self.kernel).parameters.values()
        return {parameter.name: parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


TENSORFLOW_OPS: dict[str, TensorFlowOp] = {}


def implements(*names: str, outputs: str = "", is_cheap: bool = False, is_blocking: bool = False) -> Callable[[K], K]:
    """Return a decorator that enters a kernel in the table for the named ops. Spaces separate the `outputs`."""

    def enter(kernel: K) -> K:
        for name in names:
            if name in TENSORFLOW_OPS:
                raise ValueError(f"The op {name} has a kernel already.")
            TENSORFLOW_OPS[name] = TensorFlowOp(name, kernel, tuple(outputs.split()), is_cheap, is_blocking)
        return kernel

    return enter


def compute(name: str, /, *operands: Any, **attributes: Any) -> Any:
    """Run an op of eagerly's own op table on numeric arrays, after checking its shapes and reserving its result."""
    kernel, size_bytes = _bind(name, tuple(map(describe, operands)), tuple(attributes.items()))
    if not OPS[name].is_view:
        reserve_bytes(size_bytes)
    result = kernel(*operands)
    return np.asarray(result) if isinstance(result, np.generic) else result


@functools.lru_cache(MAX_BOUND_KERNELS)
def _bind(name: str, operands: tuple[Operand, ...], attributes: tuple[tuple[str, Any], ...]) -> tuple[Kernel, int]:
    """Return an op's kernel for these operands, with the size of its results in bytes."""
    op = OPS[name]
    options = dict(attributes)
    result = op.infer(operands, options)
    kernel = Backend().kernel(op, options, device="", widens=op.widens(operands))
    return kernel, result.size_bytes
