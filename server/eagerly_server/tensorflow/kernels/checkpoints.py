"""Kernels of the ops with which `tf.train.Checkpoint` saves and restores variables.

To save, each task writes the variables that it holds as a bundle in a temporary folder, and then one task, which is
usually the client, merges those bundles. To restore, each task reads its own variables from the merged bundle.
"""

import os
import re
from collections.abc import Sequence

import numpy as np

from eagerly_core.bundles.index import Region
from eagerly_core.errors import InvalidArgumentError, UnimplementedError
from eagerly_core.ops.specs import Array, DType
from eagerly_server.tensorflow import bundle_files
from eagerly_server.tensorflow.kernels.table import KernelEnvironment, implements
from eagerly_server.tensorflow.tensors import STRING

_SHAPE_AND_SLICE = re.compile(rb"((?:\d+ )+)((?:-|\d+,\d+)(?::(?:-|\d+,\d+))*)")
_MAX_SHAPE_AND_SLICE_BYTES = 4096


@implements("SaveV2", is_blocking=True)
def _save(prefix: Array, names: Array, slices: Array, *arrays: Array, environment: KernelEnvironment) -> None:
    tensors = []
    for (name, region), array in zip(_named_regions(names, slices, len(arrays)), arrays, strict=True):
        if not isinstance(array, np.ndarray):
            raise UnimplementedError(f"eagerly cannot save a {type(array).__name__}, only a tensor")
        if region is not None and region.shape != array.shape:
            raise InvalidArgumentError(
                f"the slice of {name!r} has the shape {region.shape}, and its data {array.shape}"
            )
        tensors.append(bundle_files.SavedTensor(name, region or Region.whole(array.shape), array))
    bundle_files.write_bundle(environment.data_roots, _path(prefix), tensors)


@implements("RestoreV2", is_blocking=True)
def _restore(
    prefix: Array, names: Array, slices: Array, *, dtypes: Sequence[DType], environment: KernelEnvironment
) -> list[Array]:
    wanted = _named_regions(names, slices, len(dtypes))
    reader = bundle_files.BundleReader(environment.data_roots, _path(prefix))
    return [reader.read(name, dtype, region) for (name, region), dtype in zip(wanted, dtypes, strict=True)]


@implements("MergeV2Checkpoints", is_blocking=True)
def _merge(
    prefixes: Array,
    target: Array,
    *,
    environment: KernelEnvironment,
    delete_old_dirs: bool = True,
    allow_missing_files: bool = False,
) -> None:
    sources = list(map(os.fsdecode, _strings(prefixes)))
    bundle_files.merge_bundles(environment.data_roots, sources, _path(target), allow_missing=allow_missing_files)
    if delete_old_dirs:
        bundle_files.remove_empty_folders(environment.data_roots, sources)


def _path(prefix: Array) -> str:
    if prefix.dtype != STRING or prefix.size != 1:
        raise InvalidArgumentError("a checkpoint's prefix must be one string")
    return os.fsdecode(prefix.item())


def _strings(vector: Array) -> list[bytes]:
    if vector.dtype != STRING or vector.ndim != 1:
        raise InvalidArgumentError(f"a vector of strings is needed, not {vector.dtype}{list(vector.shape)}")
    return list(vector)


def _named_regions(names: Array, slices: Array, count: int) -> list[tuple[bytes, Region | None]]:
    if not names.size == slices.size == count:
        raise InvalidArgumentError(f"{count} tensors came with {names.size} names and {slices.size} slices")
    return list(zip(_strings(names), map(_parse_region, _strings(slices)), strict=True))


def _parse_region(text: bytes) -> Region | None:
    """Parse a shape and a slice such as `10 4 2,3:-`, which is 3 rows from row 2 of a 10 by 4 tensor."""
    if not text:  # The whole tensor is meant.
        return None
    if len(text) <= _MAX_SHAPE_AND_SLICE_BYTES and (match := _SHAPE_AND_SLICE.fullmatch(text)):
        whole_shape, extents = tuple(map(int, match[1].split())), match[2].split(b":")
        if len(extents) == len(whole_shape):
            axes = [
                (0, limit) if extent == b"-" else map(int, extent.split(b","))
                for extent, limit in zip(extents, whole_shape, strict=True)
            ]
            start, shape = zip(*axes, strict=True)
            full_axes = tuple([axis for axis, extent in enumerate(extents) if extent == b"-"])
            region = Region(whole_shape, start, shape, full_axes)
            if region.is_valid():
                return region
    raise InvalidArgumentError(f"{text[:100]!r} is not a shape and a slice inside it, such as '10 4 2,3:-'")
