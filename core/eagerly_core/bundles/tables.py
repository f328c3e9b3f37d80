"""Decodes and encodes LevelDB's tables. A table is a list of keys and values, called records, sorted by key.

The records are stored in blocks. A *handle* is the offset and size of a block, as two varints. After the data blocks
come a metaindex block, which bundles do not use, and an index block, which maps each data block's last key to its
handle. The footer holds the handles of those two blocks, and a magic number.
"""

import io
import itertools
import struct
from collections.abc import Iterator, Mapping

from eagerly_core import errors
from eagerly_core.files.varints import encode_varint, read_varint
from eagerly_core.ops.shards import checksum

Record = tuple[bytes, bytes]

TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
MAX_TABLE_BYTES = 256 << 20

_BLOCK_BYTES = 256 << 10
_FOOTER_BYTES = 48
_CRC_MASK = 0xA282EAD8
_UNCOMPRESSED, _SNAPPY = 0, 1
# TensorFlow stores every 16th key in full, so the keys of its blocks expand by a factor of 16 at most.
_MAX_KEY_EXPANSION = 64


def mask_crc(crc: int) -> int:
    """Return the form in which LevelDB stores a CRC-32C, which is rotated and offset by a constant."""
    return ((crc >> 15 | crc << 17) + _CRC_MASK) % 2**32


def unmask_crc(crc: int) -> int:
    """Recover a CRC-32C from the result of `mask_crc`."""
    rotated = (crc - _CRC_MASK) % 2**32
    return (rotated >> 17 | rotated << 15) % 2**32


def encode_table(records: Mapping[bytes, bytes]) -> bytes:
    """Return the table that has these keys and values. It is not compressed, and it stores every key in full."""
    table = bytearray()

    def append_block(block_records: list[Record]) -> bytes:
        """Append a block with its compression type and checksum, and return its handle."""
        block = _encode_block(block_records)
        handle = encode_varint(len(table)) + encode_varint(len(block))
        block += bytes([_UNCOMPRESSED])
        table.extend(block + mask_crc(checksum(block)).to_bytes(4, "little"))
        return handle

    handles = [(group[-1][0], append_block(group)) for group in _split_into_blocks(sorted(records.items()))]
    footer = append_block([]) + append_block(handles)
    return bytes(table) + footer.ljust(_FOOTER_BYTES - len(TABLE_MAGIC), b"\0") + TABLE_MAGIC


def decode_table(data: bytes, url: str) -> Iterator[Record]:
    """Yield the keys and values of a table. `url` names its file in messages.

    Raises:
        ValueError: The table is damaged, or expands to more than `MAX_TABLE_BYTES`.
        UnimplementedError: A block has an unknown compression.
    """
    if len(data) < _FOOTER_BYTES or not data.endswith(TABLE_MAGIC):
        raise ValueError("it does not end as a table does")
    remaining_bytes = MAX_TABLE_BYTES  # How much more the blocks may expand to, in total.

    def read_block(handle: io.BytesIO) -> bytes:
        """Check and decompress the block whose offset and size are the next two numbers in `handle`.

        In the file, a block is followed by its compression type (one byte) and its checksum (four bytes).
        """
        nonlocal remaining_bytes
        start = read_varint(handle)
        end = start + read_varint(handle)
        if end >= len(data) or checksum(data[start : end + 1]) != unmask_crc(
            int.from_bytes(data[end + 1 : end + 5], "little")
        ):
            raise ValueError("a block fails its checksum")
        block, compression = data[start:end], data[end]
        if compression not in (_UNCOMPRESSED, _SNAPPY):
            raise errors.UnimplementedError(
                f"{url} uses compression type {compression}, and only Snappy is supported. "
                "Save the checkpoint again with TensorFlow."
            )
        # Snappy data begins with its uncompressed length.
        remaining_bytes -= read_varint(io.BytesIO(block)) if compression == _SNAPPY else len(block)
        if remaining_bytes < 0:
            raise ValueError(f"its blocks expand to more than the limit of {MAX_TABLE_BYTES >> 20} MiB")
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
    records, key, key_bytes = io.BytesIO(block), b"", 0
    while records.tell() < length:
        shared, unshared, value_bytes = read_varint(records), read_varint(records), read_varint(records)
        key_bytes += shared + unshared
        if records.tell() + unshared + value_bytes > length or key_bytes > _MAX_KEY_EXPANSION * length:
            raise ValueError("a record is too long for its block")
        key = key[:shared] + records.read(unshared)
        yield key, records.read(value_bytes)


def _split_into_blocks(records: list[Record]) -> Iterator[list[Record]]:
    group, size_bytes = [], 0
    for key, value in records:
        group.append((key, value))
        size_bytes += len(key) + len(value)
        if size_bytes >= _BLOCK_BYTES:
            yield group
            group, size_bytes = [], 0
    if group:
        yield group


def _encode_block(records: list[Record]) -> bytes:
    """Return a block in which every record is a restart point. An empty block has one restart point too."""
    encoded = [b"\0" + encode_varint(len(key)) + encode_varint(len(value)) + key + value for key, value in records]
    restarts = list(itertools.accumulate(map(len, encoded[:-1]), initial=0))
    return b"".join(encoded) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
