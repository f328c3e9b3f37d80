"""Variable: a value that stays on one device and changes there."""

from typing import Any, Self, cast

import numpy as np

from eagerly.runtime import scopes
from eagerly.runtime.dispatch import dispatch, unshared
from eagerly.runtime.handles import HostArray, TensorMeta
from eagerly.runtime.operations import Operation, operation
from eagerly.runtime.placement import choose_device
from eagerly.runtime.scopes import Device
from eagerly.runtime.state import CURRENT
from eagerly.runtime.topology import topology_of
from eagerly.streams import failures
from eagerly.tensors import indices
from eagerly.tensors.indices import Index
from eagerly.tensors.structures import components
from eagerly.tensors.tensor import Tensor, View, handle_of, select, tensor_meta
from eagerly_core import errors
from eagerly_core.execution import programs
from eagerly_core.ops.specs import Array
from eagerly_protos.worker_pb2 import Failure, Header, Stats

_READ = operation("read", colocated=True)
_READ_AS_OPERAND = operation("read", colocated=True, returns_resource=True)
_ASSIGN, _ADD, _SUBTRACT = (operation(name, colocated=True) for name in ("assign", "assign_add", "assign_sub"))
_CHECK, _DESTROY = operation("check", colocated=True), operation("destroy", colocated=True)


class Variable(Tensor):
    """A tensor that functions can change. It keeps the dtype, the shape and the device that it is made with.

    Reads and assignments run where it lives, each atomically and in the order in which they were issued. With a
    `name` it is made at once, is shared by all clients of the run, and lives until it is destroyed. If the name is
    taken, `exist_ok` opens that variable in place of raising.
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
    def open(name: str, device: str) -> "Variable":
        """The variable of that name on that device's task, which any client of the run may have made."""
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
        return self._name

    @property
    def device(self) -> Device:
        return self._cell.device

    def read(self) -> Tensor:
        """The value as it is now. Later assignments do not change it."""
        return Tensor(dispatch(_READ, self._cell))

    def assign(self, value: Any) -> Self:
        dispatch(_ASSIGN, self._cell, value)
        return self

    def assign_add(self, value: Any) -> Self:
        dispatch(_ADD, self._cell, value)
        return self

    def assign_sub(self, value: Any) -> Self:
        dispatch(_SUBTRACT, self._cell, value)
        return self

    def destroy(self) -> None:
        """Frees it, and its name, for every client. Any later use fails with NotFoundError."""
        _refuse_tracing("destroy")
        self._run_and_wait(_DESTROY)

    def __iadd__(self, other: Any) -> Self:
        return self.assign_add(other)

    def __isub__(self, other: Any) -> Self:
        return self.assign_sub(other)

    def __copy__(self) -> "Variable":
        with self.device:
            return Variable(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self.numpy(),)

    @property
    def _handle(self) -> Any:
        return dispatch(_READ_AS_OPERAND, self._cell)

    @property
    def _meta(self) -> TensorMeta:
        return tensor_meta(self._cell)

    @property
    def _storage(self) -> Tensor:
        return self._cell

    def _run_and_wait(self, op: Operation) -> None:
        for result in components(Tensor(dispatch(op, self._cell))):
            result.numpy()

    def _share_memory(self) -> Array | None:
        return None

    def _view(self, index: Index) -> Tensor:
        return _VariableSlice(self, index)

    def _write(self, value: Tensor) -> None:
        self.assign(value)

    def _write_at(self, index: Index, value: Any) -> None:
        pattern, operands = indices.split(index)
        dispatch(operation("assign_item", colocated=True, pattern=pattern), self._cell, value, *operands)


class _VariableSlice(View):
    """Part of a variable as it was read. A write goes to the variable, and then that part is read again."""

    __slots__ = ()

    @property
    def _handle(self) -> Any:
        return self._cached_handle

    def _write_at(self, index: Index, value: Any) -> None:
        """An advanced index goes to the variable as positions, so that no other element is written."""
        if not indices.is_advanced(index):
            return super()._write_at(index, value)
        shape = self._root.shape
        broadcast = operation("broadcast_to", shape=shape)
        grids = [Tensor(dispatch(broadcast, coordinates)) for coordinates in np.indices(shape, sparse=True)]
        positions = [Tensor(select(Tensor(select(grid, self._index)), index)) for grid in grids]
        return self._write_to_root(indices.normalise(tuple(positions), shape), value)

    def _apply_in_place(self, op: Operation, other: Any) -> Self:
        if CURRENT.get().trace is self._scope.trace:
            self._cached_handle = select(self._root, self._index)
        return super()._apply_in_place(op, other)

    def _write_to_root(self, index: Index, value: Any) -> None:
        super()._write_to_root(index, value)
        if CURRENT.get().trace is self._scope.trace:
            self._cached_handle = select(self._root, self._index)


def variable_over(cell: Tensor, name: str | None = None) -> Variable:
    variable = Variable.__new__(Variable)
    variable._cell, variable._name = cell, name
    return variable


def variables_on(device: Device) -> dict[str, Variable]:
    with device:
        return {name: _open_variable(name, header) for name, header in sorted(_list_named_variables().items())}


def _list_named_variables() -> dict[str, Header]:
    """Those of the current scope's task."""
    scope = CURRENT.get()
    topology = topology_of(scope)
    device = choose_device(_READ, [], scope.request, topology)
    context = [topology.key] if device.topology is None else []  # Only the local task serves several contexts.
    request = device.stream.request(programs.SYNC, programs.VARIABLES, *context)
    reply = device.stream.wait(request, "the list of variables")
    if isinstance(reply, Failure):
        raise failures.read(reply)
    return dict(cast(Stats, reply).variables)


def _open_variable(name: str, header: Header) -> Variable:
    open_op = operation("open", returns_resource=True, name=name, shape=tuple(header.shape), dtype=header.dtype)
    return variable_over(Tensor(dispatch(open_op)), name)


def _refuse_tracing(verb: str) -> None:
    if CURRENT.get().trace is not None:
        raise errors.FailedPreconditionError(
            f"A traced function cannot {verb} a Variable, since its Python runs only once. {verb.title()} it outside."
        )
