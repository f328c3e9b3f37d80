"""Users' own code on a task: their ops, and calls of pickled functions. It gets NumPy arrays that it cannot change."""

import importlib
import io
import pickle
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import numpy as np

from eagerly_core import errors
from eagerly_core.ops import dtypes, shapes
from eagerly_core.ops.kernel_context import KernelContext
from eagerly_core.ops.op import ANY_NUMBER, Op
from eagerly_core.ops.specs import SCALAR_TYPES, UNKNOWN, Array, Spec, TupleValue, describe, is_supported
from eagerly_core.trees import map_leaves

MAX_TRACEBACK_CHARACTERS = 100_000

CUSTOM_OPS: dict[str, Op] = {}
"""By `module:function#fingerprint`."""

IN_USER_CODE = ContextVar("eagerly.in_user_code", default=False)
"""A call from inside a call would wait behind it for ever."""


class Slot(NamedTuple):
    """Stands for a tensor in what a call returns. Workers pickle it by name, so it must stay in this module."""

    at: int


def define(name: str, fn: Callable[..., Any], shape_rule: Callable[..., Any], dtype_rule: dtypes.DTypeRule) -> Op:
    def kernel(*operands: Any, **attributes: Any) -> Any:
        expected = op.infer(list(map(describe, operands)), attributes)
        result = _run_user_code(lambda: fn(*map(_read_only, operands), **attributes))
        if not expected.parts:
            return _checked_result(result, expected)
        if not isinstance(result, tuple | list) or len(result) != len(expected.parts):
            raise errors.InvalidArgumentError(
                f"it must give a tuple of {len(expected.parts)} arrays, as its shape= says"
            )
        return TupleValue(_checked_result(*pair) for pair in zip(result, expected.parts, strict=True))

    op = CUSTOM_OPS[name] = Op(name, kernel, ANY_NUMBER, "", shape_rule, dtype_rule, is_custom=True)
    return op


def find(name: str, may_import: bool) -> Op:
    """An op that is not here fails when it runs, since that is the worker's lack and no fault of the program."""
    module, advice = name.partition(":")[0], f"Start the worker with --import {name.partition(':')[0]}"
    if module == "__main__":
        advice = "Move it out of the main script into a module, or use eagerly.call"
    elif name not in CUSTOM_OPS and may_import:
        try:
            _run_user_code(lambda: importlib.import_module(module))
        except errors.EagerlyError as error:
            advice = f"Importing {module} raised {error}"

    if any(known.startswith(name.partition("#")[0] + "#") for known in CUSTOM_OPS):
        advice = "It has another version of it. Give both the same code, and restart the worker"

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise errors.NotFoundError(f"it does not have this op. {advice}")

    return CUSTOM_OPS.get(name) or Op(name, refuse, ANY_NUMBER, "", shapes.scalar, dtypes.index, is_custom=True)


def call(context: KernelContext, payload: Any, *operands: Any) -> TupleValue:
    """Gives the pickled result, with slots for its arrays, and then the arrays."""
    import cloudpickle

    if not context.allows_python:
        raise errors.PermissionDeniedError("it runs no Python from clients. Start it with --allow-python and a token")
    arrays: list[Array] = []

    def unpickle_and_call() -> bytes:
        fn, args, kwargs = _Unpickler(*map(context.backend.to_host, (payload, *operands))).load()
        structure = map_leaves(fn(*args, **kwargs), extract_array)
        return bytes(cloudpickle.dumps(structure))

    def extract_array(leaf: Any) -> Any:
        if not (type(leaf) in (np.ndarray, *SCALAR_TYPES) or isinstance(leaf, np.generic)):
            return leaf  # A subclass, such as a masked array, would lose its meaning.
        if not is_supported(np.asarray(leaf).dtype):
            return leaf
        arrays.append(np.asarray(leaf).copy())  # The function may keep it, and change it later.
        return Slot(len(arrays) - 1)

    return TupleValue((np.frombuffer(_run_user_code(unpickle_and_call), np.uint8), *arrays))


class _Unpickler(pickle.Unpickler):
    def __init__(self, payload: Any, *arrays: Array) -> None:
        super().__init__(io.BytesIO(payload))
        self._arrays = arrays

    def persistent_load(self, position: int) -> Any:
        return _read_only(self._arrays[position])


def _run_user_code(action: Callable[[], Any]) -> Any:
    token = IN_USER_CODE.set(True)
    try:
        return action()
    except BaseException as error:  # SystemExit too, which must not end the engine.
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))[-MAX_TRACEBACK_CHARACTERS:]
        message = f"{type(error).__name__}, on that task:\n{text.rstrip()}".encode(errors="backslashreplace").decode()
        raise errors.class_like(error, errors.UnknownError)(message) from None
    finally:
        IN_USER_CODE.reset(token)


def _read_only(operand: Any) -> Any:
    if type(operand) in SCALAR_TYPES:
        return operand
    view = np.asarray(operand).view()
    view.flags.writeable = False
    return view


def _checked_result(result: Any, expected: Spec) -> Array:
    array = np.asarray(result)
    pairs = zip(expected.shape, array.shape, strict=False)
    has_shape = array.ndim == len(expected.shape) and all(length in (UNKNOWN, actual) for length, actual in pairs)
    if not has_shape or not is_supported(array.dtype) or not dtypes.fits(array.dtype, expected.dtype):
        raise errors.InvalidArgumentError(
            f"it gave {describe(array)} where its rules said {expected}. Correct shape= or dtype= in its @op"
        )
    return array.astype(expected.dtype)  # A copy, since the kernel may keep it.
