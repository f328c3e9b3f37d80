"""The kernels of key ops, by which a task reads and writes tensors in the coordinator's key-value store.

The coordinator is eagerly's server for state that tasks share. Each kernel reaches it through `context.keys()`.

A tensor is stored as the bytes of its elements, in row-major order, without its dtype or shape.
"""

from typing import Any

import numpy as np

from eagerly_core.errors import InvalidArgumentError, NotFoundError
from eagerly_core.ops.kernel_context import KernelContext
from eagerly_core.ops.specs import Array, Shape, checked_spec


def insert(context: KernelContext, value: Array, *, key: str, overwrite: bool, **_: Any) -> None:
    """Store a tensor's bytes under a key."""
    context.keys().insert(key, context.backend.to_host(value).tobytes(), overwrite=overwrite)


def delete(context: KernelContext, *, key: str, **_: Any) -> None:
    """Delete a key and all keys that start with `key + "/"`."""
    context.keys().delete(key)


def get(context: KernelContext, *, key: str, shape: Shape, dtype: str, wait: bool, timeout: float | None) -> Array:
    """Read a key's bytes as a tensor of this shape and dtype. With `wait`, first wait until the key exists."""
    store = context.keys()
    data = store.get(key, min(timeout or np.inf, context.operation_timeout_s)) if wait else store.try_get(key)
    if data is None:
        raise NotFoundError(f"there is no key {key!r}")
    spec = checked_spec(dtype, shape)
    if len(data) != spec.size_bytes:
        raise InvalidArgumentError(f"the key {key!r} holds {len(data):,} bytes, and {spec} takes {spec.size_bytes:,}")
    return np.frombuffer(data, dtype).reshape(shape)


def increment(context: KernelContext, by: Any, *, key: str, **_: Any) -> Array:
    """Add `by` to the counter under a key, and return its new value as an int64 scalar."""
    return np.asarray(context.keys().increment(key, context.backend.to_host(by)), np.int64)
