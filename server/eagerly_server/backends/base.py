"""The NumPy backend, whose methods are the seam that any other overrides."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eagerly_core.ops import specs
from eagerly_core.ops.op import Attributes, Kernel, Op
from eagerly_core.ops.specs import FLOAT32, Array, Operand, Spec, TupleValue, is_half

Inference = Callable[[Sequence[Any]], Spec]


class Backend:
    """Holds a task's arrays and binds ops to kernels."""

    may_block = False
    """Whether even a small op or copy can wait, as on a GPU's queue. If so, the engine runs nothing inline."""

    def count_gpus(self) -> int:
        return 0

    def adopt(self, array: Array) -> Any:
        return array

    def to_host(self, value: Any) -> Any:
        """One of this backend's arrays as NumPy's, and anything else as it is."""
        return value

    def describe(self, value: Any) -> Operand:
        return specs.describe(value)

    def copy(self, value: Any) -> Any:
        return value.copy()

    def owners(self, value: Any) -> list[Any]:
        """The arrays whose memory a result keeps alive."""
        if type(value) is TupleValue:
            return [owner for part in value for owner in self.owners(part)]
        if not isinstance(value, np.ndarray):
            return []
        return [value.base if isinstance(value.base, np.ndarray) else value]

    def kernel(self, op: Op, attributes: Attributes, device: str, widens: bool) -> Kernel:
        kernel = functools.partial(op.kernel, **attributes) if attributes else op.kernel
        return _widened(op, kernel, self.inference(op, attributes)) if widens else kernel

    def overwriter(self, op: Op, attributes: Attributes) -> Callable[[list[Any]], Any] | None:
        """Computes the result in the memory of an operand that only the list holds, or else gives None."""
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
        """Gives the spec of the result for these values."""
        infer = functools.lru_cache(64)(lambda *operands: op.infer(operands, attributes))
        return lambda values: infer(*map(self.describe, values))


def _is_exclusively_owned(operands: list[Any], position: int) -> bool:
    """Whatever could see the memory holds a reference: a view, an export, an id, a variable or a pending send."""
    if type(operands[position]) is not np.ndarray or not (
        operands[position].flags.owndata and operands[position].flags.writeable
    ):
        return False
    references_in_list = list(map(id, operands)).count(id(operands[position]))
    return sys.getrefcount(operands[position]) == references_in_list + 1


def _widened(op: Op, kernel: Kernel, infer: Inference) -> Kernel:
    def widened(*operands: Any) -> Any:
        spec = infer(operands)
        half_dtypes = [value.dtype for value in operands if is_half(getattr(value, "dtype", FLOAT32))]
        if op.name == "nextafter":  # Its step is that of the result's dtype.
            return kernel(*[np.asarray(value, spec.dtype) for value in operands])
        # As in NumPy, a Python float takes the precision of the tensor beside it.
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
