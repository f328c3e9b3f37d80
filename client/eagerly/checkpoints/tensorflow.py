"""Reads TensorFlow's checkpoint format, the tensor bundle, without importing TensorFlow.

A bundle is a PREFIX.index file and data files named PREFIX.data-00000-of-00002 and so on. The index is a LevelDB table,
which is a sorted list of keys and values, and its values are protobuf messages. The empty key maps to the `Header`.
Each tensor's name maps to an `Entry`, which gives the tensor's dtype, shape and position in a data file. The entry of a
tensor that was saved in pieces lists slices instead, and each slice has an entry of its own, under a key that starts
with a zero byte.
"""

import io
import math
from collections.abc import Iterator

from eagerly.checkpoints.catalogue import MAX_INDEX_BYTES, Catalogue, StoredTensor, parsing, read_index, require
from eagerly.checkpoints.other_formats import TABLE_MAGIC
from eagerly_core import errors
from eagerly_core.files.access import File
from eagerly_core.files.varints import read_varint
from eagerly_core.ops.shards import TensorSlice, checksum
from eagerly_core.ops.specs import Shape, Spec, checked_spec
from eagerly_protos.bundle_pb2 import Entry, Header

_FOOTER_BYTES = 48
_CRC_MASK = 0xA282EAD8
_CONSUMER_VERSION = 1  # The version of the bundle format that this reader implements.
_UNCOMPRESSED, _SNAPPY = 0, 1

# The dtype for each number in TensorFlow's DataType enum.
_DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    8: "complex64",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
    # Quantised types are read as plain integers.
    11: "int8",
    12: "uint8",
    13: "int32",
    15: "int16",
    16: "uint16",
}
_NON_NUMERIC_DTYPES = {7, 20, 21}  # Strings, resources and variants.


def read(index: File) -> Catalogue:
    """Return the catalogue of the bundle that has this .index file."""
    with parsing(index, "the index of a TensorFlow checkpoint"):
        records = dict(_read_table(index))
        header, catalogue = Header.FromString(records.pop(b"")), Catalogue()
        if header.is_big_endian or header.version.min_consumer > _CONSUMER_VERSION:
            raise errors.UnimplementedError(f"{index.url} is big-endian, or of a newer format than eagerly can read.")
        prefix = index.url.removesuffix(".index")
        shards = [f"{prefix}.data-{number:05}-of-{header.shards:05}" for number in range(header.shards)]
        for key, record in records.items():
            entry = Entry.FromString(record)
            if key.startswith(b"\0") or entry.dtype in _NON_NUMERIC_DTYPES:
                continue
            if entry.dtype not in _DTYPES:
                catalogue.tensors[key.decode()] = f"TensorFlow's number {entry.dtype}"
                continue
            spec = checked_spec(_DTYPES[entry.dtype], _shape(entry))
            slice_entries = [
                (Entry.FromString(records[_slice_key(key, part)]), [extent.start for extent in part.extents])
                for part in entry.slices
            ]
            slices = tuple(
                [
                    _tensor_slice(part, start, spec, shards)
                    for part, start in slice_entries or [(entry, [0] * len(spec.shape))]
                ]
            )
            if sum(math.prod(tensor_slice.shape) for tensor_slice in slices) != math.prod(spec.shape):
                raise ValueError(f"the slices of {key.decode()!r} do not cover it")
            catalogue.tensors[key.decode()] = StoredTensor(spec, slices)
        stored_tensors = [tensor for tensor in catalogue.tensors.values() if isinstance(tensor, StoredTensor)]
        for url in {tensor_slice.url for tensor in stored_tensors for tensor_slice in tensor.slices}:
            require(url)
        return catalogue


def _shape(entry: Entry) -> Shape:
    return tuple([axis.length for axis in entry.shape.axes])


def _tensor_slice(entry: Entry, start: list[int], whole: Spec, shards: list[str]) -> TensorSlice:
    """Return the location of an entry's data, which begins at the index `start` within the whole tensor."""
    shape = _shape(entry)
    is_inside = all(
        0 <= first <= first + length <= limit for first, length, limit in zip(start, shape, whole.shape, strict=True)
    )
    if not is_inside or entry.size != Spec(whole.dtype, shape).size_bytes:
        raise ValueError("a tensor's size does not fit its shape")
    return TensorSlice(shards[entry.shard], entry.offset, tuple(start), shape, _unmask_crc(entry.masked_crc32c))


def _read_table(index: File) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keys and values of a LevelDB table. Its footer locates an index block, which locates the others."""
    data = read_index(index)
    if len(data) < _FOOTER_BYTES or not data.endswith(TABLE_MAGIC):
        raise ValueError("it does not end as a table does")
    remaining_bytes = MAX_INDEX_BYTES  # How much more the blocks may expand to, in total.

    def read_block(handle: io.BytesIO) -> bytes:
        """Check and decompress the block whose offset and size are the next two numbers in `handle`.

        In the file, a block is followed by its compression type (one byte) and its checksum (four bytes).
        """
        nonlocal remaining_bytes
        start = read_varint(handle)
        end = start + read_varint(handle)
        if checksum(data[start : end + 1]) != _unmask_crc(int.from_bytes(data[end + 1 : end + 5], "little")):
            raise ValueError("a block fails its checksum")
        block, compression = data[start:end], data[end]
        if compression not in (_UNCOMPRESSED, _SNAPPY):
            raise errors.UnimplementedError(
                f"{index.url} uses compression type {compression}, and only Snappy is supported. "
                "Save the checkpoint again with TensorFlow."
            )
        # Snappy data begins with its uncompressed length.
        remaining_bytes -= read_varint(io.BytesIO(block)) if compression == _SNAPPY else len(block)
        if remaining_bytes < 0:
            raise ValueError(f"its blocks expand to more than the limit of {MAX_INDEX_BYTES >> 20} MiB")
        return _decompress(block) if compression == _SNAPPY else block

    footer = io.BytesIO(data[-_FOOTER_BYTES : -len(TABLE_MAGIC)])
    read_block(footer)  # The footer first locates the metaindex block, which is not needed here.
    index_block = read_block(footer)
    if any(footer.read()):
        raise ValueError("its footer is not padded with zeros")
    for _, handle in _read_records(index_block):
        yield from _read_records(read_block(io.BytesIO(handle)))


def _decompress(block: bytes) -> bytes:
    """Decompress a block of Snappy data."""
    import cramjam

    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise ValueError(f"a block cannot be decompressed: {error}") from None


def _read_records(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keys and values of a block. A stored key omits the prefix that it shares with the one before."""
    # The block ends with 4-byte offsets for seeking, called restart points, and their count. A full scan skips them.
    restart_count = int.from_bytes(block[-4:], "little")
    length = len(block) - 4 * (restart_count + 1)
    records, key = io.BytesIO(block), b""
    while records.tell() < length:
        shared, unshared, value_bytes = read_varint(records), read_varint(records), read_varint(records)
        key = key[:shared] + records.read(unshared)
        yield key, records.read(value_bytes)


def _unmask_crc(crc: int) -> int:
    """Recover a CRC-32C from the form in which LevelDB stores it, which is rotated and offset by a constant."""
    rotated = (crc - _CRC_MASK) % 2**32
    return (rotated >> 17 | rotated << 15) % 2**32


def _slice_key(name: bytes, part: Entry.Slice) -> bytes:
    """Return the index key of a slice: 0, the tensor's name, its rank, and each axis's start and length.

    The fields are encoded in TensorFlow's OrderedCode, in which encoded keys sort in the order of their fields.
    """
    rank = bytes([1, len(part.extents)] if part.extents else [0])
    numbers = [
        number
        for extent in part.extents
        for number in (extent.start, extent.length if extent.HasField("length") else -1)
    ]
    return b"\0" + name.replace(b"\0", b"\0\xff") + b"\0\1" + rank + b"".join(map(_encode_ordered_int, numbers))


def _encode_ordered_int(number: int) -> bytes:
    """Encode a signed integer in OrderedCode: as two's complement in n bytes, with the top n bits flipped."""
    size = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size)
