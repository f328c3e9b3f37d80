"""The index of a bundle, which is a table whose values are protobuf messages.

The empty key maps to the `Header`. Each tensor's name maps to an `Entry`, which gives the tensor's dtype, shape and
position in a data file. The entry of a tensor that was saved in pieces lists slices instead, and each slice has an
entry of its own, under a key that starts with a zero byte.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from google.protobuf.message import DecodeError

from eagerly_core.bundles.tables import decode_table, encode_table, mask_crc, unmask_crc
from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.ops.shards import TensorSlice
from eagerly_core.ops.specs import Shape
from eagerly_protos.bundle_pb2 import Entry, Header

_FORMAT_VERSION = 1  # TensorFlow merges only bundles whose headers give the same version.


class Region(NamedTuple):
    """A rectangular part of a tensor.

    Attributes:
        whole_shape: The shape of the tensor.
        start: The index of the part's first element in the tensor.
        shape: The shape of the part.
        full_axes: The axes that were given as `-`, without a start and a length. The index records that, because
            TensorFlow restores a slice of strings only if it is asked for in the form in which it was saved.
    """

    whole_shape: Shape
    start: Shape
    shape: Shape
    full_axes: tuple[int, ...] = ()

    @classmethod
    def whole(cls, shape: Shape) -> "Region":
        """Return the region that covers all of a tensor of this shape."""
        return cls(shape, (0,) * len(shape), shape)

    def is_valid(self) -> bool:
        """Return whether the part has the tensor's rank and lies inside it."""
        return len(self.whole_shape) == len(self.start) == len(self.shape) and all(
            0 <= first <= first + length <= limit
            for limit, first, length in zip(self.whole_shape, self.start, self.shape, strict=True)
        )


class StoredSlice(NamedTuple):
    """The location of a slice's data, and the size of that data in the file."""

    location: TensorSlice
    size_bytes: int


@dataclass
class Index:
    """The index of the bundle whose file names begin with `prefix`.

    Attributes:
        prefix: The URL of the index file, without `.index`.
        shard_count: The number of data files.
        entries: The entries of tensors and of slices, by key.
    """

    prefix: str
    shard_count: int
    entries: dict[bytes, Entry] = field(default_factory=dict)

    @classmethod
    def decode(cls, prefix: str, data: bytes) -> "Index":
        """Parse the content of the file PREFIX.index.

        Raises:
            ValueError: The file is damaged.
            UnimplementedError: The file uses a feature that eagerly lacks.
        """
        records = dict(decode_table(data, f"{prefix}.index"))
        if b"" not in records:
            raise ValueError("it has no header")
        try:
            header = Header.FromString(records.pop(b""))
            if header.is_big_endian or header.version.min_consumer > _FORMAT_VERSION:
                raise UnimplementedError(f"{prefix}.index is big-endian, or of a newer format than eagerly can read.")
            entries = {key: Entry.FromString(record) for key, record in records.items()}
        except DecodeError as error:
            raise ValueError(str(error)) from None
        if header.shards < 0 or not all(0 <= entry.shard < header.shards for entry in entries.values()):
            raise ValueError("it refers to a data file that its header does not count")
        return cls(prefix, header.shards, entries)

    def encode(self) -> bytes:
        """Return the content of the file PREFIX.index."""
        records = {key: entry.SerializeToString() for key, entry in self.entries.items()}
        header = Header(shards=self.shard_count, version=Header.Version(producer=_FORMAT_VERSION))
        return encode_table({b"": header.SerializeToString(), **records})

    def data_url(self, shard: int) -> str:
        """Return the URL of the data file that has this number."""
        return f"{self.prefix}.data-{shard:05}-of-{self.shard_count:05}"

    def shape(self, key: bytes) -> Shape:
        """Return the shape of the tensor or slice that has this key."""
        return tuple([axis.length for axis in self.entries[key].shape.axes])

    def slices(self, name: bytes, item_bytes: int | None) -> list[StoredSlice]:
        """Return the slices of a tensor, of which most tensors have one. They need not cover it.

        Args:
            name: The tensor's name, which must be in `entries`.
            item_bytes: The size of one element, or None for strings.

        Raises:
            ValueError: The index is damaged.
        """
        whole_shape, slices = self.shape(name), []
        parts = [
            (_slice_key(name, part), tuple([extent.start for extent in part.extents]))
            for part in self.entries[name].slices
        ]
        for key, start in parts or [(name, Region.whole(whole_shape).start)]:
            if key not in self.entries:
                raise ValueError("a tensor lists a slice that has no entry")
            entry, shape = self.entries[key], self.shape(key)
            count = math.prod(shape)
            has_right_size = entry.size >= count if item_bytes is None else entry.size == count * item_bytes
            if not has_right_size or not Region(whole_shape, start, shape).is_valid():
                raise ValueError("a tensor's size does not fit its shape")
            url, crc32c = self.data_url(entry.shard), unmask_crc(entry.masked_crc32c)
            slices.append(StoredSlice(TensorSlice(url, entry.offset, start, shape, crc32c), entry.size))
        return slices

    def add(self, name: bytes, dtype: int, region: Region, *, offset: int, size_bytes: int, crc32c: int) -> None:
        """Record that the first data file holds a region of a tensor, whose dtype has TensorFlow's number `dtype`.

        Raises:
            InvalidArgumentError: The name is empty, or the tensor conflicts with one that the index has.
        """
        if not name:
            raise InvalidArgumentError("a tensor's name is empty")
        key = name
        if region.shape != region.whole_shape:
            extents = zip(region.start, region.shape, strict=True)
            part = Entry.Slice(extents=[Entry.Slice.Extent(start=start, length=length) for start, length in extents])
            for axis in region.full_axes:
                part.extents[axis].Clear()
            self._insert(name, Entry(dtype=dtype, shape=_shape_message(region.whole_shape), slices=[part]))
            key = _slice_key(name, part)
        shape = _shape_message(region.shape)
        self._insert(
            key, Entry(dtype=dtype, shape=shape, offset=offset, size=size_bytes, masked_crc32c=mask_crc(crc32c))
        )

    def extend(self, other: "Index") -> None:
        """Take over the entries of another index, and number its data files after those of this one.

        Raises:
            InvalidArgumentError: Both have a tensor of one name, and those are not different slices of one tensor.
        """
        for key, entry in other.entries.items():
            entry.shard += self.shard_count
            self._insert(key, entry)
        self.shard_count += other.shard_count

    def _insert(self, key: bytes, entry: Entry) -> None:
        existing = self.entries.setdefault(key, entry)
        if existing is entry:
            return
        if not (existing.slices and entry.slices):
            raise InvalidArgumentError(f"the checkpoint would have two tensors with the key {key!r}")
        if existing.dtype != entry.dtype or existing.shape != entry.shape:
            raise InvalidArgumentError(f"the slices of {key!r} disagree about its dtype or shape")
        existing.slices.extend(entry.slices)


def _shape_message(shape: Shape) -> Entry.Shape:
    return Entry.Shape(axes=[Entry.Shape.Axis(length=length) for length in shape])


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
    escaped_name = b"\0\xff".join([run.replace(b"\xff", b"\xff\0") for run in name.split(b"\0")])
    return b"\0" + escaped_name + b"\0\1" + rank + b"".join(map(_encode_ordered_int, numbers))


def _encode_ordered_int(number: int) -> bytes:
    """Encode a signed integer in OrderedCode: as two's complement in n bytes, with the top n bits flipped."""
    size = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size)
