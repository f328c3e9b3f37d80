"""The kernels of variables, and a task's named ones, which outlive their clients."""

import threading
from collections.abc import Callable

import numpy as np

from eagerly_core import errors
from eagerly_core.ops import kernels
from eagerly_core.ops.hosts import Host
from eagerly_core.ops.indexing import Pattern
from eagerly_core.ops.specs import DTYPES, Array, Scalar, Shape, Spec

MAX_NAMED_VARIABLES = 100_000
MAX_NAME_CHARACTERS = 1024


class Cell:
    """A variable. An assignment replaces the array, so what was read before stays as it was."""

    __slots__ = ("_array", "_lock", "_on_destroy", "spec")

    def __init__(self, array: Array, on_destroy: Callable[[], object] | None = None) -> None:
        self._array: Array | None = array
        self._lock = threading.Lock()  # Each client's engine has its own thread.
        self._on_destroy = on_destroy
        self.spec = Spec(array.dtype, array.shape)

    @property
    def nbytes(self) -> int:
        return 0 if self._array is None else self.spec.size_bytes

    def read(self) -> Array:
        array = self._array
        if array is None:
            raise errors.NotFoundError("the variable has been destroyed")
        return array

    def check(self) -> Array:
        """Gives the client something small to wait for."""
        return np.zeros((), self.read().dtype)

    def destroy(self) -> Array:
        with self._lock:
            receipt, self._array = self.check(), None
        if self._on_destroy is not None:
            self._on_destroy()
        return receipt

    def assign(self, value: Array | Scalar) -> Array:
        return self._replace(lambda old: np.full(old.shape, value, old.dtype))

    def assign_add(self, value: Array | Scalar) -> Array:
        return self._replace(lambda old: np.add(old, value))

    def assign_sub(self, value: Array | Scalar) -> Array:
        return self._replace(lambda old: np.subtract(old, value))

    def assign_item(self, value: Array | Scalar, *starts: int, pattern: Pattern) -> Array:
        return self._replace(lambda old: kernels.setitem(old, value, *starts, pattern=pattern))

    def _replace(self, change: Callable[[Array], Array]) -> Array:
        with self._lock:
            changed = np.asarray(change(self.read()), self.spec.dtype)
            if changed.shape != self.spec.shape:  # Other clients rely on it.
                raise errors.InvalidArgumentError(f"a variable of {self.spec} cannot take the shape {changed.shape}")
            self._array = changed
            return changed


class NamedVariables:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.cells: dict[tuple[str, str], Cell] = {}
        """By run and name."""

    def create(self, run: str, name: str, value: Array, exist_ok: bool) -> Cell:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARACTERS):
            raise errors.InvalidArgumentError(f"a variable's name is a str of 1 to {MAX_NAME_CHARACTERS:,} characters")
        with self._lock:
            if (run, name) not in self.cells:
                if len(self.cells) >= MAX_NAMED_VARIABLES:
                    raise errors.ResourceExhaustedError(
                        f"it is at its limit of {MAX_NAMED_VARIABLES:,} named variables"
                    )
                self.cells[run, name] = Cell(value, lambda: self.cells.pop((run, name)))
            elif not exist_ok:
                raise errors.AlreadyExistsError(
                    f"the variable {name!r} exists already. To share it, pass exist_ok=True"
                )
            return self.find(run, name, Spec(value.dtype, value.shape))

    def find(self, run: str, name: str, spec: Spec) -> Cell:
        cell = self.cells.get((run, name))
        if cell is None:
            raise errors.NotFoundError(f"there is no variable {name!r} in the run {run!r}")
        if cell.spec != spec:
            raise errors.InvalidArgumentError(f"the variable {name!r} is {cell.spec}, not {spec}")
        return cell


def create(host: Host, value: Array, *, name: str | None, exist_ok: bool) -> Cell:
    return Cell(value) if name is None else host.variables.create(host.run, name, value, exist_ok)


def find(host: Host, *, name: str, shape: Shape, dtype: str) -> Cell:
    return host.variables.find(host.run, name, Spec(DTYPES[dtype], shape))
