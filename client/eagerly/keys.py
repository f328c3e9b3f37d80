"""Key ops, which read and write the coordinator's key-value store as tensors.

```python
import eagerly as eg
from eagerly import xp

with eg.LocalCluster({"worker": 1}) as cluster, eg.connect(cluster), eg.device("/job:worker/task:0"):
    eg.keys.insert("image/shape", xp.asarray([28, 28]))
    assert eg.keys.get("image/shape", 2, xp.int64).numpy().tolist() == [28, 28]
```

Unlike the methods of `Agent`, the coordinator's ordinary client, these functions are ops: they run on the task that the
device scope selects, they return without waiting, and they work inside traced functions. Each task runs them in order
with its other side effects, such as assignments to variables. An op's error is raised when its result is read, or by
`Context.sync` if it has no result.

A tensor is stored as the bytes of its elements in row-major order, without its dtype or shape.
"""

from __future__ import annotations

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

_NO_RESULT = ((), "int64")  # Every key op needs a shape and a dtype, even if nothing reads its result.


def insert(key: str, value: Any, *, overwrite: bool = False) -> None:
    """Queue an op that stores a value under a key.

    Args:
        key: The key to store the value under.
        value: A tensor or an array, or a `str` or `bytes`. A `str` is stored as UTF-8.
        overwrite: Replace the value if the key exists. Otherwise the op fails with `AlreadyExistsError`.
    """
    data = np.frombuffer(checked_value(value), np.uint8) if isinstance(value, str | bytes) else value
    _run_key_op("insert", key, *_NO_RESULT, as_tensor(data), overwrite=bool(overwrite))


def get(
    key: str, shape: Integers, dtype: DType, *, wait: bool = True, timeout: float | None = DEFAULT_WAIT_S
) -> Tensor:
    """Queue an op that reads a key's value as a tensor.

    Args:
        key: The key to read.
        shape: The shape of the result.
        dtype: The dtype of the result. The op fails with `InvalidArgumentError` unless the value has exactly as many
            bytes as a tensor of this shape and dtype.
        wait: Whether the task waits for the key to be inserted. If false, the op fails with `NotFoundError` when the
            key is absent.
        timeout: Seconds that the task waits for the key before the op fails with `DeadlineExceededError`. The operation
            timeout of the `Context` also limits the wait, and is the only limit if this is None.

    Returns:
        A tensor of the value's bytes. Reading it raises the op's error, if any.
    """
    seconds = None if timeout is None else Deadline(timeout).timeout  # `Deadline` rejects an invalid timeout.
    return Tensor(
        _run_key_op("get", key, integers(shape, "A length"), dtype_name(dtype), wait=bool(wait), timeout=seconds)
    )


def increment(key: str, by: int | Tensor = 1) -> Tensor:
    """Queue an op that atomically adds to a counter, as `Agent.increment` does.

    Args:
        key: The key of the counter, whose value is an integer in decimal text. An absent key counts as 0.
        by: The amount to add: an integer, or a scalar tensor of an integer dtype.

    Returns:
        The counter's new value, as a scalar `int64` tensor.
    """
    return Tensor(_run_key_op("increment", key, (), "int64", by))


def delete(key: str) -> None:
    """Queue an op that deletes a key and all keys below it.

    Args:
        key: The key to delete. Deleting `"a"` also deletes `"a/b"`.
    """
    _run_key_op("delete", key, *_NO_RESULT)


def _run_key_op(name: str, key: str, shape: tuple[int, ...], dtype: str, *operands: Any, **attributes: Any) -> Any:
    """Issue the op `key_<name>`. `shape` and `dtype` describe its result."""
    return dispatch(operation(f"key_{name}", key=normal_key(key), shape=shape, dtype=dtype, **attributes), *operands)
