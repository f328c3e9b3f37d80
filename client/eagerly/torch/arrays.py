"""Converts tensors and dtypes between torch and NumPy."""

from typing import Any

import numpy as np
import torch

from eagerly.tensors import dlpack
from eagerly_core.errors import UnimplementedError
from eagerly_core.ops.specs import ALL_DTYPE_NAMES, DTYPES, Array, DType


def numpy_dtype(dtype: Any) -> DType:
    """Return NumPy's equivalent of a torch dtype, or raise UnimplementedError if eagerly has none."""
    name = str(dtype).removeprefix("torch.")
    if name not in ALL_DTYPE_NAMES:
        raise UnimplementedError(f"eagerly does not have the dtype {name}")
    return DTYPES[name]


def to_numpy(tensor: Any) -> Array:
    """Return the values of a torch tensor on any device. The array may share the tensor's memory."""
    numpy_dtype(tensor.dtype)
    return dlpack.from_producer(tensor.detach().cpu().resolve_conj().resolve_neg(), copy=None)


def to_torch(array: Array) -> Any:
    """Return a torch tensor that holds a copy of an array."""
    return torch.from_dlpack(dlpack.to_capsule(np.array(array, order="C"), max_version=None))
