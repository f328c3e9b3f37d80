"""Converts between TensorFlow's tensor messages and NumPy arrays. A string tensor is an object array of `bytes`."""

import io
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eagerly_core.bundles.dtypes import DATA_TYPES
from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.files.varints import encode_varint, read_varint
from eagerly_core.ops.specs import DTYPE_NAMES, DTYPES, Array, DType, Shape
from eagerly_protos import tensorflow_graph_pb2 as pb
from eagerly_server.tensorflow.memory import reserve

STRING: DType = np.dtype(object)
STRING_OVERHEAD_BYTES = 48
"""Roughly the memory that an element of a string tensor takes beyond its text."""
MAX_MESSAGE_BYTES = 2**31 - 1
"""TensorFlow sends a tensor as one message, and this is protobuf's limit on a message."""

# For each dtype that a task has tensors of, the list in which a message holds such elements.
_ELEMENT_FIELDS = {
    **dict.fromkeys(["int8", "int16", "int32", "uint8", "uint16"], "small_integers"),
    **dict.fromkeys(["bfloat16", "float16"], "half_bits"),
    "bool": "bools",
    "complex64": "complex64_parts",
    "complex128": "complex128_parts",
    "float32": "floats",
    "float64": "doubles",
    "int64": "int64s",
    "string": "strings",
    "uint32": "uint32s",
    "uint64": "uint64s",
}
_NUMBERS = {name: number for number, name in DATA_TYPES.items()}


def decode_dtype(number: int) -> DType:
    """Return the dtype for a number of TensorFlow's DataType enum."""
    name = DATA_TYPES.get(number, "")
    if name not in _ELEMENT_FIELDS:
        raise UnimplementedError(f"eagerly has no tensors of TensorFlow's type {name or number}")
    return STRING if name == "string" else DTYPES[name]


def encode_dtype(dtype: DType) -> int:
    """Return a dtype's number in TensorFlow's DataType enum."""
    return _NUMBERS["string" if dtype == STRING else DTYPE_NAMES[dtype]]


def zeros(shape: Sequence[int], dtype: DType) -> Array:
    """Return an array of zeros, or of empty strings, after checking the memory limit."""
    reserve(shape, dtype)
    return np.full(shape, b"", dtype) if dtype == STRING else np.zeros(shape, dtype)


def decode_shape(message: pb.Shape) -> Shape | None:
    """Return a shape, in which -1 is an unknown length, or None if even the rank is unknown."""
    return None if message.unknown_rank else tuple([axis.length for axis in message.axes])


def write_shape(message: pb.Shape, value: Any) -> None:
    """Write a value's shape into an empty message. A value that is not an array, such as a variable, is a scalar."""
    for length in value.shape if isinstance(value, np.ndarray) else ():
        message.axes.add(length=length)


def decode_tensor(message: pb.Tensor) -> Array:
    """Return the array that a message holds. The array may be read-only."""
    dtype = decode_dtype(message.dtype)
    shape = decode_shape(message.shape)
    if shape is None or min(shape, default=0) < 0:
        raise InvalidArgumentError("a tensor's shape is not fully known")
    reserve(shape, dtype)
    count = math.prod(shape)
    content = message.content
    if content:
        elements = _split_strings(content, count) if dtype == STRING else np.frombuffer(content, dtype)
    else:
        elements = _elements_from_field(message, dtype)
        if len(elements) < count:
            # TensorFlow leaves out the repeats of the last element, and may leave out every element if all are zero.
            zero = b"" if dtype == STRING else 0
            filler = elements[-1] if len(elements) else zero
            elements = np.concatenate([elements, np.full(count - len(elements), np.array(filler, dtype), dtype)])
    if len(elements) != count:
        raise InvalidArgumentError(f"a tensor of the shape {shape} came with {len(elements)} elements")
    return elements.reshape(shape)


def write_tensor(message: pb.Tensor, value: Any) -> None:
    """Write an array into an empty message."""
    if not isinstance(value, np.ndarray):
        raise UnimplementedError(f"eagerly cannot send a {type(value).__name__} to another task, only a tensor")
    if value.nbytes >= MAX_MESSAGE_BYTES:
        raise InvalidArgumentError(f"TensorFlow's protocol cannot carry a tensor of {value.nbytes:,} bytes")
    message.dtype = encode_dtype(value.dtype)
    message.shape.SetInParent()
    write_shape(message.shape, value)
    if value.dtype == STRING:
        message.content = b"".join([*(encode_varint(len(text)) for text in value.flat), *value.flat])
    else:
        message.content = value.tobytes()


def _elements_from_field(message: pb.Tensor, dtype: DType) -> Array:
    field = _ELEMENT_FIELDS[DATA_TYPES[message.dtype]]
    field_values = getattr(message, field)[:]
    if field == "half_bits":
        return np.array(field_values, np.uint16).view(dtype)
    if dtype.kind == "c":
        return np.array(field_values, np.finfo(dtype).dtype).view(dtype)
    return np.array(field_values, dtype)


def _split_strings(content: bytes, count: int) -> Array:
    stream = io.BytesIO(content)
    lengths = [read_varint(stream) for _ in itertools.repeat(None, count)]
    return np.array([stream.read(length) for length in lengths], STRING)
