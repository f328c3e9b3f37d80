"""eagerly's own checkpoint format: a folder of safetensors files, called shards, and a JSON index.

The index records the shard, offset, dtype, shape and CRC-32C of every tensor. Its first line holds the checksum of the
rest of the index. Shards are part of the checkpoint only once the index names them.

A sharded variable is stored as several ordinary tensors, called *blocks*, each with a range of its rows. The index's
optional field "joined" lists them. A reader that does not know that field still reads every block, under its own name.
"""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from eagerly.checkpoints.catalogue import Catalogue, StoredTensor, parsing, read_index, require
from eagerly_core import VERSION, errors
from eagerly_core.files import access, urls
from eagerly_core.files.access import File
from eagerly_core.ops.shards import TensorSlice, checksum
from eagerly_core.ops.specs import DTYPE_NAMES, Spec, checked_spec

INDEX = "eagerly.index.json"
FORMAT_VERSION = 1
SHARD_NAME = re.compile(r"shard-([0-9]+)-[0-9a-f]{8}-[0-9]+\.safetensors")
"""Matches the name of a shard. The group is the time at which its save began, in seconds since the epoch."""

_FIRST_LINE = b'{"crc32c": "%08x",\n'


class Shard(NamedTuple):
    """The file that one task writes: its name, its safetensors header, and each tensor's dtype and shape, in order."""

    name: str
    header: bytes
    specs: Mapping[str, Spec]

    @property
    def size_bytes(self) -> int:
        """The size of the whole file."""
        return len(self.header) + sum(spec.size_bytes for spec in self.specs.values())


def index_for(
    shards: list[Shard], checksums: list[list[int]], metadata: Mapping[str, Any], joined: Mapping[str, list[str]]
) -> bytes:
    """Return the content of a checkpoint's index.

    Args:
        shards: The files that the tasks wrote.
        checksums: For each shard, the CRC-32C of each tensor.
        metadata: The user's JSON values.
        joined: For each tensor that is stored in blocks of rows, the names of its blocks in order.
    """
    document: dict[str, Any] = {"version": FORMAT_VERSION, "metadata": metadata, "shards": {}, "tensors": {}}
    for shard, tensor_checksums in zip(shards, checksums, strict=True):
        offset = len(shard.header)
        document["shards"][shard.name] = {
            "size": shard.size_bytes,
            "header_size": offset,
            "header_crc32c": checksum(shard.header),
        }
        for (name, spec), crc in zip(shard.specs.items(), tensor_checksums, strict=True):
            document["tensors"][name] = {
                "shard": shard.name,
                "offset": offset,
                "dtype": DTYPE_NAMES[spec.dtype],
                "shape": spec.shape,
                "crc32c": crc,
            }
            offset += spec.size_bytes
    if joined:
        document["joined"] = joined
    # `_FIRST_LINE` supplies the opening brace, so the checksum becomes the first field of the JSON object.
    rest = json.dumps(document, indent=1).encode().removeprefix(b"{\n") + b"\n"
    return _FIRST_LINE % checksum(rest) + rest


def read_document(index: File) -> Any:
    """Return the JSON document of an index, after checking its checksum and its format version."""
    with parsing(index, "a checkpoint's index", may_be_another_format=False):
        data = read_index(index).replace(b"\r\n", b"\n")  # Git on Windows converts the line endings of text files.
        rest = data.partition(b"\n")[2]
        # A newer format may use another checksum, so the version is read first, to mention it if the checksum fails.
        version_match = re.match(rb'\s*"version": ([0-9]+)', rest)
        version_problem = (
            f"It has format version {int(version_match[1])}, and eagerly {VERSION} reads up to {FORMAT_VERSION}"
            if version_match and int(version_match[1]) > FORMAT_VERSION
            else ""
        )
        if data != _FIRST_LINE % checksum(rest) + rest:
            raise ValueError(f"it fails its checksum. {version_problem}".strip())
        if version_problem:
            raise errors.FailedPreconditionError(f"Cannot read {index.url}. {version_problem}. Upgrade eagerly.")
        return json.loads(data)


def read(index: File) -> Catalogue:
    """Return the catalogue of the checkpoint that has this index, after checking each shard's size and header."""
    document, folder = read_document(index), index.url.rpartition("/")[0]
    with parsing(index, "a checkpoint's index", may_be_another_format=False):
        for name, shard in document["shards"].items():
            _check_shard(require(urls.join(folder, name)), shard)
        tensors = {}
        url_of = functools.cache(functools.partial(urls.join, folder))
        for name, entry in document["tensors"].items():
            spec, url = checked_spec(entry["dtype"], tuple(entry["shape"])), url_of(entry["shard"])
            tensors[name] = StoredTensor(
                spec, (TensorSlice(url, entry["offset"], (0,) * len(spec.shape), spec.shape, entry["crc32c"]),)
            )
        for name, block_names in document.get("joined", {}).items():
            tensors[name] = _join_rows([tensors.pop(block_name) for block_name in block_names])
        return Catalogue({**tensors}, document["metadata"])


def _join_rows(blocks: list[StoredTensor]) -> StoredTensor:
    """Return the tensor whose rows are those of the blocks, in order."""
    dtype, row_shape = blocks[0].spec.dtype, blocks[0].spec.shape[1:]
    slices, rows = [], 0
    for spec, (piece,) in blocks:
        if (spec.dtype, spec.shape[1:]) != (dtype, row_shape):
            raise ValueError("the blocks of a tensor differ in dtype or shape")
        slices.append(piece._replace(start=(rows, *piece.start[1:])))
        rows += spec.shape[0]
    return StoredTensor(Spec(dtype, (rows, *row_shape)), tuple(slices))


def _check_shard(file: File, expected: Any) -> None:
    """Raise DataLossError unless the shard's size and header match its entry in the index."""
    if file.size != expected["size"]:
        raise errors.DataLossError(f"{file.url} has {file.size:,} bytes, and was written with {expected['size']:,}.")
    if checksum(access.read(file, 0, expected["header_size"])) != expected["header_crc32c"]:
        raise errors.DataLossError(f"{file.url} is damaged: its header fails its checksum.")
