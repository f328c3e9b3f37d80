"""Variable: a value that stays on one device and changes there."""

from typing import Any, Self

from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.handles import Kind, Snapshot
from eagerly.runtime.operations import operation
from eagerly.runtime.scopes import CURRENT, Device
from eagerly.tensors.tensor import Tensor, select
from eagerly_core.errors import FailedPreconditionError
from eagerly_core.ops import indexing

_CREATE = operation("variable", anchors=True)
_READ = operation("read", pinned=True)
_READ_AS_OPERAND = operation("read", pinned=True, anchors=True)
_ASSIGN, _ADD, _SUBTRACT = (operation(name, pinned=True) for name in ("assign", "assign_add", "assign_sub"))


class Variable(Tensor):
    """A tensor that functions can change. It keeps the dtype, the shape and the device that it is made with.

    Reads and assignments run where it lives, each atomically and in the order in which they were issued.
    """

    __slots__ = ("_cell",)
    _is_plain = False

    def __init__(self, value: Any) -> None:
        if CURRENT.get().trace is not None:
            raise FailedPreconditionError(
                "A traced function cannot create a Variable, since its Python runs only once. Create it outside."
            )
        self._cell = Tensor(dispatch(_CREATE, value if isinstance(value, Tensor) else Snapshot(value)))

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
    def _kind(self) -> Kind:
        return self._cell._kind

    def _view(self, index: indexing.Index) -> Tensor:
        return Tensor(select(self, index))

    def _write(self, value: Tensor) -> None:
        self.assign(value)

    def _write_at(self, index: indexing.Index, value: Any) -> None:
        pattern, starts = indexing.split(index)
        dispatch(operation("assign_item", pinned=True, pattern=pattern), self._cell, value, *starts)


def variable_over(cell: Tensor) -> Variable:
    variable = Variable.__new__(Variable)
    variable._cell = cell
    return variable
