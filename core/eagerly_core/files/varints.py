"""Varints: unsigned integers that are stored in 7 bits for each byte, with the lowest bits first."""

import io


def read_varint(stream: io.BytesIO) -> int:
    """Read a varint of at most 64 bits. Raise ValueError if it is longer, or if the stream ends inside it."""
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = stream.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number is too long")


def encode_varint(value: int) -> bytes:
    """Return the varint for a number that is not negative."""
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
