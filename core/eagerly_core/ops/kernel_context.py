"""What a task offers to kernels that need more than their operands.

A kernel is the function that computes an op, and a task is the process that runs it. Some kernels use keys, which are
stored by eagerly's coordinator server. Keys and named variables belong to a run, which is one program's namespace.
"""

from typing import Any, Protocol

from eagerly_core.files.urls import Roots
from eagerly_core.ops.specs import Operand
from eagerly_core.ops.variables import NamedVariables


class KeyStore(Protocol):
    """The methods of `Agent`, the coordinator's client, that key ops use. Each waits for the coordinator's reply."""

    def insert(self, key: str, value: bytes, *, overwrite: bool) -> None:
        """Store a value under a key."""

    def get(self, key: str, timeout: float | None) -> bytes:
        """Wait until the key exists, and return its value."""

    def try_get(self, key: str) -> bytes | None:
        """Return the key's value, or None if it does not exist."""

    def delete(self, key: str) -> int:
        """Delete the key and all keys that start with `key + "/"`, and return how many there were."""

    def increment(self, key: str, by: int) -> int:
        """Add to a counter, and return its new value."""


class Arrays(Protocol):
    """The methods with which kernels inspect the arrays of a backend, which is NumPy or torch."""

    def describe(self, value: Any) -> Operand:
        """Return the dtype and shape of an array, or the type of a Python scalar."""

    def to_host(self, value: Any) -> Any:
        """Return an array as a NumPy array, and anything else unchanged."""


class KernelContext(Protocol):
    """The task that runs an op, together with the settings of the client's connection on which the op arrived."""

    @property
    def backend(self) -> Arrays:
        """The backend that holds the task's arrays."""

    @property
    def allows_python(self) -> bool:
        """Whether the task runs pickled functions from clients."""

    @property
    def data_roots(self) -> Roots:
        """The locations that checkpoint ops may read and write."""

    @property
    def run(self) -> str:
        """The run to which keys and named variables belong."""

    @property
    def operation_timeout_s(self) -> float:
        """The longest that an op waits for a key. It may be infinite."""

    @property
    def variables(self) -> NamedVariables:
        """The task's named variables."""

    def keys(self) -> KeyStore:
        """Return the run's key-value store. This may wait to connect, so only ops on their own thread call it."""
