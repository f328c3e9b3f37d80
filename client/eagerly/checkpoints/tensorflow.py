"""Lists the tensors of a TensorFlow checkpoint. `eagerly_core.bundles` describes and decodes the format."""

import math

from eagerly.checkpoints.catalogue import Catalogue, StoredTensor, parsing, read_index, require
from eagerly_core.bundles.dtypes import DATA_TYPES
from eagerly_core.bundles.index import Index
from eagerly_core.files.access import File
from eagerly_core.ops.specs import checked_spec


def read(file: File) -> Catalogue:
    """Return the catalogue of the bundle that has this .index file."""
    with parsing(file, "the index of a TensorFlow checkpoint"):
        index, catalogue = Index.decode(file.url.removesuffix(".index"), read_index(file)), Catalogue()
        for key, entry in index.entries.items():
            dtype = DATA_TYPES.get(entry.dtype)
            if key.startswith(b"\0") or dtype in ("string", "resource", "variant"):
                continue
            if dtype is None:
                catalogue.tensors[key.decode()] = f"TensorFlow's number {entry.dtype}"
                continue
            spec = checked_spec(dtype.removeprefix("q"), index.shape(key))  # Quantised types load as plain integers.
            slices = tuple([stored.location for stored in index.slices(key, spec.dtype.itemsize)])
            if sum(math.prod(tensor_slice.shape) for tensor_slice in slices) != math.prod(spec.shape):
                raise ValueError(f"the slices of {key.decode()!r} do not cover it")
            catalogue.tensors[key.decode()] = StoredTensor(spec, slices)
        stored_tensors = [tensor for tensor in catalogue.tensors.values() if isinstance(tensor, StoredTensor)]
        for url in {tensor_slice.url for tensor in stored_tensors for tensor_slice in tensor.slices}:
            require(url)
        return catalogue
