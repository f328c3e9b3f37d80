"""Lowerings of batch normalisation and group normalisation, and of the gradients of normalisation.

Statistics of half-precision tensors are computed in float32, and the result is rounded once at the end. The
gradient operators ignore `output_mask`, because unused results are pruned from the trace.

A lowering computes a torch operator with eagerly's ops. Its caller casts each result to torch's dtype; see `table.py`.
"""

import math
from typing import Any

from eagerly import xp
from eagerly.tensors.tensor import Tensor
from eagerly.torch.operators.indices import static_shape
from eagerly.torch.operators.promotion import widen
from eagerly.torch.operators.spatial import all_but_channels, per_channel
from eagerly.torch.operators.table import lowers
from eagerly.xp.arguments import run_op


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm_in_evaluation(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    # The four vectors are combined first, so that only two ops read the large tensor.
    scale = (1 if weight is None else widen(weight)) / xp.sqrt(widen(variance) + eps)
    shift = (0 if bias is None else widen(bias)) - widen(mean) * scale
    no_statistics = xp.zeros(0, dtype=x.dtype)
    return x * per_channel(scale, x) + per_channel(shift, x), no_statistics, no_statistics


@lowers("_native_batch_norm_legit.no_stats")
def _batch_norm_without_running_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    result, mean, variance = _normalise_batch(x, weight, bias, eps)
    return result, mean, 1 / xp.sqrt(variance + eps)


@lowers("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """Return the result, the batch's mean and reciprocal standard deviation, and the new running statistics."""
    statistics = running_mean, running_variance
    if not training:
        return *_batch_norm_in_evaluation(x, weight, bias, *statistics, momentum, eps), *statistics
    result, mean, variance = _normalise_batch(x, weight, bias, eps)
    count = math.prod(static_shape((x.shape[0], *x.shape[2:])))
    if count:  # An empty batch leaves the running statistics unchanged.
        unbiased_variance = variance * (count / (count - 1) if count > 1 else math.nan)
        statistics = (
            _moving_average(running_mean, mean, momentum),
            _moving_average(running_variance, unbiased_variance, momentum),
        )
    return result, mean, 1 / xp.sqrt(variance + eps), *statistics


@lowers("_native_batch_norm_legit")
def _batch_norm_without_updates(*arguments: Any) -> tuple[Tensor, ...]:
    """Return the first three results. Export replaces a call that changes the statistics with the functional form."""
    return _batch_norm(*arguments)[:3]


@lowers("native_group_norm")
def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    grouped = xp.reshape(widen(x), (batch, groups, channels // groups * area))
    result = xp.reshape(run_op("standardise", grouped, axis=(2,), eps=float(eps)), x.shape)
    result = result if weight is None else result * per_channel(weight, x)
    result = result if bias is None else result + per_channel(bias, x)
    return result, xp.mean(grouped, axis=2), 1 / xp.sqrt(xp.var(grouped, axis=2) + eps)


@lowers("native_group_norm_backward")
def _group_norm_backward(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    output_mask: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (batch, groups, channels // groups, area)
    x_gradient, weight_gradient, bias_gradient = _gradients(
        xp.reshape(gradient, shape),
        xp.reshape(x, shape),
        xp.reshape(mean, (batch, groups, 1, 1)),
        xp.reshape(inverse_deviation, (batch, groups, 1, 1)),
        None if weight is None else xp.reshape(weight, (*shape[1:3], 1)),
        normalised_axes=(2, 3),
        shared_axes=(0, 3),
    )
    return xp.reshape(x_gradient, x.shape), xp.reshape(weight_gradient, channels), xp.reshape(bias_gradient, channels)


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    normalised_shape: list[int],
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    axes = tuple(range(x.ndim))
    leading_ndim = x.ndim - len(normalised_shape)
    shape = (*x.shape[:leading_ndim], *[1] * len(normalised_shape))
    statistics = xp.reshape(mean, shape), xp.reshape(inverse_deviation, shape)
    return _gradients(
        gradient, x, *statistics, weight, normalised_axes=axes[leading_ndim:], shared_axes=axes[:leading_ndim]
    )


def _normalise_batch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise each channel by its own statistics. Return the result, the means and the biased variances."""
    x = widen(x)
    axes = all_but_channels(x)
    mean = xp.mean(x, axis=axes)
    centred = x - per_channel(mean, x)
    variance = xp.mean(xp.square(centred), axis=axes)
    result = centred * per_channel((1 if weight is None else weight) / xp.sqrt(variance + eps), x)
    if bias is not None:
        result = result + per_channel(bias, x)
    return result, mean, variance


def _moving_average(average: Tensor, value: Tensor, momentum: float) -> Tensor:
    return run_op("stop_gradient", widen(average) * (1 - momentum) + value * momentum)


def _gradients(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    *,
    normalised_axes: tuple[int, ...],
    shared_axes: tuple[int, ...],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `(x - mean) * inverse_deviation * weight + bias` for `x`, the weight and the bias.

    The statistics are those of `x` over `normalised_axes`. The weight and the bias are the same along `shared_axes`.
    """
    gradient = widen(gradient)
    normalised = (widen(x) - mean) * inverse_deviation
    scaled = gradient if weight is None else gradient * weight
    through_mean = xp.mean(scaled, axis=normalised_axes, keepdims=True)
    through_variance = normalised * xp.mean(scaled * normalised, axis=normalised_axes, keepdims=True)
    x_gradient = (scaled - through_mean - through_variance) * inverse_deviation
    return x_gradient, xp.sum(gradient * normalised, axis=shared_axes), xp.sum(gradient, axis=shared_axes)
