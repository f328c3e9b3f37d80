"""What the task that runs an op offers to kernels that need more than arrays."""

from typing import TYPE_CHECKING, Any, Protocol

from eagerly_core.files.urls import Roots
from eagerly_core.ops.specs import Operand

if TYPE_CHECKING:
    from eagerly_core.ops.variables import NamedVariables


class KeyStore(Protocol):
    def insert(self, key: str, value: bytes, *, overwrite: bool) -> None: ...

    def get(self, key: str, timeout: float | None) -> bytes: ...

    def try_get(self, key: str) -> bytes | None: ...

    def delete(self, key: str) -> int: ...

    def increment(self, key: str, by: int) -> int: ...


class Arrays(Protocol):
    def describe(self, value: Any) -> Operand: ...

    def to_host(self, value: Any) -> Any: ...


class Host(Protocol):
    @property
    def backend(self) -> Arrays: ...

    @property
    def allows_python(self) -> bool: ...

    @property
    def data_roots(self) -> Roots: ...

    @property
    def run(self) -> str: ...

    @property
    def operation_timeout_s(self) -> float: ...

    @property
    def variables(self) -> "NamedVariables": ...

    def keys(self) -> KeyStore:
        """May wait, to connect."""
