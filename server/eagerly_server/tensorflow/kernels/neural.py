"""Kernels of biases, activations, losses and batch normalisation, and of their gradients.

`compute` runs one of the array ops that eagerly's own clients use. `widening` makes a kernel compute half-precision
inputs in float32. `same_shapes` does that too, and also requires inputs of equal shapes.
"""

import functools
from typing import Any

import numpy as np

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.ops.specs import FLOAT32, Array
from eagerly_server.tensorflow.kernels.formulas import same_shapes, widening
from eagerly_server.tensorflow.kernels.table import compute, implements

BATCH_NORM_OUTPUTS = "y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3"

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _channel_axis(x: Array, data_format: str) -> int:
    if x.ndim < 2:
        raise InvalidArgumentError(f"the input must have at least two dimensions, but has the shape {x.shape}")
    return 1 if data_format.startswith("NC") else x.ndim - 1


def _other_axes(x: Array, data_format: str) -> tuple[int, ...]:
    channel_axis = _channel_axis(x, data_format)
    return tuple(axis for axis in range(x.ndim) if axis != channel_axis)


def _per_channel(vector: Array, x: Array, data_format: str) -> Array:
    """Reshape a vector with one element for each channel of `x`, so that it broadcasts to `x`."""
    axis = _channel_axis(x, data_format)
    if vector.shape != (x.shape[axis],):
        raise InvalidArgumentError(f"the input has {x.shape[axis]} channels, but a vector has the shape {vector.shape}")
    return vector.reshape(vector.shape + (1,) * (x.ndim - 1 - axis))


@implements("BiasAdd")
def add_bias(x: Array, bias: Array, *, data_format: str = "NHWC") -> Any:
    """Add one number to each channel."""
    return compute("add", x, _per_channel(bias, x, data_format))


@implements("BiasAddGrad")
def bias_gradient(gradient: Array, *, data_format: str = "NHWC") -> Any:
    """Return the sum of each channel."""
    total = compute("sum", gradient, axis=_other_axes(gradient, data_format), keepdims=False)
    return total.astype(gradient.dtype, copy=False)


implements("Relu")(functools.partial(compute, "relu"))
implements("Relu6")(widening(lambda x: np.clip(x, 0, 6)))
implements("Elu")(widening(lambda x: np.where(x < 0, np.expm1(x), x)))
implements("Selu")(widening(lambda x: _SELU_SCALE * np.where(x < 0, _SELU_ALPHA * np.expm1(x), x)))
implements("Softplus")(widening(lambda x: np.logaddexp(x, 0)))
implements("Softsign")(widening(lambda x: x / (1 + np.abs(x))))

# Each of these takes the gradient `dy` of the activation's result, and either its input `x` or its result `y`.
implements("ReluGrad")(same_shapes(lambda dy, x: dy * (x > 0)))
implements("Relu6Grad")(same_shapes(lambda dy, x: dy * ((x > 0) & (x < 6))))
implements("EluGrad")(same_shapes(lambda dy, y: np.where(y < 0, dy * (y + 1), dy)))
implements("SeluGrad")(same_shapes(lambda dy, y: dy * np.where(y < 0, y + _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE)))
implements("SoftplusGrad")(same_shapes(lambda dy, x: dy / (1 + np.exp(-x))))
implements("SoftsignGrad")(same_shapes(lambda dy, x: dy / np.square(1 + np.abs(x))))


@implements("LeakyRelu")
@widening
def leaky_relu(x: Array, *, alpha: float = 0.2) -> Array:
    """Multiply the negative elements by `alpha`."""
    return np.where(x > 0, x, x * alpha)


@implements("LeakyReluGrad")
@same_shapes
def _leaky_relu_gradient(dy: Array, x: Array, *, alpha: float = 0.2) -> Array:
    return np.where(x > 0, dy, dy * alpha)


implements("Softmax", "_MklSoftmax")(lambda logits: compute("softmax", logits, axis=-1))
implements("LogSoftmax")(lambda logits: compute("log_softmax", logits, axis=-1))


@implements("SoftmaxCrossEntropyWithLogits", outputs="loss backprop")
@widening
def _cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    logits, labels = np.broadcast_arrays(logits, labels)
    if logits.ndim != 2:
        raise InvalidArgumentError(f"the logits and labels must broadcast to a matrix, not to {logits.shape}")
    log_probabilities = compute("log_softmax", logits, axis=1)
    return -(labels * log_probabilities).sum(1), np.exp(log_probabilities) - labels


@implements("SparseSoftmaxCrossEntropyWithLogits", outputs="loss backprop")
@widening
def _sparse_cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    if logits.ndim != 2 or labels.shape != logits.shape[:1] or not logits.shape[1]:
        raise InvalidArgumentError(
            f"it needs logits [batch, classes] and labels [batch], not {logits.shape} and {labels.shape}"
        )
    label_positions = np.arange(len(labels)), compute("check_labels", labels, classes=logits.shape[1])
    log_probabilities = compute("log_softmax", logits, axis=1)
    gradient = np.exp(log_probabilities)
    gradient[label_positions] -= 1
    return -log_probabilities[label_positions], gradient


@implements("FusedBatchNormV3", "_MklNativeFusedBatchNormV3", outputs=BATCH_NORM_OUTPUTS)
def batch_norm(
    x: Array,
    scale: Array,
    offset: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> tuple[Array, ...]:
    """Normalise each channel, with the batch's statistics in training and with the given ones otherwise.

    Returns:
        The result, the new moving mean and variance, the mean and variance that were used, and an unused placeholder.
    """
    x_float32 = x.astype(FLOAT32, copy=False)
    moving_mean, moving_variance = mean, variance
    per_channel = functools.partial(_per_channel, x=x, data_format=data_format)
    if is_training:
        axes = _other_axes(x, data_format)
        count = x.size // max(scale.size, 1)
        mean = x_float32.sum(axes) / count
        variance = np.square(x_float32 - per_channel(mean)).sum(axes) / count
        unbiased_variance = variance * (count / max(count - 1, 1))
        weight = exponential_avg_factor
        if weight == 1:  # TensorFlow may then pass empty moving statistics.
            moving_mean, moving_variance = mean, unbiased_variance
        else:
            moving_mean = (1 - weight) * moving_mean + weight * mean
            moving_variance = (1 - weight) * moving_variance + weight * unbiased_variance
    y = (x_float32 - per_channel(mean)) * (per_channel(scale) / np.sqrt(per_channel(variance) + epsilon)) + per_channel(
        offset
    )
    return y.astype(x.dtype, copy=False), moving_mean, moving_variance, mean, variance, np.zeros((), FLOAT32)


@implements(
    "FusedBatchNormGradV3",
    "_MklNativeFusedBatchNormGradV3",
    outputs="x_backprop scale_backprop offset_backprop reserve_space_4 reserve_space_5",
)
def _batch_norm_gradient(
    dy: Array,
    x: Array,
    scale: Array,
    mean: Array,
    variance: Array,
    _placeholder: Array,
    *,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> tuple[Array, ...]:
    if dy.shape != x.shape:
        raise InvalidArgumentError(f"the gradient has the shape {dy.shape}, but the input has {x.shape}")
    per_channel = functools.partial(_per_channel, x=x, data_format=data_format)
    axes = _other_axes(x, data_format)
    dy = dy.astype(FLOAT32, copy=False)
    deviation = np.sqrt(per_channel(variance) + epsilon)
    normalised = (x.astype(FLOAT32, copy=False) - per_channel(mean)) / deviation
    scale_gradient, offset_gradient = (dy * normalised).sum(axes), dy.sum(axes)
    if is_training:  # The mean and the variance depend on the input too.
        dy = dy - (per_channel(offset_gradient) + normalised * per_channel(scale_gradient)) / (
            x.size // max(scale.size, 1)
        )
    x_gradient = (dy * (per_channel(scale) / deviation)).astype(x.dtype, copy=False)
    unused = np.zeros(0, FLOAT32)
    return x_gradient, scale_gradient, offset_gradient, unused, unused
