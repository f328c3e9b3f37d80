"""`save`, which writes a checkpoint so that a crash at any point leaves either the old one or the new one.

1. Each task that holds some of the tensors writes them to a shard file, under a name that is unique to this save.
2. The client checks that it can see every shard, and then atomically replaces the folder's index. This step *publishes*
   the checkpoint. On a file system, the index is written under a draft name and then renamed.
3. The client deletes the shards of the previous checkpoint, and old files that crashed saves left behind.
"""

from __future__ import annotations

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
from eagerly.checkpoints.file_ops import cancel_on_error, wait_with_progress
from eagerly.checkpoints.naming import add_unique, is_replicated, values_by_name
from eagerly.runtime.cancellation import CancellationToken
from eagerly.runtime.dispatch import dispatch, unshared
from eagerly.runtime.handles import Handle, HostArray
from eagerly.runtime.operations import COPY, operation
from eagerly.runtime.scopes import colocate_with, set_temporarily
from eagerly.runtime.state import CURRENT, TAPES
from eagerly.streams.stream import Stream
from eagerly.tensors.row_shards import RowShards, row_ranges
from eagerly.tensors.structures import components
from eagerly.tensors.tensor import Tensor, handle_of
from eagerly.tensors.variable import Variable, variable_from_cell
from eagerly_core import errors
from eagerly_core.files import access, urls
from eagerly_core.files.urls import PathOrUrl
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.specs import Spec

ABANDONED_AFTER_S = 24 * 3600
"""The age after which an unpublished shard or draft is assumed to come from a crashed save, and is deleted."""
MAX_METADATA_DEPTH = 256
MAX_BLOCK_BYTES = 16 << 20
"""The size of the blocks in which a sharded variable is stored. A block is read whole, to verify its checksum."""
_DRAFT_NAME = re.compile(re.escape(native.INDEX) + r"\.([0-9]+)-[0-9a-f]{8}\.draft")


def save(url: PathOrUrl, tensors: Any, *, metadata: Mapping[str, Any] | None = None) -> None:
    """Write a checkpoint into a folder, and return once it is durable. Until then any earlier one there stays whole.

    Args:
        url: The folder, which is created if necessary. Each task writes its own tensors, so the client and all of
            those tasks must see the same files there.
        tensors: The tensors, arrays, variables, sharded variables and optimisers to save. They may be nested in dicts,
            lists, tuples and dataclasses, and each is named by its path, such as "layers/0/weights". A list of only
            numbers and NumPy arrays is one array. A list of tensors or variables of one shape that is directly a value
            of the outermost dict is stacked on the client, and saved as one tensor. For a variable on a
            `ParallelDevice`, one component is saved.
        metadata: JSON values to store with them, nested at most 256 levels deep.

    Raises:
        InvalidArgumentError: A name, a value or the metadata cannot be saved.
        FailedPreconditionError: `url` is a file, holds a newer format, or is not shared with a task.
        PermissionDeniedError: The folder is outside a worker's `data_roots`, or the store refused the write.
        ResourceExhaustedError: The disk is full.
        UnavailableError: The store or a task could not be reached. The folder holds the earlier checkpoint or this one.

    Example:
        ```python
        import eagerly as eg

        eg.save("model", {"weights": eg.xp.ones((2, 3))}, metadata={"step": 100})
        weights = eg.load("model")["weights"]
        ```
    """
    folder, save_id = urls.normalise(url), f"{int(time.time())}-{secrets.token_hex(4)}"
    values, metadata = values_by_name(tensors), _check_metadata(metadata)
    if access.find(folder):
        raise errors.FailedPreconditionError(f"{folder} is a file, and a checkpoint is a folder. Choose another path.")
    _published_shards(folder)  # This raises for a newer format before anything is written.
    shards: list[native.Shard] = []
    try:
        # Emptying `TAPES` hides the save ops from gradient tapes.
        with CancellationToken() as token, set_temporarily(TAPES, ()), cancel_on_error("save", token) as results:
            values, joined = _split_sharded(values)
            handles_by_task = _group_by_task(values)
            # Create the folder here, and not on a worker. NFS caches the failed look-ups above, so this process would
            # not see a folder that another machine made.
            access.make_folder(folder)
            for number, handles in enumerate(handles_by_task):
                specs = {name: handle.meta.spec for name, handle in handles.items()}
                shards.append(
                    native.Shard(f"shard-{save_id}-{number}.safetensors", safetensors.header_for(specs), specs)
                )
                results.append(_write(folder, shards[-1], list(handles.values())))
            wait_with_progress(results, [shard.size_bytes for shard in shards], "Saving")
        _check_visible(folder, shards)
        index = native.index_for(shards, [result.numpy().tolist() for result in results], metadata, joined)
        replaced = _published_shards(folder)
    except BaseException:
        _remove(folder, [shard.name for shard in shards])
        raise
    shard_names = {shard.name for shard in shards}
    _publish(folder, save_id, index, shard_names)
    _remove(folder, {*replaced, *_abandoned_files(folder)} - shard_names)


def _publish(folder: str, save_id: str, index: bytes, shard_names: set[str]) -> None:
    """Replace the folder's index. If that certainly did not happen, delete the shards that the new index names."""
    url = urls.join(folder, native.INDEX)
    try:
        access.replace(url, index, draft_url=f"{url}.{save_id}.draft")
    except errors.UnavailableError:
        raise  # The store may still apply the write, so the shards must stay.
    except errors.EagerlyError:
        with contextlib.suppress(errors.EagerlyError):
            # The failure may have come after the rename, in which case the shards are in use.
            _remove(folder, shard_names.difference(_read_shard_names(folder)))
        raise


def _check_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Validate the metadata, and return it as it will be read back from JSON."""
    if not isinstance(metadata, Mapping | None):
        raise errors.InvalidTypeError(f"save takes metadata as a dict, not a {type(metadata).__name__}.")
    metadata = dict(metadata or {})
    _check_depth(metadata)
    try:
        return dict(json.loads(json.dumps(metadata)))
    except (TypeError, ValueError) as error:
        reraise_if_from_signal_handler(error)
        raise errors.InvalidTypeError(f"The metadata must consist of JSON values: {error}.") from None


def _check_depth(metadata: dict[str, Any]) -> None:
    """Refuse metadata that the recursive JSON encoder or decoder might not get through."""
    containers: Collection[Any] = [metadata]
    for _ in range(MAX_METADATA_DEPTH):
        values = (value for parent in containers for value in (parent.values() if isinstance(parent, dict) else parent))
        # Keying by identity visits a container once per level, however often it is referred to.
        containers = {id(value): value for value in values if isinstance(value, dict | list | tuple)}.values()
        if not containers:
            return
    raise errors.InvalidTypeError(
        f"The metadata is nested more than {MAX_METADATA_DEPTH} levels deep, or contains itself. Flatten it."
    )


def _split_sharded(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Replace each sharded variable with blocks of its rows. Return the values, and each such variable's blocks' names.

    A block is a view of one read of its shard, so it takes no memory, and the shard is still read atomically.
    """
    flat, joined = dict(values), defaultdict[str, list[str]](list)
    for name, value in values.items():
        if not isinstance(value, RowShards):
            continue
        block_rows = max(MAX_BLOCK_BYTES // max(Spec(value.dtype, value.shape[1:]).size_bytes, 1), 1)
        for shard, rows in zip(value.shards, row_ranges(value), strict=True):
            snapshot = shard.read()
            for start in range(0, len(rows), block_rows):
                block = rows[start : start + block_rows]
                joined[name].append(f"{name}[{block.start}:{block.stop}]")
                with snapshot.device:
                    add_unique(flat, joined[name][-1], snapshot[start : start + block_rows])
    return {name: value for name, value in flat.items() if name not in joined}, joined


def _handle_to_save(name: str, value: Any) -> Any:
    """Return the handle of a value. For a mirrored variable, read its first component whose task is not lost."""
    if isinstance(value, Variable) and is_replicated(value):
        cells = components(value)
        value = variable_from_cell(next((cell for cell in cells if not handle_of(cell).stream.failure), cells[0]))
    if isinstance(value, Tensor):
        return unshared(handle_of(value))
    try:
        array = HostArray(value)
    except errors.InvalidArgumentError as error:
        raise type(error)(f"{name!r} cannot be saved. {error}") from None
    return dispatch(COPY, array)


def _group_by_task(tensors: Mapping[str, Any]) -> list[dict[str, Handle]]:
    """Return the handles of the tensors by name, in one dict for each task. Arrays go to the local task.

    Within a dict, larger element types come first, which keeps every tensor aligned in its shard.
    """
    groups = defaultdict[Stream, dict[str, Handle]](dict)
    with set_temporarily(CURRENT, CURRENT.get().root):  # Leave all device scopes, so that arrays stay local.
        handles = {name: _handle_to_save(name, value) for name, value in tensors.items()}
    for name, handle in sorted(handles.items(), key=lambda item: -item[1].meta.spec.dtype.itemsize):
        if type(handle) is not Handle:
            raise errors.InvalidArgumentError(f"{name!r} is on a custom device. Unpack it, and save its components.")
        groups[handle.stream][name] = handle
    return list(groups.values())


def _write(folder: str, shard: native.Shard, handles: list[Handle]) -> Tensor:
    """Issue the op that writes a shard on its tensors' task. The op's result is the checksum of each tensor."""
    write = operation("save", url=urls.join(folder, shard.name), shape=(len(handles),), dtype="uint32")
    with colocate_with(handles[0]):
        return Tensor(dispatch(write, np.frombuffer(shard.header, np.uint8), *handles))


def _check_visible(folder: str, shards: list[native.Shard]) -> None:
    """Raise unless the client sees every shard at its full size, which shows that the tasks share its storage."""
    for shard in shards:
        file = access.find(url := urls.join(folder, shard.name))
        if file is None or file.size != shard.size_bytes:
            raise errors.FailedPreconditionError(
                f"A worker wrote {url}, but the client does not see it there. Save to storage that all of them share."
            )


def _read_shard_names(folder: str) -> Collection[str]:
    """Return the names of the shards in the folder's index, if it has one."""
    index = access.find(urls.join(folder, native.INDEX))
    return list(filter(native.SHARD_NAME.fullmatch, native.read_document(index)["shards"])) if index else ()


def _published_shards(folder: str) -> Collection[str]:
    """Return the shards that a save would replace, or none if the index is damaged or changes while it is read."""
    with contextlib.suppress(errors.DataLossError, errors.InternalError):
        return _read_shard_names(folder)
    return ()


def _abandoned_files(folder: str) -> Collection[str]:
    """Return the names of old shards and drafts. Recent ones may belong to another save that is still running."""
    with contextlib.suppress(errors.EagerlyError):
        names = access.list_names(folder)
        matches = filter(None, (native.SHARD_NAME.fullmatch(name) or _DRAFT_NAME.fullmatch(name) for name in names))
        # In both patterns, the group is the time at which the file's save began.
        return [match[0] for match in matches if int(match[1]) < time.time() - ABANDONED_AFTER_S]
    return ()


def _remove(folder: str, names: Collection[str]) -> None:
    """Delete files from the folder, ignoring errors. A later save removes any that remain."""
    for name in names:
        with contextlib.suppress(errors.EagerlyError):
            access.remove(urls.join(folder, name))
