"""The Python array API standard (version 2025.12) for eagerly's tensors, with NumPy's `einsum`, `pad` and `split`.

```python
from eagerly import xp

x = xp.reshape(xp.arange(6.0), (2, 3))
assert xp.sum(x * 2, axis=1).numpy().tolist() == [6.0, 24.0]
```

Each function queues an op and returns its result at once. Inside `with eg.device(name)`, the op runs on that device.
Otherwise it runs on the device of a variable among its inputs, or else of its largest input, and a tensor without
inputs is created locally.

A wrong shape, axis or dtype raises `InvalidArgumentError` at the call. An error that depends on the data, such as a
singular matrix, is raised when the result is read. A negative axis counts from the last axis. Dtypes are NumPy's, and
promote by NumPy's rules.
"""

# ruff: noqa: I001
from math import e, inf, nan, pi

from eagerly.xp import fft, linalg
from eagerly.xp.creation import (
    arange, asarray, empty, empty_like, eye, from_dlpack, full, full_like, linspace, meshgrid, ones, ones_like,
    tril, triu, zeros, zeros_like,
)  # fmt: skip
from eagerly.xp.dtypes import (
    astype, bool, can_cast, complex128, complex64, finfo, float16, float32, float64, iinfo, int16, int32, int64,
    int8, isdtype, result_type, uint16, uint32, uint64, uint8,
)  # fmt: skip
from eagerly.xp.einstein import einsum
from eagerly.xp.elementwise import (
    abs, acos, acosh, add, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert, bitwise_left_shift,
    bitwise_or, bitwise_right_shift, bitwise_xor, ceil, clip, conj, copysign, cos, cosh, divide, equal, exp, expm1,
    floor, floor_divide, greater, greater_equal, hypot, imag, isfinite, isinf, isnan, less, less_equal, log, log10,
    log1p, log2, logaddexp, logical_and, logical_not, logical_or, logical_xor, maximum, minimum, multiply, negative,
    nextafter, not_equal, positive, pow, real, reciprocal, remainder, round, sign, signbit, sin, sinh, sqrt, square,
    subtract, tan, tanh, trunc, where,
)  # fmt: skip
from eagerly.xp.extensions import pad, split
from eagerly.xp.inspection import __array_namespace_info__
from eagerly.xp.manipulation import (
    broadcast_arrays, broadcast_shapes, broadcast_to, concat, expand_dims, flip, moveaxis, permute_dims, repeat,
    reshape, roll, squeeze, stack, take, take_along_axis, tile, unstack,
)  # fmt: skip
from eagerly.xp.products import matmul, matrix_transpose, tensordot, vecdot
from eagerly.xp.reductions import (
    all, any, argmax, argmin, count_nonzero, cumulative_prod, cumulative_sum, diff, max, mean, min, prod, std, sum,
    var,
)  # fmt: skip
from eagerly.xp.searching import (
    argsort, isin, nonzero, searchsorted, sort, unique_all, unique_counts, unique_inverse, unique_values,
)  # fmt: skip
from eagerly_core.ops.specs import DTYPES as _DTYPES
from eagerly_core.ops.specs import DType as _DType

bfloat16: _DType
__array_api_version__ = "2025.12"
newaxis = None

__all__ = [
    "__array_api_version__", "__array_namespace_info__", "abs", "acos", "acosh", "add", "all", "any", "arange",
    "argmax", "argmin", "argsort", "asarray", "asin", "asinh", "astype", "atan", "atan2", "atanh", "bfloat16",
    "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bool",
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "can_cast", "ceil", "clip", "complex64", "complex128",
    "concat", "conj", "copysign", "cos", "cosh", "count_nonzero", "cumulative_prod", "cumulative_sum", "diff",
    "divide", "e", "einsum", "empty", "empty_like", "equal", "exp", "expand_dims", "expm1", "eye", "fft", "finfo",
    "flip", "float16", "float32", "float64", "floor", "floor_divide", "from_dlpack", "full", "full_like", "greater",
    "greater_equal", "hypot", "iinfo", "imag", "inf", "int8", "int16", "int32", "int64", "isdtype", "isfinite",
    "isin", "isinf", "isnan", "less", "less_equal", "linalg", "linspace", "log", "log1p", "log2", "log10",
    "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "matmul", "matrix_transpose", "max",
    "maximum", "mean", "meshgrid", "min", "minimum", "moveaxis", "multiply", "nan", "negative", "newaxis",
    "nextafter", "nonzero", "not_equal", "ones", "ones_like", "pad", "permute_dims", "pi", "positive", "pow", "prod",
    "real", "reciprocal", "remainder", "repeat", "reshape", "result_type", "roll", "round", "searchsorted", "sign",
    "signbit", "sin", "sinh", "sort", "split", "sqrt", "square", "squeeze", "stack", "std", "subtract", "sum", "take",
    "take_along_axis", "tan", "tanh", "tensordot", "tile", "tril", "triu", "trunc", "uint8", "uint16", "uint32",
    "uint64", "unique_all", "unique_counts", "unique_inverse", "unique_values", "unstack", "var", "vecdot", "where",
    "zeros", "zeros_like",
]  # fmt: skip


def _load_bfloat16(name: str) -> _DType:
    """Implement the module's `__getattr__`. `bfloat16` is loaded at first use, because importing ml_dtypes is slow."""
    if name != "bfloat16":
        raise AttributeError(f"module 'eagerly.xp' has no attribute {name!r}")
    return _DTYPES[name]


# A type checker that saw a module-level `__getattr__` would accept every misspelt name.
globals()["__getattr__"] = _load_bfloat16
