"""`save`: each task writes a shard under a new name, and then the index replaces the old one in one step."""

import contextlib
import json
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from eagerly.checkpoints import native, safetensors
from eagerly.checkpoints.errands import all_or_nothing, wait_with_progress
from eagerly.runtime.dispatch import dispatch, unshared
from eagerly.runtime.handles import Handle, Snapshot
from eagerly.runtime.operations import COPY, operation
from eagerly.runtime.scopes import CURRENT, ROOT, beside, setting
from eagerly.streams.stream import Stream
from eagerly.tensors.tensor import Tensor
from eagerly_core import errors
from eagerly_core.files import access, urls
from eagerly_core.files.urls import Location

ABANDONED_AFTER_S = 24 * 3600
_SHARD = re.compile(r"shard-([0-9]+)-[0-9a-f]{8}-[0-9]+\.safetensors")


def save(url: Location, tensors: Mapping[str, Any], *, metadata: Mapping[str, Any] | None = None) -> None:
    """Writes a checkpoint into a folder, and returns once it is durable. Until then any earlier one stays whole.

    Each task writes its own tensors, so all of them and the client must see that folder. `metadata` is JSON's values.
    """
    folder, stem = urls.normalise(url), f"shard-{int(time.time())}-{secrets.token_hex(4)}"
    metadata = _checked(tensors, metadata)
    if access.find(folder):
        raise errors.FailedPreconditionError(f"{folder} is a file, and a checkpoint is a folder. Choose another path.")
    _published_shards(folder)  # Which refuses a newer format before anything is written.
    shards: list[native.Shard] = []
    try:
        with all_or_nothing("save") as receipts:
            for number, handles in enumerate(_by_task(tensors)):
                specs = {name: handle.kind.spec for name, handle in handles.items()}
                shards.append(native.Shard(f"{stem}-{number}.safetensors", safetensors.header_for(specs), specs))
                receipts.append(_write(folder, shards[-1], list(handles.values())))
            wait_with_progress(receipts, [shard.size_bytes for shard in shards], "Saving")
        _check_visible(folder, shards)
    except BaseException:
        _remove(folder, [shard.name for shard in shards])
        raise
    replaced = _published_shards(folder)
    access.replace(
        urls.join(folder, native.INDEX), native.index_for(shards, [it.numpy().tolist() for it in receipts], metadata)
    )
    _remove(folder, {*replaced, *_abandoned_shards(folder)} - {shard.name for shard in shards})


def _checked(tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(tensors, Mapping) or not isinstance(metadata, Mapping | None):
        raise errors.InvalidTypeError("save takes a dict of names to tensors, and metadata as a dict.")
    for name in tensors:
        if not isinstance(name, str) or not name or name == safetensors.METADATA or not name.isprintable():
            raise errors.InvalidArgumentError(f"A tensor cannot be saved as {name!r}. Give a name of printable text.")
    try:
        return dict(json.loads(json.dumps(dict(metadata or {}))))
    except (TypeError, ValueError) as error:
        raise errors.InvalidTypeError(f"The metadata must be JSON's values: {error}.") from None


def _by_task(tensors: Mapping[str, Any]) -> list[dict[str, Handle]]:
    """Wider elements come first, which keeps every tensor aligned in its file."""
    found = defaultdict[Stream, dict[str, Handle]](dict)
    with setting(CURRENT, ROOT):
        handles = {
            name: unshared(it._handle) if isinstance(it, Tensor) else dispatch(COPY, Snapshot(it))
            for name, it in tensors.items()
        }
    for name, handle in sorted(handles.items(), key=lambda item: -item[1].kind.spec.dtype.itemsize):
        if type(handle) is not Handle:
            raise errors.InvalidArgumentError(f"{name!r} is on a custom device. Unpack it, and save its components.")
        found[handle.stream][name] = handle
    return list(found.values())


def _write(folder: str, shard: native.Shard, handles: list[Handle]) -> Tensor:
    write = operation("save", url=urls.join(folder, shard.name), shape=(len(handles),), dtype="uint32")
    with beside(handles[0]):
        return Tensor(dispatch(write, np.frombuffer(shard.header, np.uint8), *handles))


def _check_visible(folder: str, shards: list[native.Shard]) -> None:
    for shard in shards:
        file = access.find(url := urls.join(folder, shard.name))
        if file is None or file.size != shard.size_bytes:
            raise errors.FailedPreconditionError(
                f"A worker wrote {url}, but the client does not see it there. Save to storage that all of them share."
            )


def _published_shards(folder: str) -> Collection[str]:
    with contextlib.suppress(errors.DataLossError):
        if index := access.find(urls.join(folder, native.INDEX)):
            return list(filter(_SHARD.fullmatch, native.read_document(index)["shards"]))
    return ()


def _abandoned_shards(folder: str) -> Collection[str]:
    """A recent one may be that of another save, which is still under way."""
    with contextlib.suppress(errors.EagerlyError):
        matches = filter(None, map(_SHARD.fullmatch, access.list_names(folder)))
        return [match[0] for match in matches if int(match[1]) < time.time() - ABANDONED_AFTER_S]
    return ()


def _remove(folder: str, names: Collection[str]) -> None:
    for name in names:
        with contextlib.suppress(errors.EagerlyError):
            access.remove(urls.join(folder, name))
