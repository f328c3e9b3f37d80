"""Implements `eg.call`, which runs an arbitrary Python function on a task.

The function and its arguments are pickled into the first operand of a "call" op. Tensors are left out of the pickle and
passed as further operands, so their data does not pass through the client. The result returns in the same form: a
pickle in which a `Slot` marks the position of each tensor, followed by those tensors.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from eagerly.runtime.dispatch import dispatch, unpack_tuple
from eagerly.runtime.operations import operation
from eagerly.runtime.state import CURRENT
from eagerly.tensors.tensor import Tensor
from eagerly_core import trees
from eagerly_core.errors import FailedPreconditionError, InvalidTypeError
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.python import IN_USER_CODE, Slot


def call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a Python function on a task, and wait for it to return.

    The function runs where an op with the same tensor arguments would run, so use `device` to choose a task. A worker
    accepts the call only if it was started with `allow_python`.

    Args:
        fn: The function, which is sent with cloudpickle.
        *args: The positional arguments for `fn`. Tensors arrive as read-only NumPy arrays, and the rest are pickled.
        **kwargs: The keyword arguments for `fn`, which are sent in the same way.

    Returns:
        The function's result. NumPy arrays and numbers, including those in tuples, lists and dicts, become tensors that
        stay on the task. Anything else is pickled and sent back.

    Raises:
        FailedPreconditionError: `call` was used in a traced function, or in a function that `call` is running.
        InvalidTypeError: `fn` is not callable, or it or an argument cannot be pickled.

    Example:
        ```python
        median = eg.call(np.median, xp.asarray([1.0, 2.0, 9.0]))
        assert float(median) == 2
        ```
    """
    if CURRENT.get().trace is not None:
        raise FailedPreconditionError("A traced function cannot use call(), whose result shapes are unknown. Use @op.")
    if IN_USER_CODE.get():
        raise FailedPreconditionError("A function that call() runs cannot use call(). Call the other directly.")
    if not callable(fn):
        raise InvalidTypeError(f"call() takes a callable, not {fn!r}.")
    pickler = _CallPickler(payload := io.BytesIO())
    try:
        pickler.dump((fn, args, kwargs))
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        reraise_if_from_signal_handler(error)
        raise InvalidTypeError(f"call() cannot pickle this function or its arguments: {error}.") from error
    results = dispatch(operation("call"), np.frombuffer(payload.getbuffer(), np.uint8), *pickler.tensors)
    pickled_result, *tensors = map(Tensor, unpack_tuple(results))
    result = pickle.loads(pickled_result.numpy().data)
    return trees.map_leaves(result, lambda leaf: tensors[leaf.at] if type(leaf) is Slot else leaf, _split_result)


def _split_result(value: Any, depth: int) -> tuple[trees.Layout | None, Any]:
    """Treat a `Slot` as a leaf, although it is a named tuple."""
    return (None, value) if type(value) is Slot else trees.split_builtin(value, depth)


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that collects each tensor in `tensors`, and writes only the tensor's position in that list."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1
