"""The storage of variables, and a task's table of named variables, which outlive their clients.

A task is a process that runs ops, with one thread for each client. A variable's name is unique within a run, which is
the namespace that the clients of one program share.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core import errors
from eagerly_core.ops.specs import Array, Spec

MAX_NAMED_VARIABLES = 100_000
MAX_NAME_CHARACTERS = 1024


class VariableCell:
    """A variable. An assignment writes in place only if nothing else holds the array, so earlier reads stay valid.

    The threads of several clients can share a named variable, so a lock guards the array.
    """

    __slots__ = ("_array", "_lock", "_on_destroy", "nbytes", "shape", "spec")

    def __init__(self, array: Any, spec: Spec, on_destroy: Callable[[], object] | None = None) -> None:
        self._array = array
        self._lock = threading.RLock()
        self._on_destroy = on_destroy
        self.spec = spec
        self.shape = spec.shape
        self.nbytes = spec.size_bytes

    def run_if_free(self, action: Callable[[], Any], otherwise: Any) -> Any:
        """Return `action()`, called with the lock held, or return `otherwise` at once if another thread holds it."""
        if not self._lock.acquire(blocking=False):
            return otherwise
        try:
            return action()
        finally:
            self._lock.release()

    def read(self) -> Any:
        """Return the current array, or raise NotFoundError if the variable has been destroyed."""
        with self._lock:
            if self._array is None:
                raise errors.NotFoundError("the variable has been destroyed")
            return self._array

    def select(self, *index: Any, kernel: Callable[..., Any]) -> Any:
        """Return `kernel(array, *index)`. The lock is held meanwhile, so that a write waits instead of copying."""
        with self._lock:
            return kernel(self.read(), *index)

    def peek(self) -> Any:
        """Return the array without waiting, or None while it is being updated or after it was destroyed."""
        return self._array

    def check(self) -> Array:
        """Raise NotFoundError if the variable has been destroyed, and otherwise return a zero.

        The zero gives the op a result, which the client reads to learn whether the op succeeded.
        """
        self.read()
        return np.zeros((), self.spec.dtype)

    def destroy(self) -> Array:
        """Free the array and the variable's name, and return a zero as `check` does."""
        with self._lock:
            result, self._array, self.nbytes = self.check(), None, 0
        if self._on_destroy is not None:
            self._on_destroy()
        return result

    def update(self, compute: Callable[[list[Any]], Any], operands: list[Any]) -> None:
        """Replace the array by `compute([array, *operands])`.

        `compute` writes in place only if the array's reference count shows that nothing but that list holds it. So the
        variable gives up its own reference during the call, and takes the array back if `compute` raises.
        """
        with self._lock:
            arguments, self._array = [self.read(), *operands], None
            try:
                arguments[0] = compute(arguments)
            finally:
                self._array = arguments[0]


class NamedVariables:
    """A task's named variables. Several threads share the table, and each change is one atomic dict operation."""

    def __init__(self) -> None:
        self.cells: dict[tuple[str, str], VariableCell] = {}
        """The variables, keyed by run and name."""

    def create(self, run: str, name: str, value: Any, spec: Spec, exist_ok: bool) -> VariableCell:
        """Create a named variable. With `exist_ok`, return the existing one of that name if its spec is the same."""
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARACTERS):
            raise errors.InvalidArgumentError(f"a variable's name is a str of 1 to {MAX_NAME_CHARACTERS:,} characters")
        if (run, name) not in self.cells and len(self.cells) >= MAX_NAMED_VARIABLES:
            raise errors.ResourceExhaustedError(f"it is at its limit of {MAX_NAMED_VARIABLES:,} named variables")
        created = VariableCell(value, spec, lambda: self.cells.pop((run, name)))
        cell = self.cells.setdefault((run, name), created)
        if cell is not created and not exist_ok:
            raise errors.AlreadyExistsError(f"the variable {name!r} exists already. To share it, pass exist_ok=True")
        return _checked(cell, name, spec)

    def find(self, run: str, name: str, spec: Spec) -> VariableCell:
        """Return the variable of this name, which must exist and have this spec."""
        cell = self.cells.get((run, name))
        if cell is None:
            raise errors.NotFoundError(f"there is no variable {name!r} in the run {run!r}")
        return _checked(cell, name, spec)


def _checked(cell: VariableCell, name: str, spec: Spec) -> VariableCell:
    if cell.spec != spec:
        raise errors.InvalidArgumentError(f"the variable {name!r} is {cell.spec}, not {spec}")
    return cell
