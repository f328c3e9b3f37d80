"""Dtypes, and all that a client knows of a tensor without asking: its dtype and shape."""

import math
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import reraise_interrupt

Array = npt.NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]
Scalar = bool | int | float | complex

UNKNOWN: Any = None
"""A length that depends on data. Outside a trace, the client learns it at once."""

SCALAR_TYPES = frozenset({bool, int, float, complex})
MAX_DIMENSIONS = 32

FLOAT16, FLOAT32 = np.dtype("float16"), np.dtype("float32")
ALL_DTYPE_NAMES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    "bfloat16",
    *(f"float{bits}" for bits in (16, 32, 64)),
    *(f"complex{bits}" for bits in (64, 128)),
)


class _DTypes(dict[str, DType]):
    def __missing__(self, name: str) -> DType:
        if name != "bfloat16":
            raise KeyError(name)
        import ml_dtypes  # It takes longer to load than all else in a worker, so it waits until it is needed.

        return self.setdefault(name, np.dtype(ml_dtypes.bfloat16))


class _DTypeNames(dict[DType, str]):
    def __missing__(self, dtype: DType) -> str:
        if not is_bfloat16(dtype):
            raise KeyError(dtype)
        return "bfloat16"


DTYPES = _DTypes({name: np.dtype(name) for name in ALL_DTYPE_NAMES if name != "bfloat16"})
# dtype.name is computed afresh on every use, which takes longer than a small op.
DTYPE_NAMES = _DTypeNames({dtype: name for name, dtype in DTYPES.items()})


class Spec(NamedTuple):
    """An op with several results gives one Bundle, whose spec has `parts` and no dtype or shape to speak of."""

    dtype: DType
    shape: Shape
    parts: "tuple[Spec, ...]" = ()

    @property
    def size_bytes(self) -> int:
        """With 1 for each unknown length."""
        if self.parts:
            return sum(part.size_bytes for part in self.parts)
        return math.prod([length for length in self.shape if length is not UNKNOWN]) * self.dtype.itemsize

    @property
    def is_known(self) -> bool:
        return UNKNOWN not in self.shape and all(part.is_known for part in self.parts)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}".replace("None", "?")


Operand = Spec | type
"""A tensor's spec, or the type of a Python scalar."""


class TupleValue(tuple[Any, ...]):
    """The results of one op. They stay on its task, where `pick` takes them out."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)


def describe(value: Any) -> Operand:
    return Spec(value.dtype, value.shape) if isinstance(value, np.ndarray | np.generic) else type(value)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType) -> bool:
    return dtype == FLOAT16 or is_bfloat16(dtype)


def is_supported(dtype: DType) -> bool:
    return dtype in DTYPE_NAMES or is_bfloat16(dtype)


def category(dtype: DType) -> str:
    """NumPy's letter for its kind, which NumPy does not know for bfloat16."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def dtype_name(dtype: Any) -> str:
    """Takes anything that NumPy reads as a dtype."""
    try:
        resolved = DTYPES[dtype] if type(dtype) is str and dtype == "bfloat16" else np.dtype(dtype)
        return DTYPE_NAMES[resolved if resolved.isnative else resolved.newbyteorder()]
    except (TypeError, KeyError) as error:
        reraise_interrupt(error)
        choices = ", ".join(ALL_DTYPE_NAMES)
        raise InvalidTypeError(f"A tensor cannot have the dtype {dtype!s}. Use one of {choices}.") from None


def checked_spec(dtype: Any, shape: Shape) -> Spec:
    spec, lengths = Spec(DTYPES[dtype_name(dtype)], shape), list(filter(None, shape))
    if len(shape) > MAX_DIMENSIONS:
        raise InvalidArgumentError(f"A tensor has at most {MAX_DIMENSIONS} dimensions, not {len(shape)}.")
    if min(lengths, default=0) < 0 or math.prod(lengths) * spec.dtype.itemsize >= 2**63:
        raise InvalidArgumentError(f"No tensor can have the shape {shape}: a length is negative, or it is too large.")
    return spec
