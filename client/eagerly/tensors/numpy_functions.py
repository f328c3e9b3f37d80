"""Runs NumPy's functions on tensors, so that `np.mean(x)` reads the tensor and returns a NumPy value.

Many of NumPy's functions call their argument's method of the same name if it has one. `np.mean(x)` would then return a
tensor, and would pass arguments such as `out` that the method does not take. So NumPy's implementation of such a
function is given a wrapper without methods in place of the tensor. Every other function gets the tensor itself, which
lets `np.shape(x)` and `np.result_type(x)` answer without a read.
"""

import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from eagerly.runtime.dispatch import TensorBase
from eagerly_core import trees

_NAMES = """
    all amax amin any argmax argmin argsort around clip cumprod cumsum imag max mean min moveaxis nonzero prod real
    repeat reshape round squeeze std sum swapaxes take transpose var
"""
_METHOD_CALLERS = frozenset(getattr(np, name) for name in _NAMES.split())
"""The functions that look for a method or a property of `ArrayMethods` on their first argument."""

_FIRST_PARAMETERS = ("a", "val")  # The names that those functions give to that argument.
_ANY_ARRAY = np.empty(0)


class _WithoutMethods:
    """A tensor that NumPy can only convert to an array or pass to a ufunc.

    The tensor is not simply read in advance, because a gradient tape must see the result of a ufunc such as `np.sum`'s.
    """

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self._tensor.__array__(dtype, copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        operands = [self._tensor if operand is self else operand for operand in inputs]
        return self._tensor.__array_ufunc__(ufunc, method, *operands, **options)


def call(function: Any, types: Collection[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Implement `Tensor.__array_function__`. `types` are the arguments' classes that define that method."""
    if not all(map(_uses_numpy_implementation, types)):
        return _defer_to_other_library(function, args, kwargs)
    if function in _METHOD_CALLERS:
        args = (*map(_hide_methods, args[:1]), *args[1:])
        kwargs = {name: _hide_methods(value) if name in _FIRST_PARAMETERS else value for name, value in kwargs.items()}
    # An array's `__array_function__` runs NumPy's own implementation, without dispatching on the arguments again.
    return _ANY_ARRAY.__array_function__(function, (np.ndarray,), args, kwargs)


def hide_from_masked_arrays() -> None:
    """Raise AttributeError if `numpy.ma` called the method that calls this, so that it converts the tensor instead.

    `np.ma.reshape` and `np.ma.transpose` try their argument's method first, and do not use `__array_function__`.
    """
    caller = sys._getframe(1).f_back
    if caller is not None and caller.f_globals.get("__name__") == "numpy.ma.core":
        raise AttributeError("numpy.ma must convert a tensor to an array.")


def _uses_numpy_implementation(cls: Any) -> bool:
    return issubclass(cls, TensorBase) or cls.__array_function__ is np.ndarray.__array_function__


def _hide_methods(value: Any) -> Any:
    return _WithoutMethods(value) if isinstance(value, TensorBase) else value


def _defer_to_other_library(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the function with NumPy arrays in place of the tensors, which a library such as Dask does not know."""
    leaves: list[Any] = []
    structure = trees.flatten((args, kwargs), leaves, trees.split_builtin)
    if not any(isinstance(leaf, TensorBase) for leaf in leaves):  # Calling the function again would never end.
        return NotImplemented
    arrays = (np.asarray(leaf) if isinstance(leaf, TensorBase) else leaf for leaf in leaves)
    args, kwargs = trees.rebuild(structure, arrays)
    return function(*args, **kwargs)
