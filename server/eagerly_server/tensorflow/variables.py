"""`ResourceVariable`, the value of a handle that `VarHandleOp` has made.

A read returns the variable's own array, and does not copy it. So an update writes in place only if nothing else refers
to that array, and otherwise replaces it with a copy first. `running.py` lets only one kernel at a time use variables.
"""

import sys

from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError
from eagerly_core.ops.specs import Array
from eagerly_server.tensorflow.memory import reserve


class ResourceVariable:
    """A mutable array, which has no value until it is first assigned.

    Attributes:
        name: The variable's name, for messages.
        array: The current value, or None. Assign to this to replace the value, and use `writable` to change it.
    """

    __slots__ = ("array", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.array: Array | None = None

    def read(self) -> Array:
        """Return the current value, which the caller must not change."""
        if self.array is None:
            raise FailedPreconditionError(f"Could not find variable {self.name}: it was never assigned, or was deleted")
        return self.array

    def check_dtype(self, value: Array) -> None:
        """Raise InvalidArgumentError unless the value has this variable's dtype."""
        if value.dtype != self.read().dtype:
            raise InvalidArgumentError(f"the variable {self.name} has the dtype {self.read().dtype}, not {value.dtype}")

    def check_matches(self, value: Array) -> None:
        """Raise InvalidArgumentError unless the value has this variable's dtype and shape."""
        self.check_dtype(value)
        if value.shape != self.read().shape:
            raise InvalidArgumentError(
                f"the variable {self.name} has the shape {list(self.read().shape)}, not {list(value.shape)}"
            )

    def writable(self) -> Array:
        """Return the current value as a contiguous array that the caller may change.

        The value is copied first if anything else refers to it, even a result of `read` that the caller has kept.
        The memory check can then stop the kernel, so a kernel calls this for all of its variables before it changes
        any.
        """
        # The attribute and the argument of `getrefcount` are two references. A view of the array would be another.
        if sys.getrefcount(self.array) > 2 or not (self.read().flags.owndata and self.read().flags.carray):
            reserve(self.read().shape, self.read().dtype)
            self.array = self.read().copy()
        return self.read()
