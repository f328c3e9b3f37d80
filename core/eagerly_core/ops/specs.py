"""Dtypes, and all that a client knows of a tensor without asking: its dtype and shape."""

import math
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from eagerly_core.errors import InvalidArgumentError, InvalidTypeError

Array = npt.NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]
Scalar = bool | int | float | complex

SCALAR_TYPES = frozenset({bool, int, float, complex})
MAX_DIMENSIONS = 32

DTYPES: dict[str, DType] = {
    name: np.dtype(name)
    for name in (
        "bool",
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *(f"float{bits}" for bits in (16, 32, 64)),
        *(f"complex{bits}" for bits in (64, 128)),
    )
}
# dtype.name is computed afresh on every use, which takes longer than a small op.
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Spec(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def dtype_name(dtype: Any) -> str:
    """Takes anything that NumPy reads as a dtype."""
    try:
        return DTYPE_NAMES[np.dtype(dtype).newbyteorder("=")]
    except (TypeError, KeyError):
        raise InvalidTypeError(f"A tensor cannot have the dtype {dtype!s}. Use one of {', '.join(DTYPES)}.") from None


def checked_spec(dtype: Any, shape: Shape) -> Spec:
    spec = Spec(DTYPES[dtype_name(dtype)], shape)
    if len(shape) > MAX_DIMENSIONS:
        raise InvalidArgumentError(f"A tensor has at most {MAX_DIMENSIONS} dimensions, not {len(shape)}.")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * spec.dtype.itemsize >= 2**63:
        raise InvalidArgumentError(f"No tensor can have the shape {shape}: a length is negative, or it is too large.")
    return spec
