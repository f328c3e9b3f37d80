"""Kernels of the ops that reduce, accumulate or rank along axes.

`compute` runs an op of eagerly's own op table. `widening` makes a kernel compute half-precision inputs in float32.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops import shapes
from eagerly_core.ops.op import Kernel
from eagerly_core.ops.specs import DTYPES, Array, DType, category
from eagerly_server.tensorflow.kernels.formulas import widening
from eagerly_server.tensorflow.kernels.table import compute, implements
from eagerly_server.tensorflow.memory import reserve

_INT32, _INT64 = DTYPES["int32"], DTYPES["int64"]


def _axes(x: Array, axes: Array) -> tuple[int, ...]:
    return normalize_axis_tuple(axes.ravel().tolist(), x.ndim)


def _reduce(name: str, x: Array, axes: Array, *, keep_dims: bool = False) -> Any:
    """Apply a reduction of eagerly's table. NumPy widens small integers, and TensorFlow lets them wrap around."""
    return compute(name, x, axis=_axes(x, axes), keepdims=keep_dims).astype(x.dtype, copy=False)


def _extremum(name: str, x: Array, axes: Array, *, keep_dims: bool = False) -> Any:
    """Apply "max" or "min". The maximum of no elements is the dtype's lowest value, and their minimum its highest."""
    if x.size:
        return _reduce(name, x, axes, keep_dims=keep_dims)
    shape = shapes.reduction(x.shape, axis=_axes(x, axes), keepdims=keep_dims)
    reserve(shape, x.dtype)
    if category(x.dtype) == "f":
        lowest, highest = -math.inf, math.inf
    else:
        lowest, highest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return np.full(shape, lowest if name == "max" else highest, x.dtype)


for _name in ("Sum", "Prod", "All", "Any"):
    implements(_name)(functools.partial(_reduce, _name.lower()))
for _name in ("Max", "Min"):
    implements(_name)(functools.partial(_extremum, _name.lower()))


@implements("Mean")
@widening
def _mean(x: Array, axes: Array, *, keep_dims: bool = False) -> Any:
    reduced = _axes(x, axes)
    total = compute("sum", x, axis=reduced, keepdims=keep_dims)
    count = math.prod(x.shape[axis] for axis in reduced)
    if x.dtype.kind not in "iu":
        return total / count
    return (np.sign(total) * (np.abs(total) // max(count, 1))).astype(x.dtype)  # The quotient rounds towards zero.


@implements("L2Loss")
@widening
def _half_sum_of_squares(x: Array) -> Any:
    return np.square(x).sum() / 2


def _position_of(name: str, x: Array, axis: Array, *, output_type: DType = _INT64) -> Any:
    """Apply "argmax" or "argmin"."""
    return compute(name, x, axis=normalize_axis_index(axis.item(), x.ndim), keepdims=False).astype(output_type)


implements("ArgMax")(functools.partial(_position_of, "argmax"))
implements("ArgMin")(functools.partial(_position_of, "argmin"))


def _accumulation(name: str) -> Kernel:
    """Return the kernel of `Cumsum` or `Cumprod`."""

    def kernel(x: Array, axis: Array, *, exclusive: bool = False, reverse: bool = False) -> Any:
        axis_index = normalize_axis_index(axis.item(), x.ndim)
        totals = compute(name, np.flip(x, axis_index) if reverse else x, axis=axis_index, include_initial=exclusive)
        # An exclusive accumulation begins with the initial value, so its last total is dropped.
        totals = totals[(slice(None),) * axis_index + (slice(x.shape[axis_index]),)].astype(x.dtype, copy=False)
        return np.flip(totals, axis_index) if reverse else totals

    return kernel


implements("Cumsum")(_accumulation("cumulative_sum"))
implements("Cumprod")(_accumulation("cumulative_prod"))


@implements("TopKV2", outputs="values indices")
def _top_k(x: Array, k: Array, *, index_type: DType = _INT32) -> tuple[Array, Array]:
    if not x.ndim or not 0 <= k.item() <= x.shape[-1]:
        raise InvalidArgumentError(f"cannot take the {k} largest elements of each row of the shape {x.shape}")
    order = compute("argsort", x, axis=-1, descending=True)[..., : k.item()]
    return np.take_along_axis(x, order, -1), order.astype(index_type)


@implements("InTopKV2")
def _is_in_top_k(predictions: Array, targets: Array, k: Array) -> Any:
    if predictions.ndim != 2 or targets.shape != predictions.shape[:1]:
        raise InvalidArgumentError(f"predictions {predictions.shape} need one row for each target of {targets.shape}")
    is_valid = (targets >= 0) & (targets < predictions.shape[1]) & np.isfinite(predictions).all(1)
    rows = predictions[is_valid]
    scores = np.take_along_axis(rows, targets[is_valid, None], 1)
    result = np.zeros_like(is_valid)
    result[is_valid] = (rows > scores).sum(1) < k.item()
    return result
