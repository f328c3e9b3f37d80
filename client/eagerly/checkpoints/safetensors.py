"""The safetensors format: a header's length, the header as JSON, and then the tensors' bytes."""

import json
import operator
from collections.abc import Mapping

from eagerly.checkpoints.catalogue import Catalogue, StoredTensor, parsing, read_index, require
from eagerly_core import errors
from eagerly_core.files import access, urls
from eagerly_core.files.access import File
from eagerly_core.ops.shards import TensorSlice
from eagerly_core.ops.specs import DTYPE_NAMES, Spec, checked_spec

METADATA = "__metadata__"
_LENGTH_BYTES = 8
# The format's code for each dtype that eagerly supports.
_DTYPE_BY_CODE = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_CODE_BY_DTYPE = {dtype: code for code, dtype in _DTYPE_BY_CODE.items()}


def header_for(specs: Mapping[str, Spec]) -> bytes:
    """Return the bytes that precede the tensors in a file: the length of the header, and then the header.

    The format has no complex128, so such a tensor is described as float64 with an extra axis of length 2.
    """
    entries, end = {}, 0
    for name, spec in specs.items():
        dtype, start, end = _CODE_BY_DTYPE.get(DTYPE_NAMES[spec.dtype]), end, end + spec.size_bytes
        entries[name] = {
            "dtype": dtype or "F64",
            "shape": spec.shape if dtype else (*spec.shape, 2),
            "data_offsets": (start, end),
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)  # Pad the header, so that the tensors' data is aligned.
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def read_file(file: File) -> Catalogue:
    """Return the catalogue of one safetensors file, after checking that its tensors fill the file exactly."""
    with parsing(file, "a safetensors file"):
        length = int.from_bytes(access.read(file, 0, _LENGTH_BYTES), "little")
        if length > file.size:
            raise ValueError(f"it has {file.size:,} bytes, and its header alone would need {length:,}")
        entries = json.loads(read_index(file, _LENGTH_BYTES, length))
        catalogue, data_start = Catalogue(metadata=dict(entries.pop(METADATA, None) or {})), _LENGTH_BYTES + length
        previous_stop = 0
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = map(operator.index, entry["data_offsets"])
            catalogue.tensors[name] = str(entry["dtype"])  # An unsupported dtype is recorded by its name alone.
            if entry["dtype"] in _DTYPE_BY_CODE:
                spec = checked_spec(_DTYPE_BY_CODE[entry["dtype"]], tuple(map(operator.index, entry["shape"])))
                whole = TensorSlice(
                    file.url, data_start + start, (0,) * len(spec.shape), spec.shape, crc32c=None, version=file.version
                )
                catalogue.tensors[name] = StoredTensor(spec, (whole,))
            if start != previous_stop or (entry["dtype"] in _DTYPE_BY_CODE and stop - start != spec.size_bytes):
                raise ValueError(f"the offsets of {name!r} do not fit")
            previous_stop = stop
        if data_start + previous_stop != file.size:
            raise ValueError(f"it has {file.size:,} bytes, and its header says {data_start + previous_stop:,}")
        return catalogue


def read_sharded(index: File) -> Catalogue:
    """Return the catalogue of a sharded Hugging Face model, whose JSON index names the file of each tensor."""
    with parsing(index, "an index of safetensors files"):
        document, folder = json.loads(read_index(index)), index.url.rpartition("/")[0]
        if not isinstance(document, dict) or "weight_map" not in document:
            raise errors.FailedPreconditionError(
                f'Cannot load {index.url}: it is a JSON file without a "weight_map", so it is not an index of '
                "safetensors files. Give the model's folder, or its .safetensors file."
            )
        weight_map = document["weight_map"]
        shards = {name: read_file(require(urls.join(folder, name))) for name in sorted(set(weight_map.values()))}
        for name, shard_name in weight_map.items():
            if name not in shards[shard_name].tensors:
                raise ValueError(f"it places {name!r} in {shard_name}, which has no such tensor")
        return Catalogue(
            {name: shards[shard_name].tensors[name] for name, shard_name in weight_map.items()},
            dict(document.get("metadata") or {}),
        )
