"""The kernels with which a task writes and reads its own shard of a checkpoint.

A shard is the file that holds one task's tensors. Each task accesses the files itself, and only under the folders that
`context.data_roots` allows.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from eagerly_core import errors
from eagerly_core.files import access
from eagerly_core.ops.kernel_context import KernelContext
from eagerly_core.ops.specs import DTYPES, Array, Shape


class TensorSlice(NamedTuple):
    """A rectangular block of a tensor, whose elements are stored in a file in row-major order.

    Attributes:
        url: The file.
        offset: The position of the block's first byte in the file.
        start: The index of the block's first element in the whole tensor.
        shape: The shape of the block.
        crc32c: The checksum of the block's bytes, if the checkpoint records one.
        version: For a block with no checksum, the file's `access.File.version` when `offset` was read from its header.
            It detects a file that was replaced since then. An empty string skips that check.
    """

    url: str
    offset: int
    start: Shape
    shape: Shape
    crc32c: int | None
    version: str = ""


def checksum(data: bytes | Array) -> int:
    """Return the CRC-32C of bytes or of a contiguous array."""
    import google_crc32c

    return int(google_crc32c.value(data if isinstance(data, bytes) else bytes_of(data)))


def joined_checksum(first: int, second: int, second_size_bytes: int) -> int:
    """Return the CRC-32C of two byte strings joined together, given the CRC-32C of each and the size of the second."""
    import google_crc32c

    # A CRC is affine over XOR. So the effect of `first` is the same whether the second string or zeros follow it.
    zeros = bytes(second_size_bytes)
    return int(google_crc32c.extend(first, zeros) ^ google_crc32c.value(zeros) ^ second)


def write(context: KernelContext, header: Any, *values: Any, url: str, **_: Any) -> Array:
    """Write a file that holds the header followed by each value's bytes, and return each value's checksum."""
    checksums = []

    def pieces() -> Iterator[bytes | memoryview]:
        yield context.backend.to_host(header).tobytes()
        for value in values:
            array = np.asarray(context.backend.to_host(value), order="C")
            checksums.append(checksum(array))
            yield bytes_of(array).data

    access.write(context.data_roots.admit(url), pieces())
    return np.array(checksums, np.uint32)


def read(context: KernelContext, *, name: str, pieces: tuple[Any, ...], shape: Shape, dtype: str) -> Array:
    """Assemble a tensor from `pieces`, each of which holds the fields of a `TensorSlice`. `name` is for errors."""
    tensor = np.zeros(shape, DTYPES[dtype])
    for piece in map(TensorSlice._make, pieces):
        file = access.find(context.data_roots.admit(piece.url))
        if file is None:
            raise errors.NotFoundError(f"it finds no {piece.url}. Every task must see the checkpoint at one path")
        if piece.version not in ("", file.version):
            raise errors.AbortedError(f"{piece.url} has changed since it was opened. Open it again")
        spans: Any = [slice(start, start + length) for start, length in zip(piece.start, piece.shape, strict=True)]
        destination = tensor[tuple(spans) or ...]  # For a 0-d tensor, `...` gives a view and `()` would give a copy.
        block = destination if destination.flags.c_contiguous else np.empty_like(destination, order="C")
        access.read_into(file, piece.offset, bytes_of(block).data)
        if piece.crc32c is not None and piece.crc32c != checksum(block):
            raise errors.DataLossError(f"{piece.url} is damaged: the tensor {name!r} fails its checksum")
        if block is not destination:
            destination[...] = block
    return tensor


def bytes_of(array: Array) -> Array:
    """Return a flat view of the bytes of a contiguous array."""
    return array.reshape(-1).view(np.uint8)
