"""The `Variable` class: a mutable array that stays on one device.

The array lives on a task. The client holds a *cell*, which is a tensor whose handle refers to the variable itself and
not to one of its values. Every read and assignment is an op that takes the cell as its first operand and runs on the
cell's device.

`variable[index]` is one read that takes the index. A plain read followed by a gather would give the same result, but
the gather would hold the whole array while it waited for its index, and a write in that time would copy the array.

A variable with a name is shared by all clients of a run, which is the namespace of one launch of a program.
"""

from __future__ import annotations

from typing import Any, Self, cast

import numpy as np

from eagerly.runtime import caches, scopes
from eagerly.runtime.dispatch import dispatch, unshared
from eagerly.runtime.handles import CustomHandle, HostArray, TensorMeta
from eagerly.runtime.operations import Operation, operation
from eagerly.runtime.placement import choose_device
from eagerly.runtime.scopes import Device
from eagerly.runtime.state import CURRENT
from eagerly.runtime.topology import topology_of
from eagerly.streams import failures
from eagerly.tensors import indices
from eagerly.tensors.indices import Index
from eagerly.tensors.sparse import sparse_parts
from eagerly.tensors.structures import components
from eagerly.tensors.tensor import Tensor, View, handle_of, overwrite, select, stored_handle, tensor_meta
from eagerly_core import errors
from eagerly_core.execution import programs
from eagerly_core.ops.specs import Array, Shape, is_half
from eagerly_protos.worker_pb2 import Failure, Header, Stats

_READ = operation("read", colocated=True)
# The result of this read is marked as a resource, so an op that uses it runs on the variable's device by default.
_READ_AS_OPERAND = operation("read", colocated=True, returns_resource=True)
_ASSIGN, _ADD, _SUBTRACT = (operation(name, colocated=True) for name in ("assign", "assign_add", "assign_sub"))
_SCATTER_ADD = operation("scatter_add", colocated=True)
_NEGATIVE = operation("negative", colocated=True)
_CHECK = operation("check", colocated=True)  # Fails if the variable could not be created or opened.
_DESTROY = operation("destroy", colocated=True)
_ROW_OPS_VERSION = 1
"""The version of the op table that added "scatter_add" and the read with an index."""


class Variable(Tensor):
    """A mutable tensor that stays on one device, and that traced functions can update.

    A variable is created on the device of the current scope, and keeps its dtype, shape and device. Each read and
    assignment runs atomically on that device, in the order in which it was issued. A variable can be used wherever a
    tensor can, which reads its current value. Indexing runs on the variable's device whatever the scope, so only the
    selected elements travel.

    ```python
    import eagerly as eg

    weights = eg.Variable([1.0, 2.0])
    weights.assign_add(0.5)
    assert weights.numpy().tolist() == [1.5, 2.5]
    ```

    Args:
        value: The initial value: a tensor, a NumPy array, nested lists or a scalar.
        name: A name under which all clients of the run can `open` the variable. The constructor then waits until the
            variable exists, and the variable lives until `destroy` is called. A variable without a name is freed when
            nothing refers to it.
        exist_ok: If the name is already taken on that task, open the existing variable instead of raising.

    Raises:
        AlreadyExistsError: The name is taken, and `exist_ok` is false.
        FailedPreconditionError: The constructor was called inside a traced function.
    """

    __slots__ = ("_cell", "_name")

    def __init__(self, value: Any, *, name: str | None = None, exist_ok: bool = False) -> None:
        _refuse_tracing("create")
        if not isinstance(name, str | None):
            raise errors.InvalidTypeError(f"A variable's name is a str, not {type(name).__name__}.")
        create = operation("variable", returns_resource=True, name=name, exist_ok=bool(exist_ok))
        self._cell = Tensor(
            dispatch(create, Tensor(unshared(handle_of(value))) if isinstance(value, Tensor) else HostArray(value))
        )
        self._name = name
        if name is not None:
            self._run_and_wait(_CHECK)

    @staticmethod
    def open(name: str, device: str) -> Variable:
        """Open a named variable, which any client of the run may have created.

        Args:
            name: The name that the variable was created with.
            device: A device of the task that holds the variable, such as `"/job:ps/task:0"`.

        Returns:
            A `Variable` that refers to the existing variable.

        Raises:
            NotFoundError: The task has no variable with this name.
            FailedPreconditionError: This method was called inside a traced function.
        """
        _refuse_tracing("open")
        with scopes.device(device):
            headers = _list_named_variables()
            if name not in headers:
                raise errors.NotFoundError(
                    f"There is no variable {name!r} on {device}.{errors.suggest(str(name), headers)}"
                )
            variable = _open_variable(name, headers[name])
        variable._run_and_wait(_CHECK)
        return variable

    @property
    def name(self) -> str | None:
        """The name under which clients share the variable, or None if it has no name."""
        return self._name

    @property
    def device(self) -> Device:
        """The device that holds the variable."""
        return self._cell.device

    def read(self) -> Tensor:
        """Take a snapshot of the current value.

        Returns:
            A tensor on the variable's device. Later assignments do not change it.
        """
        return Tensor(dispatch(_READ, self._cell))

    def assign(self, value: Any) -> Self:
        """Replace the value atomically. The call returns without waiting for the assignment.

        Args:
            value: The new value. It must broadcast to the variable's shape.

        Returns:
            This variable.
        """
        dispatch(_ASSIGN, self._cell, value)
        return self

    def assign_add(self, value: Any) -> Self:
        """Add to the variable atomically, as `variable += value` does.

        Args:
            value: The amount to add. It must broadcast to the variable's shape.

        Returns:
            This variable.
        """
        if parts := self._rows_to_scatter(value):
            return self.scatter_add(*parts)
        dispatch(_ADD, self._cell, value)
        return self

    def assign_sub(self, value: Any) -> Self:
        """Subtract from the variable atomically, as `variable -= value` does.

        Args:
            value: The amount to subtract. It must broadcast to the variable's shape.

        Returns:
            This variable.
        """
        if parts := self._rows_to_scatter(value):
            return self.scatter_add(parts[0], Tensor(dispatch(_NEGATIVE, parts[1])))
        dispatch(_SUBTRACT, self._cell, value)
        return self

    def scatter_add(self, indices: Any, values: Any) -> Self:
        """Add to some rows atomically, without touching the others.

        Unlike `variable[indices] += values`, this adds to a row once for each time that its number appears.

        Args:
            indices: The row numbers, as an integer, or as integers of any shape in a tensor, an array or lists.
                Negative numbers count from the end.
            values: The amounts to add. They must broadcast to the shape of `variable[indices]`.

        Returns:
            This variable.

        Raises:
            InvalidArgumentError: The values do not broadcast.
            InvalidTypeError: The indices are not integers, or the values do not fit in the variable's dtype.
            OutOfRangeError: A row does not exist. If `indices` is a tensor, the op fails on its task instead, and
                changes nothing.

        Example:
            ```python
            counts = eg.Variable([0, 0, 0])
            counts.scatter_add([2, 0, 2], 1)
            assert counts.numpy().tolist() == [1, 0, 2]
            ```
        """
        dispatch(_SCATTER_ADD, self._cell, values, _row_numbers(indices, self.shape))
        return self

    def destroy(self) -> None:
        """Free the variable and its name for every client, and wait until that is done.

        Any later use of the variable fails with `NotFoundError`.

        Raises:
            FailedPreconditionError: This method was called inside a traced function.
        """
        _refuse_tracing("destroy")
        self._run_and_wait(_DESTROY)

    def __getitem__(self, key: Any) -> Tensor:
        """Index as NumPy does, on the variable's device. A write to a basic slice goes to the variable."""
        index = indices.normalise(key, self.shape)
        if index.is_element or index.is_advanced or index.is_empty:
            return Tensor(self._look_up(index))
        return self._view(index)

    def __iadd__(self, other: Any) -> Self:
        return self.assign_add(other)

    def __isub__(self, other: Any) -> Self:
        return self.assign_sub(other)

    def __copy__(self) -> Variable:
        with self.device:
            return Variable(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self.numpy(),)

    @property
    def _handle(self) -> Any:
        """The handle of the current value. Each access issues a new read."""
        return dispatch(_READ_AS_OPERAND, self._cell)

    @property
    def _meta(self) -> TensorMeta:
        return tensor_meta(self._cell)

    @property
    def _storage(self) -> Tensor:
        return self._cell

    def _look_up(self, index: Index) -> Any:
        """Issue the ops that read `self[index]` for a normalised index, and return the result's handle."""
        is_custom = CURRENT.get().custom_device or any(map(_is_on_custom_device, [self, *index.operands]))
        if is_custom or not index.operands:
            return select(self, index)
        if self._has_row_ops():
            return dispatch(operation("read", colocated=True, pattern=index.pattern), self._cell, *index.operands)
        name = "gather" if index.is_advanced else "getitem"
        return dispatch(operation(name, colocated=True, pattern=index.pattern), self, *index.operands)

    def _has_row_ops(self) -> bool:
        """Return whether the variable's task is new enough for `_ROW_OPS_VERSION`.

        A variable that is an argument of a traced function has no device yet, so every worker must be new enough.
        """
        device = self._meta.device
        devices = [device] if device else topology_of(CURRENT.get()).remote
        return all(candidate.stream.op_table_version >= _ROW_OPS_VERSION for candidate in devices)

    def _rows_to_scatter(self, value: Any) -> tuple[Tensor, Tensor] | None:
        """Return the parts of a sparse value if scattering them adds that value to the variable, and otherwise None."""
        parts = sparse_parts(value)
        # In half precision, adding a repeated row's terms one at a time could round each of them away.
        if not parts or tensor_meta(value).spec != self._meta.spec or is_half(self.dtype):
            return None
        return parts if not _is_on_custom_device(self) and self._has_row_ops() else None

    def _run_and_wait(self, op: Operation) -> None:
        """Run an op on the cell, wait for it, and raise its error. On a custom device, wait for every component."""
        for result in components(Tensor(dispatch(op, self._cell))):
            result.numpy()

    def _share_memory(self) -> Array | None:
        """Return None, because an assignment may overwrite or replace the memory that would be shared."""
        return None

    def _view(self, index: Index) -> Tensor:
        return _VariableSlice(self, index)

    def _write(self, value: Tensor) -> None:
        self.assign(value)

    def _write_at(self, index: Index, value: Any) -> None:
        pattern, operands = index.pattern, index.operands
        dispatch(operation("assign_item", colocated=True, pattern=pattern), self._cell, value, *operands)


class _VariableSlice(View):
    """A basic slice of a variable, in NumPy's sense: its index holds no arrays. `_root` is the variable.

    Unlike a view of a tensor, it keeps the value that was read when it was created. A write to the slice goes to the
    variable, and then the slice is read again.
    """

    __slots__ = ()
    _root: Variable

    def __init__(self, root: Variable, index: Index) -> None:
        self._root, self._index, self._scope = root, index, CURRENT.get()
        self._cached_handle = self._select_from_root()

    @property
    def _handle(self) -> Any:
        return self._cached_handle

    def _select_from_root(self) -> Any:
        return self._root._look_up(self._index)

    def _write_at(self, index: Index, value: Any) -> None:
        """Write through to the variable.

        `View` handles an advanced index by writing the whole slice back, which could undo another client's concurrent
        update. This method converts the index to coordinates in the variable, and writes only those elements.
        """
        if not index.is_advanced:
            return super()._write_at(index, value)
        shape = self._root.shape
        broadcast = operation("broadcast_to", shape=shape)
        # Each grid holds every element's coordinate on one axis. Indexing it as the data is indexed gives the targets.
        grids = [Tensor(dispatch(broadcast, coordinates)) for coordinates in np.indices(shape, sparse=True)]
        positions = [Tensor(select(Tensor(select(grid, self._index)), index)) for grid in grids]
        return self._write_to_root(indices.normalise(tuple(positions), shape), value)

    def _apply_in_place(self, op: Operation, other: Any) -> Self:
        """Read the slice again before an in-place operator, so that the operator starts from current values."""
        if CURRENT.get().trace is self._scope.trace:
            self._cached_handle = self._select_from_root()
        return super()._apply_in_place(op, other)

    def _write_to_root(self, index: Index, value: Any) -> None:
        super()._write_to_root(index, value)
        if CURRENT.get().trace is self._scope.trace:
            self._cached_handle = self._select_from_root()


def variable_from_cell(cell: Tensor, name: str | None = None) -> Variable:
    """Return a `Variable` object for an existing cell, without issuing an op."""
    variable = Variable.__new__(Variable)
    variable._cell, variable._name = cell, name
    return variable


def rebind(variable: Variable, other: Variable) -> None:
    """Make `variable` refer to the storage of `other`, which replaces a variable that was lost with its task.

    Traced functions that captured `variable`, and parallel variables that it is a component of, follow the change.
    """
    if variable._meta.spec != other._meta.spec:
        raise errors.InvalidArgumentError(f"A variable of {variable._meta.spec} cannot become {other._meta.spec}.")
    overwrite(variable._cell, other._cell)
    variable._name = other._name
    caches.clear_all()  # A placed function has fixed the task of each variable that it captured.


def variables_on(device: Device) -> dict[str, Variable]:
    """Open all named variables on the device's task, and return them by name in sorted order."""
    with device:
        return {name: _open_variable(name, header) for name, header in sorted(_list_named_variables().items())}


def _list_named_variables() -> dict[str, Header]:
    """Ask the current scope's task for the dtype and shape of each named variable, and wait for the reply."""
    scope = CURRENT.get()
    topology = topology_of(scope)
    device = choose_device(_READ, [], scope.request, topology)
    # The local task, whose devices have no topology, serves every open `Context`. So it must be told which one asks.
    context = [topology.key] if device.topology is None else []
    request = device.stream.request(programs.SYNC, programs.VARIABLES, *context)
    reply = device.stream.wait(request, "the list of variables")
    if isinstance(reply, Failure):
        raise failures.read(reply)
    return dict(cast(Stats, reply).variables)


def _open_variable(name: str, header: Header) -> Variable:
    """Issue the op that opens a named variable with the header's dtype and shape, without waiting for it."""
    open_op = operation("open", returns_resource=True, name=name, shape=tuple(header.shape), dtype=header.dtype)
    return variable_from_cell(Tensor(dispatch(open_op)), name)


def _row_numbers(rows: Any, shape: Shape) -> Any:
    """Check the indices of `scatter_add` against the variable's shape, and return them as an operand."""
    if not isinstance(rows, Tensor):
        rows = np.asarray(rows, None if np.size(rows) else np.int64)
    if rows.dtype.kind not in "iu":
        raise errors.InvalidTypeError(f"scatter_add takes integers as indices, not values of the dtype {rows.dtype}.")
    return indices.normalise(rows, shape).operands[0]


def _is_on_custom_device(value: Any) -> bool:
    return isinstance(value, Tensor) and type(stored_handle(value)) is CustomHandle


def _refuse_tracing(verb: str) -> None:
    """Raise `FailedPreconditionError` if a function is being traced. `verb` names the action in the message."""
    if CURRENT.get().trace is not None:
        raise errors.FailedPreconditionError(
            f"A traced function cannot {verb} a Variable, since its Python runs only once. {verb.title()} it outside."
        )
