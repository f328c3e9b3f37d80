"""Writes, reads and merges the files of TensorFlow's checkpoints, inside the data roots and the memory limit.

A client names a prefix, from which the names of the index, the data files and their drafts are derived. Any of those
can be a symbolic link, so it is not enough to check the prefix: every URL passes `_admit` before it is used.
"""

import contextlib
import math
import posixpath
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from eagerly_core import errors
from eagerly_core.bundles.dtypes import DATA_TYPES
from eagerly_core.bundles.index import Index, Region, StoredSlice
from eagerly_core.bundles.strings import decode_strings, encode_strings
from eagerly_core.bundles.tables import MAX_TABLE_BYTES
from eagerly_core.files import access
from eagerly_core.files.urls import Roots, is_local
from eagerly_core.ops.shards import TensorSlice, bytes_of, checksum
from eagerly_core.ops.specs import Array, DType
from eagerly_server.tensorflow.memory import reserve_bytes
from eagerly_server.tensorflow.tensors import STRING, STRING_OVERHEAD_BYTES, encode_dtype

_STRING_COPIES = 3  # Encoding or decoding a tensor of strings holds this many copies of its text at once.


class SavedTensor(NamedTuple):
    """An array to save, as a region of the tensor that has this name in the checkpoint."""

    name: bytes
    region: Region
    array: Array


class BundleReader:
    """Reads tensors from one bundle, and counts all that it has returned against the memory limit.

    Raises:
        NotFoundError: The bundle has no index file.
        DataLossError: The index is damaged.
    """

    def __init__(self, roots: Roots, prefix: str) -> None:
        index = _read_index(roots, prefix)
        if index is None:
            raise errors.NotFoundError(f"it finds no {prefix}.index. Every task must see the checkpoint at one path")
        self._roots, self._index = roots, index
        self._held_bytes = 0  # The runner charges a kernel's results only when the kernel returns.

    def read(self, name: bytes, dtype: DType, region: Region | None) -> Array:
        """Return a region of a tensor, or all of it, from whichever stored slices overlap that region.

        Raises:
            NotFoundError: The bundle has no such tensor, or a data file is missing.
            InvalidArgumentError: The tensor has another dtype or shape, or its slices do not cover the region.
            DataLossError: A file is damaged.
        """
        label, entry = name.decode(errors="backslashreplace"), self._index.entries.get(name)
        if entry is None:
            raise errors.NotFoundError(f"Key {label} not found in checkpoint {self._index.prefix}")
        if entry.dtype != encode_dtype(dtype):
            stored_dtype = DATA_TYPES.get(entry.dtype, entry.dtype)
            raise errors.InvalidArgumentError(
                f"{label} was saved as {stored_dtype}, not as {DATA_TYPES[encode_dtype(dtype)]}"
            )
        with _reporting_damage(f"{self._index.prefix}.index"):
            slices = self._index.slices(name, None if dtype == STRING else dtype.itemsize)
        shape = self._index.shape(name)
        region = region or Region.whole(shape)
        if region.whole_shape != shape:
            raise errors.InvalidArgumentError(f"{label} was saved with the shape {shape}, not {region.whole_shape}")
        overlaps = [(stored, overlap) for stored in slices if (overlap := _overlap(stored.location, region))]
        if sum(math.prod(overlap.shape) for _, overlap in overlaps) != math.prod(region.shape):
            raise errors.InvalidArgumentError(f"the saved slices of {label} do not cover the part to restore")
        if len(overlaps) == 1 and overlaps[0][0].location.shape == region.shape:
            return self._read_slice(overlaps[0][0], dtype, label)
        self._hold(math.prod(region.shape) * dtype.itemsize)
        result = np.full(region.shape, b"", STRING) if dtype == STRING else np.zeros(region.shape, dtype)
        for stored, overlap in overlaps:
            source = _spans(overlap, stored.location.start)
            result[_spans(overlap, region.start)] = self._read_slice(stored, dtype, label)[source]
            if dtype != STRING:  # The slice has been freed, but the result may still refer to its strings.
                self._held_bytes -= stored.size_bytes
        return result

    def _read_slice(self, stored: StoredSlice, dtype: DType, label: str) -> Array:
        """Read all of a stored slice, because its checksum covers all of it."""
        location = stored.location
        file = _find_data(self._roots, location.url)
        with _reporting_damage(file.url):
            if stored.size_bytes > file.size:
                raise ValueError(f"it is too short to hold {label}")
            if dtype == STRING:
                count = math.prod(location.shape)
                self._hold(stored.size_bytes + count * STRING_OVERHEAD_BYTES)
                reserve_bytes(self._held_bytes + (_STRING_COPIES - 1) * stored.size_bytes)
                strings, crc32c = decode_strings(access.read(file, location.offset, stored.size_bytes), count)
                array = np.array(strings, STRING).reshape(location.shape)
            else:
                self._hold(stored.size_bytes)
                array = np.empty(location.shape, dtype)
                access.read_into(file, location.offset, bytes_of(array).data)
                crc32c = checksum(array)
            if crc32c != location.crc32c:
                raise ValueError(f"{label} fails its checksum")
        return array

    def _hold(self, size_bytes: int) -> None:
        self._held_bytes += size_bytes
        reserve_bytes(self._held_bytes)


def write_bundle(roots: Roots, prefix: str, tensors: Iterable[SavedTensor]) -> None:
    """Write a bundle with one data file, a tensor at a time. A local bundle that exists is replaced only at the end."""
    index = Index(_admit_prefix(roots, prefix), shard_count=1)
    data_url = _admit(roots, index.data_url(0))

    def pieces() -> Iterator[bytes | memoryview]:
        offset = 0
        for name, region, array in tensors:
            data, crc32c = _encode(array)
            index.add(name, encode_dtype(array.dtype), region, offset=offset, size_bytes=len(data), crc32c=crc32c)
            offset += len(data)
            yield data

    if is_local(data_url):
        draft_url = _draft_url(roots, data_url)
        try:
            access.write(draft_url, pieces())
            access.move(draft_url, data_url)
        except Exception:
            with contextlib.suppress(errors.EagerlyError):
                access.remove(draft_url)
            raise
    else:  # An object store would have to copy a draft.
        access.write(data_url, pieces())
    _write_index(roots, index)


def merge_bundles(roots: Roots, prefixes: Sequence[str], target: str, *, allow_missing: bool) -> None:
    """Turn several bundles into one, by renaming their data files and replacing their indexes with a single one.

    Every file is checked before any is changed.

    Raises:
        InvalidArgumentError: A bundle is missing and that is not allowed, all are missing, or their tensors conflict.
        NotFoundError: A data file is missing.
    """
    merged = Index(_admit_prefix(roots, target), shard_count=0)
    index_urls, data_urls = [], []
    for prefix in prefixes:
        if (index := _read_index(roots, prefix)) is not None:
            index_urls.append(f"{index.prefix}.index")
            data_urls += [_find_data(roots, index.data_url(shard)).url for shard in range(index.shard_count)]
            merged.extend(index)
        elif not allow_missing:
            raise errors.InvalidArgumentError(f"it finds no {prefix}.index. Every task must write to one file system")
    if not index_urls:
        raise errors.InvalidArgumentError("none of the checkpoints to merge exists")
    new_urls = [_admit(roots, merged.data_url(shard)) for shard in range(merged.shard_count)]
    for old_url, new_url in zip(data_urls, new_urls, strict=True):
        if old_url != new_url:
            access.move(old_url, new_url)
    _write_index(roots, merged)
    for url in set(index_urls) - {f"{merged.prefix}.index"}:
        access.remove(url)


def remove_empty_folders(roots: Roots, prefixes: Sequence[str]) -> None:
    """Delete the folders that held these bundles. A folder stays if it is not empty, or if it is itself a root."""
    for folder in {posixpath.dirname(_admit_prefix(roots, prefix)) for prefix in prefixes}:
        with contextlib.suppress(errors.EagerlyError):
            access.remove_empty_folder(_admit(roots, folder))


def _admit(roots: Roots, location: str) -> str:
    """Return a location's normalised URL, if both it and its folder are under a root once links are followed.

    The folder matters because renaming or deleting a link changes the folder of the link, wherever the link points.
    """
    try:
        url = roots.admit(location)
        roots.admit(posixpath.dirname(url))
    except errors.PermissionDeniedError as error:
        raise errors.PermissionDeniedError(
            f"{error}, or pass data_roots=[FOLDER] to Server or LocalCluster. "
            "TensorFlow's clients can use only the roots that are named in this way"
        ) from None
    return url


def _admit_prefix(roots: Roots, prefix: str) -> str:
    return _admit(roots, f"{prefix}.index").removesuffix(".index")


def _draft_url(roots: Roots, url: str) -> str:
    return _admit(roots, f"{url}.tempstate{secrets.token_hex(8)}")


def _find_data(roots: Roots, url: str) -> access.File:
    file = access.find(_admit(roots, url))
    if file is None:
        raise errors.NotFoundError(f"{url} is missing, though the checkpoint's index names it")
    return file


def _read_index(roots: Roots, prefix: str) -> Index | None:
    """Return a bundle's index, or None if there is no such file."""
    prefix = _admit_prefix(roots, prefix)
    file = access.find(f"{prefix}.index")
    if file is None:
        return None
    with _reporting_damage(file.url):
        if file.size > MAX_TABLE_BYTES:
            raise ValueError(f"it has {file.size:,} bytes, and the limit is {MAX_TABLE_BYTES >> 20} MiB")
        reserve_bytes(file.size)
        return Index.decode(prefix, access.read(file, 0, file.size))


def _write_index(roots: Roots, index: Index) -> None:
    url = _admit(roots, f"{index.prefix}.index")
    access.replace(url, index.encode(), draft_url=_draft_url(roots, url))


@contextlib.contextmanager
def _reporting_damage(url: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise errors.DataLossError(f"{url} is damaged: {error}") from None


def _encode(array: Array) -> tuple[bytes | memoryview, int]:
    """Return an array as a data file holds it, with its checksum. Contiguous numbers are not copied."""
    if array.dtype == STRING:
        strings = array.ravel().tolist()
        reserve_bytes(_STRING_COPIES * sum(map(len, strings)) + len(strings) * STRING_OVERHEAD_BYTES)
        return encode_strings(strings)
    if not array.flags.c_contiguous:
        reserve_bytes(array.nbytes)
        array = array.copy()
    return bytes_of(array).data, checksum(array)


def _overlap(stored: TensorSlice, region: Region) -> Region | None:
    """Return the part of a region that a stored slice holds, or None if they have no element in common."""
    start = tuple(map(max, stored.start, region.start))
    axes = zip(start, stored.start, stored.shape, region.start, region.shape, strict=True)
    shape = tuple([min(a + a_length, b + b_length) - first for first, a, a_length, b, b_length in axes])
    return Region(region.whole_shape, start, shape) if min(shape, default=1) > 0 else None


def _spans(region: Region, origin: Sequence[int]) -> tuple[slice, ...]:
    """Return the index that selects a region from an array whose first element is at `origin` in the whole tensor."""
    axes = zip(region.start, region.shape, origin, strict=True)
    return tuple([slice(first - offset, first - offset + length) for first, length, offset in axes])
