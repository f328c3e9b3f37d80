"""Decorators for kernels that are written as NumPy formulas, because eagerly's own op table has no such op.

`reserve` allocates nothing. It checks that an array would fit in the worker's memory limit.
"""

import functools
from typing import Any

import numpy as np

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.op import Kernel
from eagerly_core.ops.specs import FLOAT32, Array, is_half
from eagerly_server.tensorflow.memory import reserve


def widening(formula: Kernel) -> Kernel:
    """Make a formula compute on half-precision inputs in float32, and round its results to the first input's dtype."""

    @functools.wraps(formula)
    def kernel(*inputs: Array, **attributes: Any) -> Any:
        dtype = inputs[0].dtype
        if dtype.itemsize != 2 or not is_half(dtype):
            return formula(*inputs, **attributes)
        result = formula(*(x.astype(FLOAT32) if x.dtype == dtype else x for x in inputs), **attributes)
        return tuple(part.astype(dtype) for part in result) if isinstance(result, tuple) else result.astype(dtype)

    return kernel


def broadcasting(formula: Kernel) -> Kernel:
    """Apply `widening` to a formula whose inputs broadcast together, and check that its result fits in memory."""
    widened = widening(formula)

    @functools.wraps(formula)
    def kernel(*inputs: Array, **attributes: Any) -> Any:
        reserve(np.broadcast(*inputs).shape, inputs[0].dtype)
        return widened(*inputs, **attributes)

    return kernel


def same_shapes(formula: Kernel) -> Kernel:
    """Apply `widening` to a formula, and check that its inputs all have the same shape."""
    widened = widening(formula)

    @functools.wraps(formula)
    def kernel(*inputs: Array, **attributes: Any) -> Any:
        for x in inputs:
            if x.shape != inputs[0].shape:
                raise InvalidArgumentError(f"the inputs must have one shape, not {inputs[0].shape} and {x.shape}")
        return widened(*inputs, **attributes)

    return kernel
