"""The kernels of variables, and a task's named ones, which outlive their clients."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core import errors
from eagerly_core.ops.hosts import Host
from eagerly_core.ops.specs import DTYPES, Array, Shape, Spec

MAX_NAMED_VARIABLES = 100_000
MAX_NAME_CHARACTERS = 1024


class Cell:
    """A variable. An assignment writes in place only if nothing else holds the array, so what was read stays."""

    __slots__ = ("_array", "_lock", "_on_destroy", "nbytes", "spec")

    def __init__(self, array: Any, spec: Spec, on_destroy: Callable[[], object] | None = None) -> None:
        self._array = array
        self._lock = threading.RLock()  # Each client's engine has its own thread.
        self._on_destroy = on_destroy
        self.spec = spec
        self.nbytes = spec.size_bytes

    def read(self) -> Any:
        with self._lock:
            if self._array is None:
                raise errors.NotFoundError("the variable has been destroyed")
            return self._array

    def peek(self) -> Any:
        """Return the array without waiting, or None while it is being updated or after it was destroyed."""
        return self._array

    def check(self) -> Array:
        """Gives the client something small to wait for."""
        self.read()
        return np.zeros((), self.spec.dtype)

    def destroy(self) -> Array:
        with self._lock:
            receipt, self._array, self.nbytes = self.check(), None, 0
        if self._on_destroy is not None:
            self._on_destroy()
        return receipt

    def update(self, compute: Callable[[list[Any]], Any], operands: list[Any]) -> None:
        with self._lock:
            held, self._array = [self.read(), *operands], None
            try:
                held[0] = compute(held)
            finally:
                self._array = held[0]


class NamedVariables:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.cells: dict[tuple[str, str], Cell] = {}
        """By run and name."""

    def create(self, run: str, name: str, value: Any, spec: Spec, exist_ok: bool) -> Cell:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARACTERS):
            raise errors.InvalidArgumentError(f"a variable's name is a str of 1 to {MAX_NAME_CHARACTERS:,} characters")
        with self._lock:
            if (run, name) not in self.cells:
                if len(self.cells) >= MAX_NAMED_VARIABLES:
                    raise errors.ResourceExhaustedError(
                        f"it is at its limit of {MAX_NAMED_VARIABLES:,} named variables"
                    )
                self.cells[run, name] = Cell(value, spec, lambda: self.cells.pop((run, name)))
            elif not exist_ok:
                raise errors.AlreadyExistsError(
                    f"the variable {name!r} exists already. To share it, pass exist_ok=True"
                )
            return self.find(run, name, spec)

    def find(self, run: str, name: str, spec: Spec) -> Cell:
        cell = self.cells.get((run, name))
        if cell is None:
            raise errors.NotFoundError(f"there is no variable {name!r} in the run {run!r}")
        if cell.spec != spec:
            raise errors.InvalidArgumentError(f"the variable {name!r} is {cell.spec}, not {spec}")
        return cell


def create(host: Host, value: Any, *, name: str | None, exist_ok: bool) -> Cell:
    spec = host.backend.describe(value)
    if not isinstance(spec, Spec):
        raise TypeError("a variable holds a tensor")
    return Cell(value, spec) if name is None else host.variables.create(host.run, name, value, spec, exist_ok)


def find(host: Host, *, name: str, shape: Shape, dtype: str) -> Cell:
    return host.variables.find(host.run, name, Spec(DTYPES[dtype], shape))
