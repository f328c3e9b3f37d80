"""The `Tensor` class and its views.

Values on tasks are immutable, and the client names each value by a handle. A tensor is a mutable reference to one
handle. An in-place operator or an item assignment issues an op that computes a new value, and then replaces the handle
inside the tensor. Results that were computed from the old value therefore never change.

A basic slice is a `View`, which holds its root tensor and one index. A write to the view is issued as a write to the
root. A read of the view selects from the root again if the root's handle has changed since the last read.

Subclasses (views and variables) change how a tensor is read and written by overriding `_handle`, `_view`, `_write`,
`_write_at` and `_share_memory`. No lock guards a tensor, so concurrent in-place updates can overwrite each other.

Users see every attribute of a tensor, so its internal state has private names. Other modules of the client reach that
state through the functions at the end of this module, such as `handle_of`.
"""

from __future__ import annotations

import functools
import importlib
import math
import operator
from collections.abc import Callable, Collection, Generator, Iterator
from types import ModuleType
from typing import Any, Self, TypeVar

import numpy as np

from eagerly.runtime import dispatch as dispatching
from eagerly.runtime.copies import fetch, fetch_async, try_fetch
from eagerly.runtime.dispatch import TensorBase, dispatch, refuse_symbols
from eagerly.runtime.handles import CustomHandle, Handle, TensorMeta
from eagerly.runtime.operations import ALIAS, COPY, DEEP_COPY, MAX_OPERATIONS, Operation, operation
from eagerly.runtime.scopes import Device, device_at, set_temporarily
from eagerly.runtime.scopes import device as device_scope
from eagerly.runtime.state import CURRENT, TAPES, DeviceHandler, export
from eagerly.streams.local import LocalStream
from eagerly.tensors import dlpack, indices, numpy_functions
from eagerly.tensors.indices import Index
from eagerly.tensors.methods import ArrayMethods
from eagerly_core import errors
from eagerly_core.ops import dtypes, indexing
from eagerly_core.ops.specs import DTYPE_NAMES, UNKNOWN, Array, DType, Shape, category

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
MAX_SHOWN_ELEMENTS = 1000
REPR_TIMEOUT_S = 1.0
RAGGED: Shape = (UNKNOWN,)
"""The placeholder shape of a tensor on a parallel device whose components differ in rank. Compare it with `is`."""

Number = TypeVar("Number", bound=complex)
Operator = Callable[["Tensor", Any], "Tensor"]

_OPERATOR_NAMES = """
    add bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor divide equal floor_divide greater
    greater_equal less less_equal matmul multiply not_equal pow remainder subtract
"""
_ANY = operation("any", axis=None, keepdims=False)
_OPERATORS_BY_UFUNC = {getattr(np, name): operation(name) for name in _OPERATOR_NAMES.split()}


def apply(op: Operation, inputs: tuple[Any, ...]) -> Tensor:
    """Issue an op, and return its result as a tensor."""
    tensor = TensorBase.__new__(Tensor)
    tensor._handle = dispatching.dispatch_tuple(op, inputs)
    return tensor


def _unary_operator(name: str) -> Callable[[Tensor], Tensor]:
    """Return the special method that applies the named op to a tensor."""
    op = operation(name)
    return lambda self: apply(op, (self,))


def _binary_operator(name: str) -> Operator:
    """Return the special method that applies the named op to a tensor and a right operand."""
    op = operation(name)
    return lambda self, other: apply(op, (self, other))


def _operator_forms(name: str) -> tuple[Operator, Operator, Operator]:
    """Return an operator's plain, reflected and in-place methods, such as `__add__`, `__radd__` and `__iadd__`."""
    op, colocated = operation(name), operation(name, colocated=True)
    return (
        _binary_operator(name),
        lambda self, other: apply(op, (other, self)),
        lambda self, other: self._apply_in_place(colocated, other),
    )


def _equality_operator(name: str) -> Callable[[Tensor, Any], Any]:
    """Return `__eq__` or `__ne__`. The method defers to Python for an operand that is not array-like, such as None."""
    op = operation(name)
    return lambda self, other: apply(op, (self, other)) if _is_array_like(other) else NotImplemented


def _meta_of(tensor: Tensor) -> TensorMeta:
    """Return `tensor._meta`, without the cost of that property for a plain tensor."""
    meta: TensorMeta = tensor._handle.meta if type(tensor) is Tensor else tensor._meta
    return meta


def _shape_of(tensor: Tensor) -> Shape:
    shape = _meta_of(tensor).spec.shape
    if shape is RAGGED:
        raise errors.InvalidArgumentError("This tensor has no shape, since its components differ in rank.")
    return shape


def _is_array_like(value: Any) -> bool:
    return isinstance(value, (TensorBase, int, float, complex, list, tuple)) or hasattr(value, "__array__")


@functools.cache
def _namespace() -> ModuleType:
    """Return `eagerly.xp`, which the array API standard requires a tensor to know.

    That module is in a higher layer and imports this one, so it is looked up by name.
    """
    return importlib.import_module("eagerly.xp")


def _report_read(handle: Handle | None, data: Any, is_ufunc_result: bool = False) -> None:
    """Tell the open gradient tapes that `data` was read from a value.

    A gradient cannot flow through NumPy or Python numbers, so a tape uses this to detect when `data` is later passed to
    an op.
    """
    for tape in TAPES.get():
        tape.record_read(handle, data, is_ufunc_result)


class Tensor(TensorBase, ArrayMethods["Tensor"]):
    """An array on a local or remote device.

    Create a tensor with `xp.asarray` or any other function of `eagerly.xp`, not by calling this class. Tensors support
    the operators and the indexing of the Python array API standard, and NumPy's common methods, such as `sum`.

    An op is queued on its device and returns at once. Only reading a value waits, for example with `numpy()` or
    `float()`. The dtype, shape and device are known without waiting. In a coroutine, `await tensor` returns what
    `numpy()` does, and lets the event loop run in the meantime.

    ```python
    from eagerly import xp

    x = xp.asarray([1.0, 2.0, 3.0])
    y = x * 2
    y[0] = 0
    assert y.numpy().tolist() == [0.0, 4.0, 6.0]
    ```
    """

    __slots__ = ()
    __array_priority__ = 100  # SciPy's and pandas' operators then leave `other + tensor` to `Tensor.__radd__`.

    @property
    def dtype(self) -> DType:
        """The data type of the elements, as a NumPy dtype."""
        return _meta_of(self).spec.dtype

    @property
    def shape(self) -> Shape:
        """The length of each axis.

        Inside a traced function, a length is None if it depends on data or the `input_signature` leaves it open. It is
        also None if it differs between the components of a tensor on a `ParallelDevice`.

        Raises:
            InvalidArgumentError: The tensor is on a `ParallelDevice`, and its components differ in rank.
        """
        return _shape_of(self)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(_shape_of(self))

    @property
    def size(self) -> int:
        """The number of elements, or None if any length in `shape` is None."""
        size: int = UNKNOWN if UNKNOWN in self._meta.spec.shape else math.prod(self.shape)
        return size

    @property
    def device(self) -> Device:
        """The device that holds the value. It is a string with the device's full name, and can open a `with` block."""
        device = self._meta.device
        return device_at(device) if device else self._handle.locate()

    @property
    def T(self) -> Tensor:
        """The transpose of a matrix, as a new tensor.

        Raises:
            InvalidArgumentError: The tensor does not have exactly two axes.
        """
        if self.ndim != 2:
            raise errors.InvalidArgumentError(
                f".T is for matrices, and the shape is {self.shape}. Use .mT or xp.permute_dims."
            )
        return self.mT

    @property
    def mT(self) -> Tensor:
        """A new tensor with the last two axes swapped, which transposes each matrix in a stack.

        Raises:
            InvalidArgumentError: The tensor has fewer than two axes.
        """
        rank = self.ndim
        if rank < 2:
            raise errors.InvalidArgumentError(f"A transpose needs two dimensions, and the shape is {self.shape}.")
        return Tensor(dispatch(operation("permute_dims", axes=(*range(rank - 2), rank - 1, rank - 2)), self))

    def numpy(self, timeout: float | None = None) -> Array:
        """Wait for the value to be computed, and return a copy of it.

        Args:
            timeout: Seconds to wait. With None, wait for as long as the tensor's task is alive.

        Returns:
            A new NumPy array. Writing to it does not change the tensor.

        Raises:
            DeadlineExceededError: The value did not arrive in time.
            EagerlyError: An op that the value depends on failed, or its task was lost. That failure is raised here.
        """
        handle, array = self._fetch(timeout)
        _report_read(handle, array)
        return array

    def to_device(self, device: str | DeviceHandler, /, *, stream: None = None) -> Tensor:
        """Copy the tensor to a device.

        Between two workers, the data goes directly from one to the other, without passing through the client.

        Args:
            device: A device name, such as `"/job:worker/task:0"`, or a custom device.
            stream: Ignored. The array API standard requires this argument.

        Returns:
            A new tensor on that device.
        """
        with device_scope(device):
            copy = Tensor(dispatch(COPY, self))
        return copy  # noqa: RET504  Compiled, a `return` inside the block would leak the tensor if an interrupt came.

    def __getitem__(self, key: Any) -> Tensor:
        """Index as NumPy does. A basic slice is a view, and one element or an advanced index is a copy."""
        index = indices.normalise(key, _shape_of(self))
        if index.is_element or index.is_advanced or index.is_empty:
            return Tensor(select(self, index))
        return self._view(index)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._write_at(indices.normalise(key, self.shape), value)

    def __len__(self) -> int:
        if not self.shape:
            raise errors.InvalidTypeError("A tensor with no dimensions has no length, and cannot be iterated over.")
        if self.shape[0] is UNKNOWN:
            raise errors.InvalidTypeError(
                "This tensor's length depends on data, or is None in an input_signature, so a trace cannot know it."
            )
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return _is_array_like(value) and bool(Tensor(dispatch(_ANY, self == value)))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._item(), digits)

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return bool(self._item())

    def __int__(self) -> int:
        return int(self._item())

    def __float__(self) -> float:
        return self._read_number(float)

    def __complex__(self) -> complex:
        return self._read_number(complex)

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise errors.InvalidTypeError(f"Only one integer can be an index, and this is {self._meta.spec}.")
        return operator.index(self._item())

    def __await__(self) -> Generator[Any, None, Array]:
        return self._read_async().__await__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise errors.InvalidArgumentError("A tensor becomes a NumPy array only by a copy. Leave out copy=False.")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Handle a NumPy ufunc that was called with a tensor.

        A ufunc that implements an operator, as in `array + tensor`, is issued as an op and returns a tensor. Any other
        ufunc reads its tensor operands and returns a NumPy array.
        """
        if method == "__call__" and not options and ufunc in _OPERATORS_BY_UFUNC:
            return Tensor(dispatch(_OPERATORS_BY_UFUNC[ufunc], *inputs))
        # A ufunc writes to its `out` arrays, and `ufunc.at` writes to its first input.
        if any(isinstance(target, Tensor) for target in (*options.get("out", ()), *inputs[: method == "at"])):
            raise errors.InvalidTypeError("NumPy cannot write into a tensor. Assign the result: x[...] = ...")
        options = {name: option.numpy() if isinstance(option, Tensor) else option for name, option in options.items()}
        fetched = [operand._fetch() if isinstance(operand, Tensor) else (None, operand) for operand in inputs]
        result = getattr(ufunc, method)(*[value for _, value in fetched], **options)
        for output in result if isinstance(result, tuple) else [result]:
            if isinstance(output, np.ndarray | np.generic) and category(output.dtype) in "fc":
                for handle, _ in fetched:
                    _report_read(handle, output, is_ufunc_result=True)
        return result

    def __array_function__(self, function: Any, types: Collection[type], args: Any, kwargs: Any) -> Any:
        """Handle a NumPy function other than a ufunc, so that it does not call the tensor's method of the same name."""
        return numpy_functions.call(function, types, args, kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise errors.InvalidArgumentError(f"api_version is {api_version!r}. Use one of {', '.join(API_VERSIONS)}.")
        return _namespace()

    def __dlpack__(
        self,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export the tensor as a DLPack capsule.

        A local tensor shares its memory with the consumer until the tensor is next written. A remote tensor or a
        variable is copied, unless `copy` is False, which raises `BufferError`.
        """
        if stream is not None or tuple(dl_device or dlpack.CPU) != dlpack.CPU:
            raise dlpack.CannotShareError("A tensor is exported only to the CPU, and on no stream.")
        memory = None if copy else self._share_memory()
        if memory is not None and copy is None and min(memory.strides, default=0) < 0:
            memory = None  # torch aborts the process on a negative stride.
        if memory is None and copy is False:
            raise dlpack.CannotShareError(
                f"This {type(self).__name__} on {self.device} can be exported only as a copy. Leave out copy=False."
            )
        return dlpack.to_capsule(self.numpy() if memory is None else memory, max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__array_namespace__().asarray, (self.numpy(),)

    def __copy__(self) -> Tensor:
        return self._alias()

    def __deepcopy__(self, _: object) -> Tensor:
        return self.__copy__()

    def __format__(self, format_spec: str) -> str:
        return format(self._item(), format_spec) if format_spec else str(self)

    def __repr__(self) -> str:
        name, device = "Tensor" if isinstance(self, View) else type(self).__name__, self._meta.device
        if device is None:
            handle = self._handle
            shown = f"{handle.payload!r}, device='{handle.owner.name}'" if type(handle) is CustomHandle else "<traced>"
            return f"{name}({shown}, shape={self._meta.spec.shape}, dtype={self.dtype})"
        return f"{name}({self._preview(f'{name}(')}, shape={self.shape}, dtype={self.dtype}, device='{device.name}')"

    __abs__, __neg__, __pos__ = _unary_operator("abs"), _unary_operator("negative"), _unary_operator("positive")
    __invert__ = _unary_operator("bitwise_invert")
    __eq__, __ne__ = _equality_operator("equal"), _equality_operator("not_equal")
    __hash__ = TensorBase.__hash__
    __lt__, __le__ = _binary_operator("less"), _binary_operator("less_equal")
    __gt__, __ge__ = _binary_operator("greater"), _binary_operator("greater_equal")
    __add__, __radd__, __iadd__ = _operator_forms("add")
    __sub__, __rsub__, __isub__ = _operator_forms("subtract")
    __mul__, __rmul__, __imul__ = _operator_forms("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operator_forms("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operator_forms("floor_divide")
    __mod__, __rmod__, __imod__ = _operator_forms("remainder")
    __pow__, __rpow__, __ipow__ = _operator_forms("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operator_forms("matmul")
    __and__, __rand__, __iand__ = _operator_forms("bitwise_and")
    __or__, __ror__, __ior__ = _operator_forms("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operator_forms("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operator_forms("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operator_forms("bitwise_right_shift")

    @property
    def _meta(self) -> TensorMeta:
        """The dtype, shape and device. Unlike `_handle`, this property never issues an op."""
        meta: TensorMeta = self._handle.meta
        return meta

    @property
    def _storage(self) -> Tensor:
        """The tensor that stores this tensor's handle: a variable's cell, and otherwise the tensor itself."""
        return self

    def _alias(self) -> Tensor:
        """Return a new tensor with the current value, on the same device."""
        return Tensor(dispatch(ALIAS, self))

    def _handle_to_read(self) -> Any:
        """Return the `Handle` from which the value can be fetched, and tell the current trace that it is read."""
        handle = self._handle
        if type(handle) is CustomHandle:
            return Tensor._handle_to_read(export(handle))
        if type(handle) is not Handle:
            refuse_symbols([handle])
        if trace := CURRENT.get().trace:
            trace.note_read(self)
        return handle

    def _fetch(self, timeout: float | None = None) -> tuple[Handle, Array]:
        """Wait for the value, and return the handle that was read with a copy of its array. No tape is told."""
        handle = self._handle_to_read()
        return handle, fetch(handle, timeout)

    async def _read_async(self) -> Array:
        """Do the work of `numpy` without blocking the running event loop."""
        handle = self._handle_to_read()
        array = await fetch_async(handle)
        _report_read(handle, array)
        return array

    def _read_number(self, convert: Callable[[Any], Number]) -> Number:
        """Read the only element as a float or a complex number, and report the read to the open tapes.

        Reads as an int or a bool use `_item` and are not reported, because those types have no gradient to lose.
        """
        self._require_one_element()
        handle, array = self._fetch()
        number = convert(array.item())
        _report_read(handle, number)
        return number

    def _item(self) -> Any:
        """Wait for the only element, and return it as a Python scalar."""
        self._require_one_element()
        return self._fetch()[1].item()

    def _require_one_element(self) -> None:
        if self.size != 1:
            raise errors.InvalidTypeError(
                f"A tensor of shape {self.shape} is not one number. Reduce it, as with xp.all, or call .numpy()."
            )

    def _preview(self, prefix: str) -> str:
        """Format the elements for `repr`, indenting continuation lines by the length of `prefix`.

        Debuggers and loggers call `repr`, so this method waits at most `REPR_TIMEOUT_S` and shows a placeholder instead
        of raising an op's error.
        """
        if self.size > MAX_SHOWN_ELEMENTS or CURRENT.get().trace is not None:
            return "..."
        try:
            value = try_fetch(self._handle, REPR_TIMEOUT_S)
        except errors.EagerlyError as error:
            return "<pending>" if isinstance(error, TimeoutError) else "<failed>"
        return np.array2string(value, separator=", ", prefix=prefix) if isinstance(value, np.ndarray) else "<failed>"

    def _share_memory(self) -> Array | None:
        """Mark the tensor's memory as shared with another library, and return the array that owns that memory.

        Return None if the memory cannot be shared, because the tensor is not local or a trace or a tape is open.
        """
        if not isinstance(getattr(self._handle, "stream", None), LocalStream) or CURRENT.get().trace or TAPES.get():
            return None
        if not self._meta.is_shared:
            # The other library may write to the memory, so no other tensor may use it. The task skips the copy
            # of a large array that nothing else refers to.
            self._handle = dispatch(DEEP_COPY, self)
            self._handle = dlpack.adopt(dlpack.memory_of(self._handle))
        return dlpack.memory_of(self._handle)

    def _view(self, index: Index) -> Tensor:
        """Return the view that a basic index selects."""
        return View(self, index)

    def _apply_in_place(self, op: Operation, other: Any) -> Self:
        """Implement an in-place operator such as `+=`. The tensor keeps its dtype, shape and device."""
        result = Tensor(dispatch(op, self, other))
        own_spec, result_spec = self._meta.spec, result._meta.spec
        if result_spec != own_spec:
            if result_spec.shape != own_spec.shape or not dtypes.fits(result_spec.dtype, own_spec.dtype):
                raise errors.InvalidTypeError(
                    f"An in-place operator cannot turn {own_spec} into {result_spec}. Write `x = x + y` for `x += y`."
                )
            result = Tensor(dispatch(operation("astype", colocated=True, dtype=DTYPE_NAMES[own_spec.dtype]), result))
        self._write(result)
        if TAPES.get():
            # Reading a view's handle selects from the root again, which must happen while the tape is still open.
            self._storage._handle  # noqa: B018
        return self

    def _write(self, value: Tensor) -> None:
        """Replace the whole value with `value`, which has the same dtype and shape."""
        # `body` identifies the traced function, branch or loop body in which a value was created.
        if getattr(value._handle, "body", None) is not getattr(self._handle, "body", None):
            raise errors.FailedPreconditionError(
                "A traced function, branch or loop body cannot change a tensor that it captured. Pass the tensor as an "
                "argument or as the loop's state, or use a Variable."
            )
        self._handle = value._handle

    def _write_at(self, index: Index, value: Any) -> None:
        """Implement `self[index] = value` for a normalised index."""
        pattern, operands = index.pattern, index.operands
        self._write(Tensor(dispatch(operation("setitem", colocated=True, pattern=pattern), self, value, *operands)))


class View(Tensor):
    """A basic slice of a tensor. As in NumPy, it reflects changes to its root, and a write to it changes the root.

    A view of a view has the same root, with the two indices composed into one.
    """

    __slots__ = ("_cached_handle", "_index", "_root", "_root_handle_id", "_scope")

    def __init__(self, root: Tensor, index: Index) -> None:
        self._root = root
        self._index = index
        self._scope = CURRENT.get()  # Later selections run in the scope in which the view was created.
        self._root_handle_id = root._handle.id  # Identifies the value that `_cached_handle` was selected from.
        self._cached_handle = select(root, index)

    @property
    def _handle(self) -> Any:
        """The handle of the selected elements. They are selected again if the cached handle is out of date.

        The cache is out of date if the root was written, if a tape watches the root but did not record the selection,
        or if another library shares the root's memory and may have changed it.
        """
        root, tapes = self._root._handle, TAPES.get()
        tape_missed_selection = tapes and any(
            tape.watches(root) and not tape.watches(self._cached_handle) for tape in tapes
        )
        if root.id != self._root_handle_id or tape_missed_selection or (root.meta.is_shared and not tapes):
            with set_temporarily(CURRENT, self._scope):
                self._cached_handle, self._root_handle_id = self._select_from_root(), root.id
        return self._cached_handle

    @property
    def _meta(self) -> TensorMeta:
        meta: TensorMeta = self._cached_handle.meta
        return meta

    def _select_from_root(self) -> Any:
        """Issue the op that computes this view from the root's current value, and return the result's handle."""
        return select(self._root, self._index)

    def _share_memory(self) -> Array | None:
        root_memory = self._root._share_memory()
        return (
            None
            if root_memory is None
            else root_memory[(*indexing.join(self._index.pattern, self._index.operands), ...)]
        )

    def _view(self, index: Index) -> Tensor:
        return type(self)(self._root, indices.compose(self._index, index))

    def _write(self, value: Tensor) -> None:
        self._write_to_root(self._index, value)

    def _write_at(self, index: Index, value: Any) -> None:
        """Write through to the root.

        An advanced index cannot be composed with the view's index, so it is applied to a copy of the view, and that
        whole copy is written back.
        """
        if index.is_advanced:
            changed = Tensor(self._handle)
            changed._write_at(index, value)
            self._write(changed)
        elif not index.is_empty:
            self._write_to_root(indices.compose(self._index, index), value)

    def _write_to_root(self, index: Index, value: Any) -> None:
        self._root._write_at(index, value)


class ReshapedView(View):
    """A view of the whole root in another shape, as `xp.reshape(x, shape, copy=False)` returns.

    It has no index, so a slice of it is a `View` whose root is this object.
    """

    __slots__ = ()

    def __init__(self, root: Tensor, reshaped: Tensor) -> None:
        self._root = root
        self._scope = CURRENT.get()
        self._root_handle_id = root._handle.id
        self._cached_handle = reshaped._handle

    def _select_from_root(self) -> Any:
        return dispatch(operation("reshape", shape=self.shape), self._root)

    def _share_memory(self) -> None:
        return None

    def _view(self, index: Index) -> Tensor:
        return View(self, index)

    def _write(self, value: Tensor) -> None:
        self._root._write(Tensor(dispatch(operation("reshape", colocated=True, shape=self._root.shape), value)))

    def _write_at(self, index: Index, value: Any) -> None:
        Tensor._write_at(self, index, value)


def select(tensor: Tensor, index: Index) -> Any:
    """Issue the op that reads `tensor[index]` for a normalised index, and return the result's handle."""
    return dispatching.dispatch_tuple(_selection(index.pattern, index.is_advanced), (tensor, *index.operands))


@functools.lru_cache(MAX_OPERATIONS)
def _selection(pattern: indexing.Pattern, is_advanced: bool) -> Operation:
    return operation("gather" if is_advanced else "getitem", pattern=pattern)


def handle_of(tensor: TensorBase) -> Any:
    """Return the handle of the tensor's current value. For a variable, this issues a read.

    The result is a `Handle` for a value on a task, a symbol inside a trace, or a `CustomHandle` on a custom device.
    """
    return tensor._handle


def tensor_meta(tensor: Tensor) -> TensorMeta:
    """Return the tensor's dtype, shape and device, without issuing an op."""
    return tensor._meta


def storage_of(tensor: Tensor) -> Tensor:
    """Return a variable's cell, or any other tensor unchanged.

    A cell is a tensor whose handle refers to the variable itself, not to the variable's current value.
    """
    return tensor._storage


def stored_handle(tensor: Tensor) -> Any:
    """Return the handle of `storage_of(tensor)`. Unlike `handle_of`, this never reads a variable."""
    return tensor._storage._handle


def root_of(tensor: TensorBase) -> TensorBase:
    """Return the root tensor of a view, or any other tensor unchanged."""
    return tensor._root if isinstance(tensor, View) else tensor


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Give the tensor a new value of the same dtype and shape, as an in-place operator does."""
    tensor._write(value)
