"""The supported dtypes, and `Spec`, the dtype and shape that a client knows about a tensor without asking its task."""

import math
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import reraise_if_from_signal_handler

Array = npt.NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]
Scalar = bool | int | float | complex

UNKNOWN: Any = None
"""Marks a length that depends on data. It lasts only while a function is traced; otherwise the length is fetched."""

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
    """Maps names to dtypes, and adds bfloat16 when it is first looked up."""

    def __missing__(self, name: str) -> DType:
        if name != "bfloat16":
            raise KeyError(name)
        import ml_dtypes  # This import takes longer than the rest of a worker's start, so it is deferred.

        return self.setdefault(name, np.dtype(ml_dtypes.bfloat16))


class _DTypeNames(dict[DType, str]):
    """Maps dtypes to names, and recognises bfloat16 without importing ml_dtypes."""

    def __missing__(self, dtype: DType) -> str:
        if not is_bfloat16(dtype):
            raise KeyError(dtype)
        return "bfloat16"


DTYPES = _DTypes({name: np.dtype(name) for name in ALL_DTYPE_NAMES if name != "bfloat16"})
# NumPy computes `dtype.name` on every access, which takes longer than a small op, so the names are cached here.
DTYPE_NAMES = _DTypeNames({dtype: name for name, dtype in DTYPES.items()})


class Spec(NamedTuple):
    """The dtype and shape of a value.

    An op with several results gives one `TupleValue`. Its spec lists the results' specs in `parts`, and its own dtype
    and shape are placeholders.
    """

    dtype: DType
    shape: Shape
    parts: "tuple[Spec, ...]" = ()

    @property
    def size_bytes(self) -> int:
        """The size of the value's elements in bytes. An unknown length counts as 1."""
        if self.parts:
            return sum(part.size_bytes for part in self.parts)
        return math.prod([length for length in self.shape if length is not UNKNOWN]) * self.dtype.itemsize

    @property
    def is_known(self) -> bool:
        """Whether every length is known."""
        return UNKNOWN not in self.shape and all(part.is_known for part in self.parts)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}".replace("None", "?")


Operand = Spec | type
"""A tensor's spec, or the type of a Python scalar."""


class TupleValue(tuple[Any, ...]):
    """The results of an op that has several. They stay on the op's task, where the op `pick` extracts each one."""

    @property
    def nbytes(self) -> int:
        """The total size of the results in bytes."""
        return sum(part.nbytes for part in self)


def describe(value: Any) -> Operand:
    """Return the spec of a NumPy array or NumPy scalar, or the type of any other value."""
    return Spec(value.dtype, value.shape) if isinstance(value, np.ndarray | np.generic) else type(value)


def is_bfloat16(dtype: DType) -> bool:
    """Return whether the dtype is bfloat16, without importing ml_dtypes."""
    return dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType) -> bool:
    """Return whether the dtype is float16 or bfloat16."""
    return dtype == FLOAT16 or is_bfloat16(dtype)


def is_supported(dtype: DType) -> bool:
    """Return whether a tensor can have this dtype."""
    return dtype in DTYPE_NAMES or is_bfloat16(dtype)


def category(dtype: DType) -> str:
    """Return NumPy's one-letter `dtype.kind`, but "f" for bfloat16, which NumPy does not know as a float."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def dtype_name(dtype: Any) -> str:
    """Return the name of anything that NumPy accepts as a dtype. Raise InvalidTypeError if it is not supported."""
    try:
        resolved = DTYPES[dtype] if type(dtype) is str and dtype == "bfloat16" else np.dtype(dtype)
        return DTYPE_NAMES[resolved if resolved.isnative else resolved.newbyteorder()]
    except (TypeError, KeyError) as error:
        reraise_if_from_signal_handler(error)
        choices = ", ".join(ALL_DTYPE_NAMES)
        raise InvalidTypeError(f"A tensor cannot have the dtype {dtype!s}. Use one of {choices}.") from None


def checked_spec(dtype: Any, shape: Shape) -> Spec:
    """Return a spec, or raise InvalidArgumentError if no tensor can have this dtype and shape."""
    spec, lengths = Spec(DTYPES[dtype_name(dtype)], shape), list(filter(None, shape))  # This omits 0 and UNKNOWN.
    if len(shape) > MAX_DIMENSIONS:
        raise InvalidArgumentError(f"A tensor has at most {MAX_DIMENSIONS} dimensions, not {len(shape)}.")
    if min(lengths, default=0) < 0 or math.prod(lengths) * spec.dtype.itemsize >= 2**63:
        raise InvalidArgumentError(f"No tensor can have the shape {shape}: a length is negative, or it is too large.")
    return spec
