"""Runs users' Python code on a task: custom ops (`eagerly.op`) and calls of pickled functions (`eagerly.call`).

A task is a process that runs ops for clients. Its values are immutable, so user code receives read-only NumPy views,
and the arrays that user code returns are copied. Any exception that it raises becomes an `EagerlyError` whose message
contains the traceback. The messages here are fragments, to which the names of the op and the task are added later.
"""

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
from eagerly_core.ops.op import ANY_NUMBER, Kernel, Op
from eagerly_core.ops.specs import SCALAR_TYPES, UNKNOWN, Array, Spec, TupleValue, describe, is_supported
from eagerly_core.trees import map_leaves

MAX_TRACEBACK_CHARACTERS = 100_000

CUSTOM_OPS: dict[str, Op] = {}
"""The custom ops that this process has defined, keyed by names of the form `module:function#fingerprint`.

The fingerprint distinguishes different versions of one function.
"""

IN_USER_CODE = ContextVar("eagerly.in_user_code", default=False)
"""True while user code runs. A nested `eagerly.call` is refused, since it would wait for the outer one for ever."""


class Slot(NamedTuple):
    """The placeholder for an array in the pickled result of a call. `at` is the array's position among the results.

    Workers pickle this class by name, so its name and its module are part of the wire protocol.
    """

    at: int


def define(name: str, fn: Callable[..., Any], shape_rule: Callable[..., Any], dtype_rule: dtypes.DTypeRule) -> Op:
    """Register and return a custom op, whose kernel calls `fn` and checks the result against the two rules."""

    def kernel(*operands: Any, **attributes: Any) -> Any:
        expected = op.infer(list(map(describe, operands)), attributes)
        result = _run_user_code(lambda: fn(*map(_read_only, operands), **attributes))
        if not expected.parts:  # The op has a single result.
            return _checked_result(result, expected)
        if not isinstance(result, tuple | list) or len(result) != len(expected.parts):
            raise errors.InvalidArgumentError(
                f"it must give a tuple of {len(expected.parts)} arrays, as its shape= says"
            )
        return TupleValue(_checked_result(*pair) for pair in zip(result, expected.parts, strict=True))

    op = CUSTOM_OPS[name] = _custom_op(name, kernel, shape_rule, dtype_rule)
    return op


def find(name: str, may_import: bool) -> Op:
    """Return the custom op of this name. With `may_import`, first import its module if the op is not registered.

    For an unknown op, this returns a stub whose kernel raises NotFoundError. The client's program is valid and only
    this worker lacks the code, so only this op should fail, and not the client's whole connection.
    """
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

    return CUSTOM_OPS.get(name) or _custom_op(name, refuse, shapes.scalar, dtypes.index)


def _custom_op(name: str, kernel: Kernel, shape_rule: Callable[..., Any], dtype_rule: dtypes.DTypeRule) -> Op:
    return Op(
        name, kernel, ANY_NUMBER, attribute_names="", shape_rule=shape_rule, dtype_rule=dtype_rule, is_custom=True
    )


def call(context: KernelContext, payload: Any, *operands: Any) -> TupleValue:
    """Unpickle a function and its arguments from `payload`, and call it. `operands` are its tensor arguments.

    Returns:
        The pickled result, in which each array is replaced by a `Slot`, followed by those arrays.
    """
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
            return leaf  # This includes subclasses: a masked array would lose its mask if it became a tensor.
        if not is_supported(np.asarray(leaf).dtype):
            return leaf
        arrays.append(np.asarray(leaf).copy())  # The function may keep the array and change it later.
        return Slot(len(arrays) - 1)

    return TupleValue((np.frombuffer(_run_user_code(unpickle_and_call), np.uint8), *arrays))


class _Unpickler(pickle.Unpickler):
    """Unpickles a call, in which each tensor argument is a persistent id that gives its position in `arrays`."""

    def __init__(self, payload: Any, *arrays: Array) -> None:
        super().__init__(io.BytesIO(payload))
        self._arrays = arrays

    def persistent_load(self, position: int) -> Any:
        return _read_only(self._arrays[position])


def _run_user_code(action: Callable[[], Any]) -> Any:
    """Return `action()`, and convert any exception to an `EagerlyError` that contains the user's traceback."""
    token = IN_USER_CODE.set(True)
    try:
        return action()
    except BaseException as error:  # This includes SystemExit, which must not end the thread that runs ops.
        frames = error.__traceback__
        # Skip this module's own frames, so that the traceback starts in the user's code.
        while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))[-MAX_TRACEBACK_CHARACTERS:]
        message = f"{type(error).__name__}, on that task:\n{text.rstrip()}".encode(errors="backslashreplace").decode()
        raise errors.class_like(error, errors.UnknownError)(message) from None
    finally:
        IN_USER_CODE.reset(token)


def _read_only(operand: Any) -> Any:
    """Return a view of an array that cannot be written to, or a Python scalar unchanged."""
    if type(operand) in SCALAR_TYPES:
        return operand
    view = np.asarray(operand).view()
    view.flags.writeable = False
    return view


def _checked_result(result: Any, expected: Spec) -> Array:
    """Check a custom op's result against the spec that its rules inferred, and return a copy in that dtype."""
    array = np.asarray(result)
    pairs = zip(expected.shape, array.shape, strict=False)
    has_shape = array.ndim == len(expected.shape) and all(length in (UNKNOWN, actual) for length, actual in pairs)
    if not has_shape or not is_supported(array.dtype) or not dtypes.fits(array.dtype, expected.dtype):
        raise errors.InvalidArgumentError(
            f"it gave {describe(array)} where its rules said {expected}. Correct shape= or dtype= in its @op"
        )
    return array.astype(expected.dtype)  # This copies the array, because the user's function may keep it.
