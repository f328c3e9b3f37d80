"""Groups a checkpoint's small tensors into batches, each of which a task reads with one load op.

A load op runs on a thread of its own, and finds and opens its file, which takes about a millisecond however few bytes
it reads. So small tensors that lie close together in one file, and have the same dtype and device, are loaded as one
vector. Ordinary ops then copy each tensor out of that vector.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from eagerly.checkpoints.catalogue import StoredTensor
from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.operations import DEEP_COPY, operation
from eagerly.runtime.scopes import Device, target_of
from eagerly.tensors import indices
from eagerly.tensors.tensor import Tensor, select
from eagerly_core.files.access import BLOCK_BYTES
from eagerly_core.ops.shards import TensorSlice, joined_checksum
from eagerly_core.ops.specs import Spec

MAX_BATCHED_TENSOR_BYTES = 64 << 10
MAX_BATCH_TENSORS = 1000

Batch = dict[str, StoredTensor]
"""Tensors by name, in file order. A large or sliced tensor is alone in its batch."""


def group(tensors: Mapping[str, StoredTensor], devices: Mapping[str, str | None], batch_size: int) -> list[Batch]:
    """Divide tensors into batches of at most `batch_size`. `devices` has the device for each name.

    A task reads remote files through a cache of blocks. The tensors of a batch begin in one block, and the batches are
    in file order, so each block is used completely before the cache evicts it.
    """
    groups = defaultdict[Any, list[tuple[str, StoredTensor]]](list)
    for name, stored in sorted(tensors.items(), key=lambda item: _file_position(item[1])):
        spec, (url, offset) = stored.spec, _file_position(stored)
        is_small = 0 < spec.size_bytes <= MAX_BATCHED_TENSOR_BYTES
        is_whole = len(stored.slices) == 1 and stored.slices[0].shape == spec.shape
        device = devices[name]
        target = target_of(device) if isinstance(device, Device) else None  # Two contexts can use one device name.
        key = (url, offset // BLOCK_BYTES, spec.dtype, target or device) if is_small and is_whole else name
        groups[key].append((name, stored))
    return [
        dict(items[start : start + batch_size])
        for items in groups.values()
        for start in range(0, len(items), batch_size)
    ]


def join(batch: Batch) -> StoredTensor:
    """Return what to load for a batch: its only tensor, or a vector of the elements of all its tensors.

    Tensors that are adjacent in the file become one slice of the vector, so that they are read with one request.
    """
    first = next(iter(batch.values()))
    if len(batch) == 1:
        return first
    slices: list[TensorSlice] = []
    total_elements, previous_end = 0, None
    for spec, (piece,) in batch.values():
        start, length = total_elements, math.prod(spec.shape)
        offset, crc32c = piece.offset, piece.crc32c
        if offset == previous_end:
            previous = slices.pop()
            start, offset = previous.start[0], previous.offset
            if crc32c is not None and previous.crc32c is not None:  # A file has checksums for all tensors or for none.
                crc32c = joined_checksum(previous.crc32c, crc32c, spec.size_bytes)
        total_elements, previous_end = total_elements + length, piece.offset + spec.size_bytes
        slices.append(TensorSlice(piece.url, offset, (start,), (total_elements - start,), crc32c, piece.version))
    return StoredTensor(Spec(first.spec.dtype, (total_elements,)), tuple(slices))


def split(batch: Batch, loaded: Tensor) -> dict[str, Tensor]:
    """Return a batch's tensors by name, given the value that was loaded for `join(batch)`."""
    if len(batch) == 1:
        return dict.fromkeys(batch, loaded)
    tensors, start = {}, 0
    for name, (spec, _) in batch.items():
        stop = start + math.prod(spec.shape)
        elements = select(loaded, indices.normalise(slice(start, stop), loaded.shape))
        if len(spec.shape) != 1:
            elements = dispatch(operation("reshape", shape=spec.shape), elements)
        # Without the copy, one tensor would keep the memory of the whole vector alive.
        tensors[name], start = Tensor(dispatch(DEEP_COPY, elements)), stop
    return tensors


def _file_position(stored: StoredTensor) -> tuple[str, int]:
    """Return the file and the offset at which a tensor's first slice begins."""
    return stored.slices[0].url, stored.slices[0].offset
