"""The kernels of key ops. A tensor is stored as its elements' bytes, in row-major order."""

from typing import Any

import numpy as np

from eagerly_core.errors import InvalidArgumentError, NotFoundError
from eagerly_core.ops.hosts import Host
from eagerly_core.ops.specs import Array, Shape, checked_spec


def insert(host: Host, value: Array, *, key: str, overwrite: bool, **_: Any) -> None:
    host.keys().insert(key, host.backend.to_host(value).tobytes(), overwrite=overwrite)


def delete(host: Host, *, key: str, **_: Any) -> None:
    host.keys().delete(key)


def get(host: Host, *, key: str, shape: Shape, dtype: str, wait: bool, timeout: float | None) -> Array:
    store = host.keys()
    data = store.get(key, min(timeout or np.inf, host.operation_timeout_s)) if wait else store.try_get(key)
    if data is None:
        raise NotFoundError(f"there is no key {key!r}")
    spec = checked_spec(dtype, shape)
    if len(data) != spec.size_bytes:
        raise InvalidArgumentError(f"the key {key!r} holds {len(data):,} bytes, and {spec} takes {spec.size_bytes:,}")
    return np.frombuffer(data, dtype).reshape(shape)


def increment(host: Host, by: Any, *, key: str, **_: Any) -> Array:
    return np.asarray(host.keys().increment(key, host.backend.to_host(by)), np.int64)
