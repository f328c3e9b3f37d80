"""Key ops: the coordinator's keys as tensors, on whichever task the scope names, eagerly or inside a function.

They are side effects, so each task runs them in order with its variables' ops. A tensor is stored as its elements'
bytes, in row-major order.
"""

from typing import Any

import numpy as np

from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.operations import operation
from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import Integers, as_tensor, integers
from eagerly_coordination.agent.joining import DEFAULT_WAIT_S
from eagerly_coordination.checks import checked_value, normal_key
from eagerly_core.ops.specs import DType, dtype_name
from eagerly_core.waiting import Deadline

__all__ = ["delete", "get", "increment", "insert"]


def insert(key: str, value: Any, *, overwrite: bool = False) -> None:
    """Stores a tensor, or the bytes of a str or bytes. Fails with AlreadyExistsError unless `overwrite`."""
    data = np.frombuffer(checked_value(value), np.uint8) if isinstance(value, str | bytes) else value
    _run_key_op("insert", key, (), "int64", as_tensor(data), overwrite=bool(overwrite))


def get(
    key: str, shape: Integers, dtype: DType, *, wait: bool = True, timeout: float | None = DEFAULT_WAIT_S
) -> Tensor:
    """The key's bytes as a tensor. Without `wait`, an absent key fails with NotFoundError."""
    seconds = None if timeout is None else Deadline(timeout).timeout
    return Tensor(
        _run_key_op("get", key, integers(shape, "A length"), dtype_name(dtype), wait=bool(wait), timeout=seconds)
    )


def increment(key: str, by: int | Tensor = 1) -> Tensor:
    """Adds to the key's decimal integer, as `Agent.increment` does, and gives the sum."""
    return Tensor(_run_key_op("increment", key, (), "int64", by))


def delete(key: str) -> None:
    """Deletes the key and everything below it."""
    _run_key_op("delete", key, (), "int64")


def _run_key_op(name: str, key: str, shape: tuple[int, ...], dtype: str, *operands: Any, **attributes: Any) -> Any:
    return dispatch(operation(f"key_{name}", key=normal_key(key), shape=shape, dtype=dtype, **attributes), *operands)
