"""Measures the memory that values hold, for status, metrics and `Context.stats`."""

from collections.abc import Iterable
from typing import Any

from eagerly_core.ops.variables import VariableCell
from eagerly_server.backends.base import Backend


class MemoryCounter:
    """Counts each buffer once, however many tensors, views and variables refer to it.

    A view counts as the whole buffer that it keeps alive. Use one counter for one report.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._counted: dict[int, Any] = {}  # Holding the buffers keeps their ids from being reused.

    def add(self, values: Iterable[Any]) -> int:
        """Return the bytes that the values hold in buffers that this counter has not counted before."""
        return sum(map(self._add_value, values))

    def _add_value(self, value: Any) -> int:
        if type(value) is VariableCell and (array := value.peek()) is not None:
            value = array
        size_bytes = 0
        for buffer in self._backend.owners(value) or [value]:
            if id(buffer) not in self._counted:
                self._counted[id(buffer)] = buffer
                size_bytes += getattr(buffer, "nbytes", 0)
        return size_bytes
