"""Lowerings of reductions and cumulative operators.

torch reduces every axis if `dim` is None or an empty list. It also accepts `dim=0` and `dim=-1` for a tensor without
axes, which eagerly's ops refuse.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

from collections.abc import Callable

from eagerly import xp
from eagerly.gradients.tape import stop_gradient
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.promotion import cast, widen
from eagerly.torch.operators.table import Lowering, lowers
from eagerly.xp.manipulation import slice_along_axis
from eagerly_core.ops.specs import DType

Dims = int | list[int] | None


def _axes(x: Tensor, dim: Dims) -> Dims:
    """Convert torch's `dim` to the `axis` of one of eagerly's reductions."""
    return None if dim == [] or not x.ndim else dim


def _reduction(function: Callable[..., Tensor]) -> Lowering:
    """Return a lowering that converts its operand to the result's dtype, and reduces it with the function."""

    def lowering(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType) -> Tensor:
        return function(cast(x, dtype), axis=_axes(x, dim), keepdims=keepdim)

    return lowering


def _truth_reduction(function: Callable[..., Tensor]) -> Lowering:
    """Return the lowering of `any` or `all`. Unlike other reductions, they reduce no axis for an empty list."""

    def lowering(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return cast(x, xp.bool) if dim == [] else function(x, axis=_axes(x, dim), keepdims=keepdim)

    return lowering


def _index_reduction(function: Callable[..., Tensor]) -> Lowering:
    return lambda x, dim, keepdim: function(x, axis=_axes(x, dim), keepdims=keepdim)


def _cumulative_lowering(function: Callable[..., Tensor]) -> Lowering:
    def lowering(x: Tensor, dim: int, *, dtype: DType) -> Tensor:
        return function(cast(x, dtype), axis=dim) if x.ndim else x

    return lowering


lowers("sum", "sum.dim_IntList")(_reduction(xp.sum))
lowers("mean", "mean.dim")(_reduction(xp.mean))
lowers("prod", "prod.dim_int")(_reduction(xp.prod))
lowers("amax", "max")(_reduction(xp.max))
lowers("amin", "min")(_reduction(xp.min))
lowers("any", "any.dim", "any.dims")(_truth_reduction(xp.any))
lowers("all", "all.dim", "all.dims")(_truth_reduction(xp.all))
lowers("argmax")(_index_reduction(xp.argmax))
lowers("argmin")(_index_reduction(xp.argmin))
lowers("cumsum")(_cumulative_lowering(xp.cumulative_sum))
lowers("cumprod")(_cumulative_lowering(xp.cumulative_prod))


@lowers("var.correction")
def _variance(x: Tensor, dim: Dims, *, correction: float | None, keepdim: bool) -> Tensor:
    return xp.var(x, axis=_axes(x, dim), correction=1 if correction is None else correction, keepdims=keepdim)


@lowers("var.dim")
def _variance_with_unbiased_flag(x: Tensor, dim: Dims, unbiased: bool, keepdim: bool) -> Tensor:
    return _variance(x, dim, correction=int(unbiased), keepdim=keepdim)


@lowers("var_mean.correction")
def _variance_and_mean(x: Tensor, dim: Dims, *, correction: float | None, keepdim: bool) -> list[Tensor]:
    mean = xp.mean(x, axis=_axes(x, dim), keepdims=keepdim)
    return [_variance(x, dim, correction=correction, keepdim=keepdim), mean]


@lowers("std.correction")
def _standard_deviation(x: Tensor, dim: Dims, *, correction: float | None, keepdim: bool) -> Tensor:
    """Use `xp.std`, because the gradient of `sqrt(var(x))` is NaN where all elements are equal."""
    return xp.std(x, axis=_axes(x, dim), correction=1 if correction is None else correction, keepdims=keepdim)


@lowers("linalg_vector_norm")
def _vector_norm(x: Tensor, order: float, dim: Dims, keepdim: bool, *, dtype: DType) -> Tensor:
    x = cast(x, xp.result_type(x, dtype))  # `dtype` is real, so a cast to it would drop imaginary parts.
    return xp.linalg.vector_norm(x, axis=_axes(x, dim), keepdims=keepdim, ord=order)


@lowers("dist")
def _distance(a: Tensor, b: Tensor, order: float) -> Tensor:
    return xp.linalg.vector_norm(widen(a) - widen(b), ord=order)


@lowers("logsumexp")
def _logsumexp(x: Tensor, dim: Dims, keepdim: bool, *, dtype: DType) -> Tensor:
    """Subtract the maximum first, so that `exp` cannot overflow. The result does not depend on that shift."""
    x = widen(cast(x, dtype))
    axes = _axes(x, dim)
    if x.size == 0:
        return xp.log(xp.sum(x, axis=axes, keepdims=keepdim))
    largest = xp.max(xp.real(stop_gradient(x)), axis=axes, keepdims=True)
    shift = xp.where(xp.isinf(largest), 0, largest)
    result = xp.log(xp.sum(xp.exp(x - shift), axis=axes, keepdims=True)) + shift
    if keepdim:
        return result
    return xp.squeeze(result, tuple(range(x.ndim)) if axes is None else axes)


def _scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """Return the running results of an associative function, by combining elements 1, 2, 4 and so on apart."""
    stride = 1
    while x.ndim and stride < x.shape[dim]:
        parts = slice(stride), slice(-stride), slice(stride, None)
        head, earlier, later = (slice_along_axis(x, dim % x.ndim, part) for part in parts)
        x = xp.concat([head, combine(earlier, later)], axis=dim)
        stride *= 2
    return x


@lowers("logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan(xp.logaddexp, widen(x), dim)


def _running_extremum(select: Callable[[Tensor, Tensor], Tensor]) -> Lowering:
    """Return the lowering of `cummax` or `cummin`, which give the last position that holds each running extremum."""

    def lowering(x: Tensor, dim: int) -> list[Tensor]:
        if not x.ndim:
            return [x, xp.zeros_like(x, dtype=xp.int64)]
        is_extremum = (x == _scan(select, x, dim)) | xp.isnan(x)
        positions = xp.cumulative_sum(xp.ones_like(x, dtype=xp.int64), axis=dim) - 1
        indices = _scan(xp.maximum, xp.where(is_extremum, positions, 0), dim)
        return [xp.take_along_axis(x, indices, axis=dim), indices]

    return lowering


lowers("cummax")(_running_extremum(xp.maximum))
lowers("cummin")(_running_extremum(xp.minimum))
