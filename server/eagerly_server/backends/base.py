"""The NumPy backend, which is also the base class of other backends.

A *backend* is the array library with which a task computes, and a *kernel* is the function that computes one op.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly_core.ops import specs
from eagerly_core.ops.op import Attributes, Kernel, KernelFactory, Op
from eagerly_core.ops.specs import FLOAT32, Array, Operand, Spec, TupleValue, is_half
from eagerly_server.backends.recycling import Block

Inference = Callable[[Sequence[Any]], Spec]


class Backend:
    """Holds a task's arrays and binds ops to kernels."""

    may_block = False
    """Whether even a small op or copy can wait, as on a GPU's queue. If so, no op runs on the I/O thread."""

    def count_gpus(self) -> int:
        """Return the number of GPUs that the backend can use."""
        return 0

    def adopt(self, array: Array) -> Any:
        """Convert a NumPy array to the backend's array type. The result may share its memory."""
        return array

    def to_host(self, value: Any) -> Any:
        """Convert one of the backend's arrays to a NumPy array, and return any other value unchanged."""
        return value

    def describe(self, value: Any) -> Operand:
        """Return the dtype and shape of an array, or the type of a Python scalar."""
        return specs.describe(value)

    def copy(self, value: Any) -> Any:
        """Return a copy of an array that shares no memory with it."""
        return value.copy()

    def owners(self, value: Any) -> list[Any]:
        """Return the arrays that own the memory that a value keeps alive. For a view, that is its base."""
        if type(value) is TupleValue:
            return [owner for part in value for owner in self.owners(part)]
        if not isinstance(value, np.ndarray):
            return []
        return [value.base if isinstance(value.base, np.ndarray) and not _owns_memory(value) else value]

    def kernel(self, op: Op, attributes: Attributes, device: str, widens: bool) -> Kernel:
        """Return a function that computes an op from its operands.

        Args:
            op: The op to compute.
            attributes: The op's attributes, which are bound into the function.
            device: A device such as "GPU:0", or an empty string for the CPU.
            widens: Whether half-precision operands must be converted to float32 first.
        """
        if isinstance(op.kernel, KernelFactory):
            kernel = op.kernel.bind(**attributes)
        else:
            kernel = functools.partial(op.kernel, **attributes) if attributes else op.kernel
        return _widened(op, kernel, self.inference(op, attributes)) if widens else kernel

    def overwriter(self, op: Op, attributes: Attributes) -> Callable[[list[Any]], Any] | None:
        """Return a function that computes the op in an operand's memory, or None if the op cannot do that.

        The function takes a list of operands. It overwrites one only if that list holds the only references to it.
        Otherwise it returns None, and the caller must use the ordinary kernel.
        """
        if not (op.is_elementwise or op.in_place):
            return None
        infer = self.inference(op, attributes)

        def overwrite(operands: list[Any]) -> Any:
            if op.in_place:
                return op.in_place(*operands, **attributes) if _is_exclusively_owned(operands, 0) else None
            for position in range(len(operands)):
                if _is_exclusively_owned(operands, position) and self.describe(operands[position]) == infer(operands):
                    return op.kernel(*operands, out=operands[position])
            return None

        return overwrite

    def inference(self, op: Op, attributes: Attributes) -> Inference:
        """Return a caching function that infers the result's dtype and shape from a list of operand values."""
        infer = functools.lru_cache(maxsize=64)(lambda *operands: op.infer(operands, attributes))
        return lambda values: infer(*map(self.describe, values))


def _owns_memory(array: Array) -> bool:
    return array.flags.owndata or type(array.base) is Block


def _is_exclusively_owned(operands: list[Any], position: int) -> bool:
    """Return whether the list holds the only references to this operand, so that it is safe to overwrite.

    Anything else that could observe the memory holds a reference: a view, an export, the engine's table of values, a
    variable or a pending send. The operand is never assigned to a local variable here, since that would add one.
    """
    if type(operands[position]) is not np.ndarray or not (
        _owns_memory(operands[position]) and operands[position].flags.writeable
    ):
        return False
    references_in_list = list(map(id, operands)).count(id(operands[position]))
    return sys.getrefcount(operands[position]) == references_in_list + 1  # The argument is one more reference.


def _widened(op: Op, kernel: Kernel, infer: Inference) -> Kernel:
    """Wrap a kernel so that it computes on half-precision operands in float32, and converts its result back."""

    def widened(*operands: Any) -> Any:
        spec = infer(operands)
        half_dtypes = [value.dtype for value in operands if is_half(getattr(value, "dtype", FLOAT32))]
        if op.name == "nextafter":  # The step size depends on the dtype, so this op cannot use float32.
            return kernel(*[np.asarray(value, spec.dtype) for value in operands])
        # As in NumPy, a Python float takes the precision of the other operand.
        rounded = [
            np.asarray(value, half_dtypes[0]) if type(value) is float and op.is_elementwise else value
            for value in operands
        ]
        result = kernel(
            *[value.astype(FLOAT32) if is_half(getattr(value, "dtype", FLOAT32)) else value for value in rounded]
        )
        if spec.parts:
            return TupleValue(np.asarray(value, part.dtype) for value, part in zip(result, spec.parts, strict=True))
        return np.asarray(result, spec.dtype)

    return widened
