"""The form in which a data file holds a tensor of strings.

The length of each string comes first, as a varint. Then come a masked checksum of the lengths, and the strings
themselves. That checksum and the tensor's own both take each length as a 32-bit integer, and not as it is stored.
"""

import io
import struct
from collections.abc import Sequence

from eagerly_core.bundles.tables import mask_crc
from eagerly_core.files.varints import encode_varint, read_varint
from eagerly_core.ops.shards import checksum


def encode_strings(strings: Sequence[bytes]) -> tuple[bytes, int]:
    """Return the stored form of a tensor's strings, and the CRC-32C for its entry in the index."""
    lengths = list(map(len, strings))
    packed = _pack(lengths)
    tail = b"".join([_pack([mask_crc(checksum(packed))]), *strings])
    return b"".join([*map(encode_varint, lengths), tail]), checksum(packed + tail)


def decode_strings(data: bytes, count: int) -> tuple[list[bytes], int]:
    """Return the strings that are stored in `data`, and the CRC-32C that their entry must have.

    Raises:
        ValueError: The data does not hold `count` strings.
    """
    stream = io.BytesIO(data)
    lengths = [read_varint(stream) for _ in range(count)]
    if stream.tell() + 4 + sum(lengths) != len(data):
        raise ValueError("the lengths of a tensor's strings do not add up to its size")
    crc32c = checksum(_pack(lengths) + memoryview(data)[stream.tell() :])
    stream.read(4)  # The tensor's checksum covers the checksum of the lengths.
    return [stream.read(length) for length in lengths], crc32c


def _pack(numbers: Sequence[int]) -> bytes:
    if max(numbers, default=0) >= 2**32:
        raise ValueError("a string has 4 GiB or more")
    return struct.pack(f"<{len(numbers)}I", *numbers)
