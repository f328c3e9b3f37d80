"""The torch kernel of each op that has one.

Most are array-api-compat's function of the same name, and the rest are small adapters. Where torch's result would
differ from NumPy's, an adapter raises an exception, which makes the backend run the NumPy kernel instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from array_api_compat import torch as xp
from array_api_compat.torch import fft, linalg
from torch.autograd.functional import vjp
from torch.nn import functional, grad

from eagerly_core.ops import padding
from eagerly_core.ops.indexing import ARRAY, join
from eagerly_core.ops.table import OPS

CREATION_OPS = frozenset({"full", "eye"})
"""The ops that have no tensor operand to take a device from, so their kernels take a `device` argument."""

_BY_NAME = {
    xp: """
        all any argmax argmin argsort broadcast_to cumulative_prod cumulative_sum flip isin matmul max mean min nonzero
        permute_dims prod reshape roll round sort squeeze std sum tril triu var vecdot where
    """,
    linalg: """
        cholesky det diagonal eig eigh eigvals eigvalsh inv matrix_power qr slogdet solve svd svdvals vector_norm
    """,
    fft: "fftn ifftn irfftn rfftn",
    torch: "relu sigmoid real imag",
}


def _checked_indices(indices: Any, length: int) -> Any:
    """Return indices as non-negative int64 values, or raise IndexError if one is out of range.

    On a GPU, an index that is out of range triggers a device assertion, which breaks the device for every client.
    """
    indices = indices.to(torch.int64)
    if indices.numel() and not -length <= int(indices.min()) <= int(indices.max()) < length:
        raise IndexError("an index is out of range")
    return torch.where(indices < 0, indices + length, indices)


def _torch_index(x: Any, operands: tuple[Any, ...], pattern: Any) -> tuple[Any, ...]:
    """Rebuild an index for torch. Raise IndexError if it is out of range, or torch would read it unlike NumPy.

    `pattern` gives the kind of each entry of the index: `ARRAY` for an integer array, "mask" for a boolean array, `()`
    for an integer, and so on. The `operands` give the entries' values.
    """
    entries, axis = list(join(pattern, operands)), 0
    has_arrays = any(isinstance(item, torch.Tensor) for item in entries)
    for position, entry in enumerate(entries):
        if entry is ... or (isinstance(entry, torch.Tensor) and not entry.ndim and pattern[position] != ARRAY):
            raise IndexError("torch orders the axes of this index differently")
        if pattern[position] == ARRAY or (has_arrays and type(entry) is int):
            entries[position] = _checked_indices(torch.as_tensor(entry, device=x.device), x.shape[axis])
        axis += 0 if entry is None else entry.ndim if getattr(entry, "dtype", None) is torch.bool else 1
    index_shapes = [
        item.shape
        for item, entry_type in zip(entries, pattern, strict=True)
        if entry_type in (ARRAY, ()) and has_arrays
    ]
    if any(index_shapes) or "mask" in pattern:  # torch takes a 0-d tensor as an integer, which NumPy does not.
        entries = [item.reshape(1) if isinstance(item, torch.Tensor) and not item.ndim else item for item in entries]
    return tuple(entries)


def _getitem(x: Any, *operands: Any, pattern: Any) -> Any:
    return x[_torch_index(x, operands, pattern)]


def _setitem(x: Any, value: Any, *operands: Any, pattern: Any) -> Any:
    x[_torch_index(x, operands, pattern)] = _cast_like(x, value)
    return x


def _scatter_add(x: Any, values: Any, rows: Any) -> Any:
    rows = _checked_indices(torch.as_tensor(rows, device=x.device), len(x))
    addends = _cast_like(x, values).expand(rows.shape + x.shape[1:]).reshape(rows.numel(), *x.shape[1:])
    return x.index_add_(0, rows.reshape(-1), addends)


def _on_a_copy(in_place: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a kernel that changes its first operand into one that changes a copy of it."""
    return lambda x, *operands, **options: in_place(
        x.clone(memory_format=torch.contiguous_format), *operands, **options
    )


def _cast_like(x: Any, value: Any) -> Any:
    """Convert a tensor or a Python scalar to a tensor with the dtype of `x`."""
    if type(value) is int and not x.is_floating_point() and not x.is_complex() and value < torch.iinfo(x.dtype).min:
        raise OverflowError("torch would wrap the value around")
    return (
        value.to(x.dtype) if isinstance(value, torch.Tensor) else torch.full((), value, dtype=x.dtype, device=x.device)
    )


def _full(value: Any, *, shape: Any, dtype: Any, device: Any) -> Any:
    return _cast_like(torch.empty((), dtype=dtype, device=device), value).expand(shape).clone()


def _expand_dims(x: Any, *, axis: tuple[int, ...]) -> Any:
    for position in sorted(dimension % (x.ndim + len(axis)) for dimension in axis):
        x = x.unsqueeze(position)
    return x


def _take(x: Any, indices: Any, *, axis: int) -> Any:
    return x[(*[slice(None)] * (axis % x.ndim), _checked_indices(torch.as_tensor(indices), x.shape[axis]))]


def _gelu(x: Any, *, approximate: bool) -> Any:
    if x.is_cpu and x.numel() and not float(x.max()) < torch.finfo(x.dtype).max / 2:
        raise OverflowError("torch's CPU kernel doubles its result before it halves it")
    return functional.gelu(x, approximate="tanh" if approximate else "none")


def _standardise(x: Any, *, axis: tuple[int, ...], eps: float) -> Any:
    if axis and sorted(position % x.ndim for position in axis) == list(range(x.ndim - len(axis), x.ndim)):
        return torch.layer_norm(x, x.shape[-len(axis) :], eps=eps)  # It takes only the last axes.
    variance, mean = torch.var_mean(x, axis, correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + eps)


def _attention(query: Any, key: Any, value: Any, mask: Any = None, *, scale: float, is_causal: bool) -> Any:
    if is_causal and (mask is not None or scale <= 0):  # torch refuses the first case, and gives NaN in the second.
        causal = query.new_full((query.shape[-2], key.shape[-2]), -torch.inf).triu(1)
        mask, is_causal = causal if mask is None else mask + causal, False
    mask = None if mask is None else torch.atleast_2d(mask)
    return functional.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale)


def _pow(base: Any, exponent: Any) -> Any:
    if not (exponent.is_floating_point() or exponent.is_complex()) and bool((exponent < 0).any()):
        raise ValueError("an integer cannot be raised to a negative power")
    return torch.pow(base, exponent)


def _searchsorted(x: Any, values: Any, *, side: str) -> Any:
    if x.is_floating_point() and bool(x[-1:].isnan().any()):
        raise ValueError("torch searches incorrectly among NaNs")
    return torch.searchsorted(x.contiguous(), values.contiguous(), side=side)


def _add_signed(x: Any, value: Any, sign: int) -> Any:
    """Return `x + sign * value`, which is rounded to the dtype of `x` only once."""
    return torch.add(x, value if isinstance(value, torch.Tensor) else _cast_like(x, value), alpha=sign).to(x.dtype)


def _by_rank(module: Any, name: str, x: Any) -> Any:
    """Return torch's function for the number of spatial axes of `x`, such as `conv2d` for the name "conv{}d"."""
    return getattr(module, name.format(x.ndim - 2))


def _max_pool(x: Any, *, size: Any, **window: Any) -> Any:
    # For a window that holds only padding, torch records a position outside the input. It also visits all the padding.
    if any(
        max(gaps) > length for length, *gaps in zip(x.shape[2:], window["dilation"], window["padding"], strict=True)
    ):
        raise ValueError("the dilation or the padding is longer than the input")
    return _by_rank(functional, "max_pool{}d", x)(x, size, **window)


def _avg_pool(x: Any, *, size: Any, dilation: Any, **window: Any) -> Any:
    if set(dilation) != {1}:
        raise ValueError("torch has no dilated average pooling")
    return _by_rank(functional, "avg_pool{}d", x)(x, size, **window)


def _gradient_of(pool: Callable[..., Any]) -> Callable[..., Any]:
    """Return the kernel for the gradient of a pooling op."""
    return lambda gradient, x, **window: vjp(functools.partial(pool, **window), x, gradient)[1]


def _contract(a: Any, b: Any, *, left: Any, right: Any, output: Any) -> Any:
    numbers = {label: number for number, label in enumerate({*left, *right})}  # torch's labels must be below 52.
    in_a, in_b, in_result = ([numbers[label] for label in labels] for labels in (left, right, output))
    return torch.einsum(a, in_a, b, in_b, in_result)


def _pad(x: Any, value: Any, *, widths: Any) -> Any:
    result = _full(value, shape=padding.padded_shape(x.shape, (), widths=widths), dtype=x.dtype, device=x.device)
    padding.crop(result, widths=widths)[...] = x
    return result


IN_PLACE_KERNELS: dict[str, Callable[..., Any]] = {"assign_item": _setitem, "scatter_add": _scatter_add}
"""The kernels that update part of a variable by changing their first operand. One that raises has changed nothing."""

KERNELS: dict[str, Callable[..., Any]] = {
    **{name: getattr(xp, name) for name, op in OPS.items() if op.is_elementwise},
    **{name: getattr(module, name) for module, names in _BY_NAME.items() for name in names.split()},
    "pow": _pow,
    "searchsorted": _searchsorted,
    "identity": lambda x: x,
    "stop_gradient": lambda x: x,
    "after": lambda x, *_: x,
    "normal_cdf": torch.special.ndtr,
    "erf": torch.erf,
    "silu": functional.silu,
    "hardtanh": torch.clamp,
    "copy": torch.clone,
    "astype": lambda x, dtype: x.to(dtype),
    "full": _full,
    "full_like": lambda x, value, dtype: _full(value, shape=x.shape, dtype=dtype, device=x.device),
    "eye": lambda shape, dtype, k, device: xp.eye(*shape, k=k, dtype=dtype, device=device),
    "concat": lambda *arrays, axis: xp.concat(arrays, axis=axis),
    "stack": lambda *arrays, axis: torch.stack(arrays, axis),
    "expand_dims": _expand_dims,
    "tile": lambda x, reps: torch.tile(x, reps),
    "take": _take,
    "take_along_axis": lambda x, indices, axis: torch.take_along_dim(x, _checked_indices(indices, x.shape[axis]), axis),
    "getitem": _getitem,
    "gather": _getitem,
    "setitem": _on_a_copy(_setitem),
    **{name: _on_a_copy(kernel) for name, kernel in IN_PLACE_KERNELS.items()},
    "assign": lambda x, value: _cast_like(x, value).expand(x.shape).clone(),
    "assign_add": lambda x, value: _add_signed(x, value, 1),
    "assign_sub": lambda x, value: _add_signed(x, value, -1),
    "pinv": lambda x, rtol: torch.linalg.pinv(x, rtol=rtol.real),
    "gelu": _gelu,
    "softmax": lambda x, axis: torch.softmax(x, axis),
    "log_softmax": lambda x, axis: torch.log_softmax(x, axis),
    "standardise": _standardise,
    "linear": functional.linear,
    "layer_norm": lambda x, weight, bias, eps: torch.layer_norm(x, weight.shape, weight, bias, eps),
    "attention": _attention,
    "conv": lambda x, weight, **window: _by_rank(functional, "conv{}d", x)(x, weight, **window),
    "conv_input_gradient": lambda g, w, x, **window: _by_rank(grad, "conv{}d_input", x)(x.shape, w, g, **window),
    "conv_weight_gradient": lambda g, x, w, **window: _by_rank(grad, "conv{}d_weight", x)(x, w.shape, g, **window),
    "max_pool": _max_pool,
    "max_pool_gradient": _gradient_of(_max_pool),
    "avg_pool": _avg_pool,
    "avg_pool_gradient": _gradient_of(_avg_pool),
    "contract": _contract,
    "pad": _pad,
    "crop": padding.crop,
}
