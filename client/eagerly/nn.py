"""Functions for neural networks: activations, normalisation, convolution, pooling, dropout, attention and a loss.

```python
import eagerly as eg

logits = eg.random.normal((32, 10), seed=0)
labels = eg.random.integers(32, 0, 10, seed=1)
print(float(eg.nn.cross_entropy(logits, labels)))
```
"""

from __future__ import annotations

import numbers
from typing import Any, Literal

from eagerly import xp
from eagerly.random import seed_operand
from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import Integers, TensorLike, as_tensor, integer, integers, run_op
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.ops.specs import DType
from eagerly_core.ops.windows import MAX_SPATIAL_AXES

__all__ = [
    "attention", "avg_pool", "conv", "cross_entropy", "dropout", "gelu", "layer_norm", "log_softmax", "max_pool",
    "relu", "sigmoid", "softmax",
]  # fmt: skip


def relu(x: Tensor, /) -> Tensor:
    """Apply the rectified linear unit, `max(x, 0)`, to each element.

    Args:
        x: The input tensor.

    Returns:
        A tensor with the shape of `x`.
    """
    return run_op("relu", as_tensor(x))


def sigmoid(x: Tensor, /) -> Tensor:
    """Apply the logistic function, `1 / (1 + exp(-x))`, to each element, without overflow.

    Args:
        x: The input tensor.

    Returns:
        A tensor of values between 0 and 1, with the shape of `x`.
    """
    return run_op("sigmoid", as_tensor(x))


def gelu(x: Tensor, /, *, approximate: bool = False) -> Tensor:
    """Apply the Gaussian error linear unit to each element.

    The result is `x` times the cumulative distribution function of the standard normal distribution at `x`.

    Args:
        x: The input tensor.
        approximate: Use the tanh approximation, as GPT-2 does.

    Returns:
        A tensor with the shape of `x`.
    """
    return run_op("gelu", as_tensor(x), approximate=bool(approximate))


def softmax(x: Tensor, /, axis: int = -1) -> Tensor:
    """Convert scores to probabilities: compute `exp(x) / sum(exp(x))` along an axis, without overflow.

    Args:
        x: The scores.
        axis: The axis along which the result sums to 1.

    Returns:
        A tensor with the shape of `x`.
    """
    return run_op("softmax", as_tensor(x), axis=integer(axis, "axis"))


def log_softmax(x: Tensor, /, axis: int = -1) -> Tensor:
    """Compute the logarithm of `softmax`, accurately even where a probability is tiny.

    Args:
        x: The scores.
        axis: The axis along which the probabilities sum to 1.

    Returns:
        A tensor with the shape of `x`.
    """
    return run_op("log_softmax", as_tensor(x), axis=integer(axis, "axis"))


def layer_norm(
    x: Tensor,
    /,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    axis: Integers = -1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise a tensor to mean 0 and variance 1 along some axes, and then scale and shift it.

    The result is `(x - mean) / sqrt(variance + eps) * weight + bias`.

    Args:
        x: The input tensor.
        weight: The scale, which broadcasts with `x`. By default, the result is not scaled.
        bias: The shift, which broadcasts with `x`. By default, the result is not shifted.
        axis: The axis or axes over which the mean and the variance are computed.
        eps: A small number that is added to the variance to avoid division by zero.

    Returns:
        The normalised tensor.
    """
    normalised = run_op("standardise", as_tensor(x), axis=integers(axis, "An axis"), eps=float(eps))
    scaled = normalised if weight is None else normalised * weight
    return scaled if bias is None else scaled + bias


def cross_entropy(
    logits: Tensor, labels: TensorLike, /, *, reduction: Literal["mean", "sum", "none"] = "mean"
) -> Tensor:
    """Compute the cross-entropy loss between unnormalised scores and labels.

    Args:
        logits: The scores, with the classes along the last axis. A score of `-inf` masks its class.
        labels: Integer class numbers, in the shape of `logits` without its last axis, or probabilities in the shape of
            `logits`.
        reduction: Whether to return the mean of the examples' losses, their sum, or each of them.

    Returns:
        A scalar tensor, or with `reduction="none"` one loss for each example.

    Raises:
        InvalidArgumentError: The labels have the wrong shape, or `reduction` is unknown.
        OutOfRangeError: A class number is negative or too large. The task that holds the labels finds this, so the
            error is raised when the loss is read. It names the label and its position.
    """
    if reduction not in ("mean", "sum", "none"):
        raise InvalidArgumentError(f"reduction is {reduction!r}. Use 'mean', 'sum' or 'none'.")
    log_probabilities, labels = log_softmax(logits), as_tensor(labels)
    # The labels are either class numbers, which lack the axis of classes, or probabilities.
    are_classes = xp.isdtype(labels.dtype, "integral") and labels.ndim != log_probabilities.ndim
    expected_shape = log_probabilities.shape[:-1] if are_classes else log_probabilities.shape
    length_pairs = zip(labels.shape, expected_shape, strict=True)
    if labels.ndim != len(expected_shape) or any(_differ(*pair) for pair in length_pairs):
        raise InvalidArgumentError(
            f"For logits of shape {log_probabilities.shape}, give integer labels of shape "
            f"{log_probabilities.shape[:-1]} or probabilities of the same shape, not {labels.dtype} of shape "
            f"{labels.shape}."
        )
    if are_classes:
        classes = run_op("check_labels", labels, classes=log_probabilities.shape[-1])
        losses = -xp.squeeze(xp.take_along_axis(log_probabilities, xp.expand_dims(classes, -1)), -1)
    else:
        # A masked class with label 0 would give 0 * -inf, which is NaN, so its log-probability is replaced with 0.
        # Doing that for every label of 0 would lose the gradient with respect to those labels.
        losses = -xp.sum(xp.where((labels == 0) & xp.isinf(log_probabilities), 0, log_probabilities) * labels, axis=-1)
    return losses if reduction == "none" else xp.mean(losses) if reduction == "mean" else xp.sum(losses)


def conv(
    x: Tensor,
    weight: TensorLike,
    /,
    bias: TensorLike | None = None,
    *,
    stride: Integers = 1,
    padding: Integers | Literal["valid", "same"] = 0,
    dilation: Integers = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve a batch with filters, as torch's `conv1d`, `conv2d` and `conv3d` do. The filters are not flipped.

    `stride`, `padding` and `dilation` each take one integer, or one for each spatial axis.

    Args:
        x: The input, of shape `(batch, in_channels, *spatial)`, with one to three spatial axes.
        weight: The filters, of shape `(out_channels, in_channels // groups, *kernel_size)`.
        bias: A vector that holds a number to add to each output channel.
        stride: The distance between neighbouring windows.
        padding: The number of zeros to add on both sides. "valid" adds none. "same" keeps the spatial lengths, and
            needs a stride of 1.
        dilation: The distance between the elements that one window reads.
        groups: The number of groups into which the input and output channels are divided. An output channel reads only
            the input channels of its group. With `groups=in_channels`, the convolution is depthwise.

    Returns:
        A tensor of shape `(batch, out_channels, *lengths)`, in which each length is
        `(length + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    Raises:
        InvalidArgumentError: The shapes do not match, the filters are larger than the padded input, an option is out of
            range, or the operands do not promote to a real floating-point dtype.

    Example:
        ```python
        images, filters = xp.ones((8, 3, 32, 32)), xp.ones((16, 3, 5, 5))
        assert eg.nn.conv(images, filters, padding="same").shape == (8, 16, 32, 32)
        ```
    """
    x, weight = _with_spatial_axes(x, "conv"), as_tensor(weight)
    strides, dilations = _per_axis(stride, x, "stride"), _per_axis(dilation, x, "dilation")
    if isinstance(padding, str):
        if padding not in ("valid", "same") or (padding == "same" and set(strides) != {1}):
            raise InvalidArgumentError(f"padding is {padding!r}. Give integers, 'valid', or 'same' with a stride of 1.")
        # The op reports a weight that has the wrong number of axes.
        x, padding = _pad_same(x, weight, dilations) if padding == "same" and weight.ndim == x.ndim else (x, 0)
    paddings, groups = _per_axis(padding, x, "padding"), integer(groups, "groups")
    result = run_op("conv", x, weight, stride=strides, padding=paddings, dilation=dilations, groups=groups)
    if bias is None:
        return result
    if (bias := as_tensor(bias)).shape != weight.shape[:1]:
        raise InvalidArgumentError(
            f"The bias has the shape {bias.shape}. Give one number for each of the {weight.shape[0]} output channels."
        )
    return result + xp.expand_dims(bias, tuple(range(1, x.ndim - 1)))


def max_pool(
    x: Tensor,
    /,
    kernel_size: Integers,
    *,
    stride: Integers | None = None,
    padding: Integers = 0,
    dilation: Integers = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Take the maximum of each window, as torch's `max_pool1d`, `max_pool2d` and `max_pool3d` do.

    If a window has several equal maxima, the first gets the whole gradient. `kernel_size`, `stride`, `padding` and
    `dilation` each take one integer, or one for each spatial axis.

    Args:
        x: A floating-point tensor of shape `(batch, channels, *spatial)`, with one to three spatial axes.
        kernel_size: The size of the window.
        stride: The distance between neighbouring windows. By default, it is `kernel_size`.
        padding: The number of ignored positions to add on both sides. It may be at most half of `kernel_size`.
        dilation: The distance between the elements that one window reads.
        ceil_mode: Keep a last window that overhangs the end of an axis.

    Returns:
        A tensor of shape `(batch, channels, *lengths)`, with one element for each window.

    Raises:
        InvalidArgumentError: The window does not fit the input, or an option is out of range.
    """
    x = _with_spatial_axes(x, "max_pool")
    return run_op("max_pool", x, **_pooling_window(x, kernel_size, stride, padding, dilation, ceil_mode))


def avg_pool(
    x: Tensor,
    /,
    kernel_size: Integers,
    *,
    stride: Integers | None = None,
    padding: Integers = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Take the mean of each window, as torch's `avg_pool1d`, `avg_pool2d` and `avg_pool3d` do.

    `kernel_size`, `stride` and `padding` each take one integer, or one for each spatial axis.

    Args:
        x: A floating-point tensor of shape `(batch, channels, *spatial)`, with one to three spatial axes.
        kernel_size: The size of the window.
        stride: The distance between neighbouring windows. By default, it is `kernel_size`.
        padding: The number of zeros to add on both sides. It may be at most half of `kernel_size`.
        ceil_mode: Keep a last window that overhangs the end of an axis. The overhang does not count towards its mean.
        count_include_pad: Whether the padding counts towards the means.

    Returns:
        A tensor of shape `(batch, channels, *lengths)`, with one element for each window.

    Raises:
        InvalidArgumentError: The window does not fit the input, or an option is out of range.
    """
    x = _with_spatial_axes(x, "avg_pool")
    window = _pooling_window(x, kernel_size, stride, padding, 1, ceil_mode)
    return run_op("avg_pool", x, **window, count_include_pad=bool(count_include_pad))


def dropout(x: Tensor, /, p: float = 0.5, *, training: bool = True, seed: int | Tensor | None = None) -> Tensor:
    """Set random elements to zero, and divide the others by `1 - p`, so that the expected value is unchanged.

    Args:
        x: A floating-point tensor.
        p: The probability that an element is set to zero.
        training: If False, no element is changed.
        seed: An integer, or a tensor of integers. Equal seeds drop the same positions, on any task and backend. With
            None, each call draws a new seed, even inside a traced function.

    Returns:
        A tensor with the shape and dtype of `x`.

    Raises:
        InvalidArgumentError: `p` is not between 0 and 1, or `x` is not a real floating-point tensor.
    """
    x = as_tensor(x)
    if not isinstance(p, numbers.Real) or not 0 <= p <= 1:
        raise InvalidArgumentError(f"The probability of dropout is {p!r}. Give a number from 0 to 1.")
    if not xp.isdtype(x.dtype, "real floating"):
        raise InvalidTypeError(f"dropout takes real floating-point numbers, not {x.dtype}. Use xp.astype.")
    if not training or p == 0:
        return +x
    is_kept = run_op("random_mask", x, seed_operand(seed), 1 - float(p))
    return xp.where(is_kept, x, 0) * (1 / (1 - float(p)) if p < 1 else 1)


def attention(
    query: Tensor,
    key: TensorLike,
    value: TensorLike,
    /,
    mask: TensorLike | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `softmax(query @ key.mT * scale) @ value`, as torch's `scaled_dot_product_attention` does.

    The leading axes, which are usually the batch and the heads, broadcast. Half precision is computed in float32.

    Args:
        query: A floating-point tensor of shape `(..., queries, features)`.
        key: A tensor of shape `(..., keys, features)`.
        value: A tensor of shape `(..., keys, value_features)`.
        mask: A tensor that broadcasts to `(..., queries, keys)`. A boolean mask is True where a query may attend to a
            key. A floating-point mask is added to the scores. A query whose keys are all masked gives zeros.
        is_causal: Let query `i` attend only to the keys up to `i`. This applies in addition to `mask`.
        scale: The factor for the scores. By default, it is `1 / sqrt(features)`.
        dropout_p: The probability with which `dropout` drops each attention weight.
        seed: The seed for `dropout`.
        enable_gqa: Use grouped-query attention: `key` and `value` may have fewer heads (axis -3) than `query`, and each
            of their heads serves that many consecutive heads of `query`.

    Returns:
        A tensor of shape `(..., queries, value_features)`.

    Raises:
        InvalidArgumentError: The shapes do not match, or a dtype is unsuitable.
    """
    query, key, value = map(as_tensor, (query, key, value))
    dtype = xp.result_type(query, key, value)
    if not xp.isdtype(dtype, "real floating"):
        raise InvalidTypeError(f"attention takes real floating-point numbers, not {dtype}. Use xp.astype.")
    if (
        min(query.ndim, key.ndim, value.ndim) < (3 if enable_gqa else 2)
        or _differ(query.shape[-1], key.shape[-1])
        or _differ(key.shape[-2], value.shape[-2])
    ):
        raise InvalidArgumentError(
            "attention takes the shapes (..., queries, features), (..., keys, features) and (..., keys, "
            "value_features), with an axis of heads for enable_gqa. "
            f"It got {query.shape}, {key.shape} and {value.shape}."
        )
    if scale is None and query.shape[-1] is None:
        raise InvalidTypeError("The number of features is unknown in this trace, so attention needs a scale.")
    working_dtype = xp.result_type(dtype, xp.float32)
    query, key, value = (_in_dtype(operand, working_dtype) for operand in (query, key, value))
    if enable_gqa:
        key, value = _repeat_heads(key, query.shape[-3]), _repeat_heads(value, query.shape[-3])
    masks = [] if mask is None else [_additive_mask(as_tensor(mask), working_dtype)]
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else float(scale)
    if dropout_p == 0:
        return _in_dtype(run_op("attention", query, key, value, *masks, scale=scale, is_causal=bool(is_causal)), dtype)
    weights = attention_weights(query, key, *masks, scale=scale, is_causal=is_causal)
    return _in_dtype(dropout(weights, dropout_p, seed=seed) @ value, dtype)


def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None = None, *, scale: float, is_causal: bool
) -> Tensor:
    """Return `softmax(query @ key.mT * scale + mask)`, with zeros for a query whose keys are all masked.

    The op "attention" never holds all of these weights at once, but dropout and the op's gradient need them.
    """
    scores = (query * scale) @ key.mT
    if mask is not None:
        scores = scores + mask
    if is_causal:
        scores = xp.where(xp.tril(xp.ones_like(scores, dtype=xp.bool)), scores, -xp.inf)
    if mask is None:
        return softmax(scores)
    # The softmax of a row that is all -inf is NaN, which would spread to the gradients. Such rows are replaced before
    # the softmax, and their weights afterwards.
    is_empty = xp.all(scores == -xp.inf, axis=-1, keepdims=True)
    return xp.where(is_empty, 0, softmax(xp.where(is_empty, 0, scores)))


def _with_spatial_axes(x: TensorLike, function: str) -> Tensor:
    """Return the input of a convolution or a pooling function as a tensor, after checking its number of axes."""
    if not 1 <= (x := as_tensor(x)).ndim - 2 <= MAX_SPATIAL_AXES:
        raise InvalidArgumentError(
            f"{function} takes the shape (batch, channels, *spatial) with 1 to 3 spatial axes, not {x.shape}."
        )
    return x


def _per_axis(values: Integers, x: Tensor, name: str) -> tuple[int, ...]:
    """Convert the option called `name` to one integer for each spatial axis of `x`."""
    given, count = integers(values, name), x.ndim - 2
    if len(given) not in (1, count):
        raise InvalidArgumentError(
            f"{name} is {given}, but the shape {x.shape} has {count} spatial axes after the batch and the channels. "
            "Give one integer, or one for each spatial axis."
        )
    return given * (count // len(given))


def _pad_same(x: Tensor, weight: Tensor, dilations: tuple[int, ...]) -> tuple[Tensor, list[int]]:
    """Return the input and the padding with which a convolution keeps the spatial lengths.

    The op pads both sides equally. If an axis needs an odd number of zeros, the extra one is appended to the input.
    """
    totals = [dilation * (size - 1) for dilation, size in zip(dilations, weight.shape[2:], strict=True)]
    if any(total % 2 for total in totals):
        x = xp.pad(x, [(0, 0), (0, 0), *[(0, total % 2) for total in totals]])
    return x, [total // 2 for total in totals]


def _pooling_window(
    x: Tensor, kernel_size: Integers, stride: Integers | None, padding: Integers, dilation: Integers, ceil_mode: bool
) -> dict[str, Any]:
    """Return the attributes that describe the window of a pooling op."""
    size = _per_axis(kernel_size, x, "kernel_size")
    return {
        "size": size,
        "stride": size if stride is None else _per_axis(stride, x, "stride"),
        "padding": _per_axis(padding, x, "padding"),
        "dilation": _per_axis(dilation, x, "dilation"),
        "ceil_mode": bool(ceil_mode),
    }


def _differ(first: int | None, second: int | None) -> bool:
    """Return whether two lengths are known to differ. Inside a traced function, a length may be None."""
    return len({first, second} - {None}) > 1


def _in_dtype(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else xp.astype(x, dtype)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Repeat each head of the keys or values, so that there are as many as the query has."""
    if not heads or not x.shape[-3] or heads % x.shape[-3]:
        raise InvalidArgumentError(
            f"With enable_gqa, the query's {heads} heads must be a multiple of the {x.shape[-3]} heads of the keys."
        )
    return x if x.shape[-3] in (1, heads) else xp.repeat(x, heads // x.shape[-3], axis=-3)


def _additive_mask(mask: Tensor, dtype: DType) -> Tensor:
    """Convert a boolean or floating-point attention mask to the numbers that are added to the scores."""
    if mask.dtype == xp.bool:
        return xp.where(mask, xp.zeros_like(mask, dtype=dtype), -xp.inf)
    if not xp.isdtype(mask.dtype, "real floating"):
        raise InvalidTypeError(
            f"An attention mask must be boolean or floating-point, not {mask.dtype}. For zeros and ones, use mask == 1."
        )
    return _in_dtype(mask, dtype)
