"""`call`: any Python function on a task, with its tensors passed and kept there."""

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
from eagerly_core.interrupts import reraise_interrupt
from eagerly_core.ops.python import IN_USER_CODE, Slot


def call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `fn` where an op on these tensors would run, and waits for it. A worker needs `allow_python`.

    Tensors arrive as read-only NumPy arrays. The NumPy arrays and numbers that it returns, also in tuples, lists and
    dicts, become tensors on that task. Anything else comes back by pickling.
    """
    if CURRENT.get().trace is not None:
        raise FailedPreconditionError("A traced function cannot use call(), whose results have no rule. Use @op.")
    if IN_USER_CODE.get():
        raise FailedPreconditionError("A function that call() runs cannot use call(). Call the other directly.")
    if not callable(fn):
        raise InvalidTypeError(f"call() takes something to call, not {fn!r}.")
    pickler = _CallPickler(payload := io.BytesIO())
    try:
        pickler.dump((fn, args, kwargs))
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        reraise_interrupt(error)
        raise InvalidTypeError(f"call() cannot pickle this function or its arguments: {error}.") from error
    results = dispatch(operation("call"), np.frombuffer(payload.getbuffer(), np.uint8), *pickler.tensors)
    pickled_result, *tensors = map(Tensor, unpack_tuple(results))
    result = pickle.loads(pickled_result.numpy().data)
    return trees.map_leaves(result, lambda leaf: tensors[leaf.at] if type(leaf) is Slot else leaf, _split_result)


def _split_result(value: Any, depth: int) -> tuple[trees.Layout | None, Any]:
    """Treat a `Slot` as a leaf, although it is a named tuple."""
    return (None, value) if type(value) is Slot else trees.split_builtin(value, depth)


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1
