"""`load` and `CheckpointReader`, which read checkpoints of every supported format.

The client finds the checkpoint's index, and the module for its format parses the index into a `Catalogue`. The client
then issues a load op for each large tensor and for each batch of small ones, so the task that will hold a tensor reads
the bytes from storage itself.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from eagerly.checkpoints import batching, native, other_formats, safetensors, tensorflow, tensorflow_state
from eagerly.checkpoints.catalogue import Catalogue, StoredTensor
from eagerly.checkpoints.file_ops import cancel_on_error, wait_with_progress
from eagerly.runtime.cancellation import CancellationToken
from eagerly.runtime.dispatch import dispatch
from eagerly.runtime.operations import COPY, FETCH_SHAPE, operation
from eagerly.runtime.scopes import set_temporarily
from eagerly.runtime.state import TAPES
from eagerly.tensors.structures import components
from eagerly.tensors.tensor import Tensor
from eagerly.xp.arguments import optional_device_scope
from eagerly_core import errors
from eagerly_core.files import access, urls
from eagerly_core.files.access import File
from eagerly_core.files.urls import PathOrUrl
from eagerly_core.ops.specs import DTYPE_NAMES, DType, Shape

T = TypeVar("T")
Devices = str | Mapping[str, str] | Callable[[str], str | None] | None

MAX_ATTEMPTS = 5
"""How many times `load` tries to read a checkpoint that concurrent saves keep replacing."""
MAX_SUGGESTED_FILES = 5

_AFTER = operation("after")  # Its result is its first operand, once all of its operands exist.
_WEIGHTS_FILE = re.compile(r"\.(safetensors|index|index\.json|bin|pt|pth|ckpt|pkl|h5|keras|npz|gguf|onnx|msgpack)$")

# To find a checkpoint's index, these suffixes are appended to the user's URL in turn.
_SUFFIXES = [
    "", f"/{native.INDEX}", ".index", "/model.safetensors.index.json", "/model.safetensors", "/checkpoint",
    "/variables/variables.index",
]  # fmt: skip
# The reader for each format, by the end of the index's name. The first match wins.
_FORMATS: dict[str, Callable[[File], Catalogue]] = {
    native.INDEX: native.read,
    ".json": safetensors.read_sharded,
    ".index": tensorflow.read,
    "/checkpoint": tensorflow_state.read_latest,
    "": safetensors.read_file,
}


class CheckpointReader:
    """Lists the tensors in a checkpoint, and reads them one at a time.

    Opening a checkpoint reads only its index and headers. The reader supports `len`, `in` and iteration over names.

    Args:
        url: A folder that `save` wrote, a safetensors file, a Hugging Face model's folder, or the prefix or folder of a
            TensorFlow checkpoint.

    Raises:
        NotFoundError: There is no checkpoint at `url`.
        FailedPreconditionError: A file is in a format that cannot be read. The message says how to convert it.
        DataLossError: A file is damaged or missing.

    Example:
        ```python
        import eagerly as eg

        eg.save("model", {"weights": eg.xp.ones((2, 3))})
        reader = eg.CheckpointReader("model")
        assert reader.shape("weights") == (2, 3)
        weights = reader.read("weights")
        ```
    """

    def __init__(self, url: PathOrUrl) -> None:
        self._index = _find_index(urls.normalise(url))
        other_formats.refuse_lfs_pointer(self._index)
        read_catalogue = next(read for suffix, read in _FORMATS.items() if self._index.url.endswith(suffix))
        self._catalogue = read_catalogue(self._index)

    @property
    def metadata(self) -> dict[str, Any]:
        """The JSON values that were saved with the tensors."""
        return self._catalogue.metadata

    def names(self) -> list[str]:
        """Return the names of the checkpoint's tensors, in sorted order."""
        return sorted(self._catalogue.tensors)

    def shape(self, name: str) -> Shape:
        """Return a tensor's shape, without reading its data.

        Args:
            name: The tensor's name in the checkpoint.

        Raises:
            NotFoundError: The checkpoint has no such tensor.
            UnimplementedError: eagerly does not support the tensor's dtype.
        """
        return self._lookup(name).spec.shape

    def dtype(self, name: str) -> DType:
        """Return a tensor's dtype, without reading its data.

        Args:
            name: The tensor's name in the checkpoint.

        Raises:
            NotFoundError: The checkpoint has no such tensor.
            UnimplementedError: eagerly does not support the tensor's dtype.
        """
        return self._lookup(name).spec.dtype

    def read(self, name: str) -> Tensor:
        """Read one tensor, and wait until it has been loaded.

        Args:
            name: The tensor's name in the checkpoint.

        Returns:
            The tensor, on the current scope's device.

        Raises:
            NotFoundError: The checkpoint has no such tensor.
            UnimplementedError: eagerly does not support the tensor's dtype.
            DataLossError: The tensor's data is damaged.
            AbortedError: The checkpoint has been replaced since this reader opened it.
        """
        try:
            return self._read([name], devices=None)[name]
        except errors.NotFoundError:
            if access.find(self._index.url) == self._index:  # Equal files have the same size and version.
                raise
            raise errors.AbortedError(f"{self._index.url} has changed since it was opened. Open it again.") from None

    def __contains__(self, name: object) -> bool:
        return name in self._catalogue.tensors

    def __len__(self) -> int:
        return len(self._catalogue.tensors)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names())

    def __repr__(self) -> str:
        return f"<CheckpointReader of {len(self):,} tensors, at {self._index.url}>"

    def _lookup(self, name: str) -> StoredTensor:
        """Return a tensor's entry in the catalogue. Raises if there is none, or if its dtype is not supported."""
        stored = self._catalogue.tensors.get(name)
        if stored is None:
            raise errors.NotFoundError(f"{self._index.url} has no tensor {name!r}.{errors.suggest(str(name), self)}")
        if isinstance(stored, str):
            raise errors.UnimplementedError(
                f"{name!r} has the dtype {stored}, which eagerly does not support. Leave it out with names=."
            )
        return stored

    def _read(self, names: list[str], devices: Devices) -> dict[str, Tensor]:
        """Load each named tensor onto its device, wait for all of them, and return them by name."""
        stored = {name: self._lookup(name) for name in names}
        for name in devices.keys() - self._catalogue.tensors.keys() if isinstance(devices, Mapping) else ():
            self._lookup(name)  # This raises for the unknown name, and suggests a similar one.
        return load_stored(stored, {name: _device_for(name, devices) for name in names})


def load(url: PathOrUrl, *, names: Iterable[str] | None = None, devices: Devices = None) -> dict[str, Tensor]:
    """Read tensors from a checkpoint, and return them by name. Each task reads the bytes of its own tensors.

    Args:
        url: A folder that `save` wrote, a safetensors file, a Hugging Face model's folder, or the prefix or folder of
            a TensorFlow checkpoint.
        names: The tensors to read. By default, all of them.
        devices: Where to put the tensors: a device, a dict of devices by name, or a function of the name. The default
            is the current scope's device.

    Returns:
        The tensors by name. All of them have been loaded when the function returns.

    Raises:
        NotFoundError: There is no checkpoint at `url`, or it lacks one of the names.
        FailedPreconditionError: A file is in a format that cannot be read. The message says how to convert it.
        DataLossError: A file is damaged or missing.
    """
    wanted = None if names is None else [names] if isinstance(names, str) else list(names)
    return read_with_retries(url, lambda reader: reader._read(reader.names() if wanted is None else wanted, devices))


def read_with_retries(url: PathOrUrl, read: Callable[[CheckpointReader], T]) -> T:
    """Open a checkpoint and return `read(reader)`. Start again if a save replaces the checkpoint meanwhile."""
    attempts = 0
    while True:
        index, attempts = _find_index(urls.normalise(url)), attempts + 1
        try:
            return read(CheckpointReader(index.url))
        except (errors.NotFoundError, errors.DataLossError, errors.AbortedError, errors.InternalError):
            # Try again only if the index has changed, which means that a save replaced the checkpoint meanwhile.
            if attempts == MAX_ATTEMPTS or access.find(index.url) == index:
                raise


def stored_tensor(reader: CheckpointReader, name: str) -> StoredTensor:
    """Return where a tensor is stored. Raises if there is none of that name, or if its dtype is not supported."""
    return reader._lookup(name)


def load_stored(stored: Mapping[str, StoredTensor], devices: Mapping[str, str | None]) -> dict[str, Tensor]:
    """Load each stored tensor onto the device for its name, wait for all of them, and return them by name."""
    batches = batching.group(stored, devices, batching.MAX_BATCH_TENSORS)
    tensors = None
    try:
        tensors = _load_batches(batches, devices)
    except errors.DataLossError:
        if len(batches) == len(stored):
            raise
    if tensors is None:  # A batch has one checksum. Reading the tensors separately shows which one is damaged.
        tensors = _load_batches(batching.group(stored, devices, batch_size=1), devices)
    return {name: tensors[name] for name in stored}


def _load_batches(batches: list[batching.Batch], devices: Mapping[str, str | None]) -> dict[str, Tensor]:
    """Issue a load op for each batch on its device, wait for all of them, and return the tensors by name."""
    tensors, sizes_bytes = {}, []
    loads: list[tuple[batching.Batch, str | None, Tensor]] = []
    # Emptying `TAPES` hides the load ops from gradient tapes.
    with CancellationToken() as token, set_temporarily(TAPES, ()), cancel_on_error("load", token) as results:
        for batch in batches:
            name, (spec, slices) = next(iter(batch)), batching.join(batch)
            read = operation("load", name=name, pieces=slices, shape=spec.shape, dtype=DTYPE_NAMES[spec.dtype])
            with optional_device_scope(devices[name]):
                loads.append((batch, devices[name], Tensor(dispatch(COPY, dispatch(read)))))  # COPY moves it to a GPU.
            for completion in _completions(loads[-1][2]):
                results.append(completion)
                sizes_bytes.append(spec.size_bytes)
        wait_with_progress(results, sizes_bytes, "Loading")
        # A task runs an op much faster if it need not wait for the operand, so batches are split only now.
        results.clear()
        while loads:  # Removing a batch from the list frees its vector as soon as it has been split.
            batch, device, loaded = loads.pop()
            with optional_device_scope(device):
                tensors.update(parts := batching.split(batch, loaded))
                if len(parts) > 1:
                    results += _completions(Tensor(dispatch(_AFTER, *parts.values())))
        for completion in results:
            completion.numpy()
    return tensors


def _completions(tensor: Tensor) -> list[Tensor]:
    """Return small tensors that can be fetched to wait for a tensor without moving its data: one for each component."""
    return [Tensor(dispatch(FETCH_SHAPE, component)) for component in components(tensor)]


def _find_index(url: str) -> File:
    """Find the file that describes the checkpoint at a URL, which may be that file, a folder or a prefix."""
    candidates = filter(None, (access.find(url + suffix) for suffix in _SUFFIXES))
    index = next(candidates, None)
    if index is None:
        raise errors.NotFoundError(
            f"There is no checkpoint at {url}. Give a folder that eagerly.save wrote, a safetensors file, a model's "
            f"folder, or a TensorFlow checkpoint's prefix.{_suggest_files(url)}"
        )
    if index.url == url and urls.is_http(url) and other_formats.is_web_page(index):
        return next(candidates, index)  # The page may be the listing of a folder.
    return index


def _suggest_files(folder: str) -> str:
    """Return a sentence that names the files in a folder that look like weights, or nothing if there are none."""
    with contextlib.suppress(errors.EagerlyError):
        names = sorted(filter(_WEIGHTS_FILE.search, access.list_names(folder)))
        # The shards of an unfinished save are not a checkpoint.
        if names := [name for name in names if not native.SHARD_NAME.fullmatch(name)][:MAX_SUGGESTED_FILES]:
            return (
                f" The folder holds {', '.join(names)}. Give a file's own path to load it or to see how to convert it."
            )
    return ""


def _device_for(name: str, devices: Devices) -> str | None:
    """Return the device that the `devices` argument gives for a tensor, or None for the current scope's device."""
    return devices.get(name) if isinstance(devices, Mapping) else devices(name) if callable(devices) else devices
