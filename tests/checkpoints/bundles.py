"""Writes TensorFlow tensor bundles of float32 arrays, including the compressed ones that only old versions wrote."""

import struct
from pathlib import Path

import cramjam
import google_crc32c

from eagerly_protos.bundle_pb2 import Entry, Header

# Each compression is a pair of LevelDB's type number and the function that compresses a block.
UNCOMPRESSED = 0, bytes
SNAPPY = 1, lambda block: bytes(cramjam.snappy.compress_raw(block))

RECORDS_PER_BLOCK = 8


def varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def masked_checksum(data):
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def write_bundle(prefix, arrays, compression=UNCOMPRESSED):
    records, data = [(b"", Header(shards=1).SerializeToString())], b""
    for name, array in sorted(arrays.items()):
        entry = Entry(dtype=1, offset=len(data), size=array.nbytes, masked_crc32c=masked_checksum(array.tobytes()))
        for length in array.shape:
            entry.shape.axes.add(length=length)
        records.append((name.encode(), entry.SerializeToString()))
        data += array.tobytes()
    prefix.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{prefix}.data-00000-of-00001").write_bytes(data)
    Path(f"{prefix}.index").write_bytes(_table(records, *compression))


def _table(records, compression_type, compress):
    table = bytearray()

    def append_block(records):
        block = b"".join(b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in records)
        # The block has one restart point, at offset 0.
        stored = compress(block + struct.pack("<II", 0, 1)) + bytes([compression_type])
        handle = varint(len(table)) + varint(len(stored) - 1)
        table.extend(stored + struct.pack("<I", masked_checksum(stored)))
        return handle

    groups = [records[start : start + RECORDS_PER_BLOCK] for start in range(0, len(records), RECORDS_PER_BLOCK)]
    index = [(group[-1][0], append_block(group)) for group in groups]
    footer = append_block([]) + append_block(index)
    return bytes(table) + footer.ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57)
