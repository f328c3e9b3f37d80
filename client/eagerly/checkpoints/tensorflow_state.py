"""TensorFlow's `checkpoint` file, which records the prefix of the latest checkpoint in its folder.

A prefix is the path of a checkpoint's files without their endings, such as ".index".

The recorded prefix is often an absolute path. After the folder has been copied, that path still leads to the original
folder, whose weights may have changed since. So files in the folder that the user named are always preferred.
"""

import re
import warnings

from google.protobuf import text_format

from eagerly.checkpoints import tensorflow
from eagerly.checkpoints.catalogue import Catalogue, parsing, read_index
from eagerly.checkpoints.other_formats import refuse_if_recognised, refuse_lfs_pointer
from eagerly_core import errors
from eagerly_core.files import access, urls
from eagerly_core.files.access import File
from eagerly_protos.bundle_pb2 import CheckpointState

MAX_SUBFOLDER_DEPTH = 8


def read_latest(state: File) -> Catalogue:
    """Return the catalogue of the checkpoint that a `checkpoint` file names.

    Raises:
        DataLossError: The file cannot be parsed, or the checkpoint that it names is missing or damaged.
        FailedPreconditionError: The folder has moved, and several checkpoints in it match the recorded prefix.
    """
    with parsing(state, "TensorFlow's `checkpoint` file, which is UTF-8 in protobuf's text format"):
        text = read_index(state).decode("utf-8-sig")
        prefix = text_format.Merge(text, CheckpointState(), allow_unknown_field=True).model_checkpoint_path
        if not prefix:
            raise ValueError("it has no model_checkpoint_path")
    index = _find_index(state, prefix)
    refuse_lfs_pointer(index)
    return tensorflow.read(index)


def _find_index(state: File, prefix: str) -> File:
    """Find the .index file of a recorded prefix: in the folder of `state` if possible, and otherwise where recorded."""
    folder, path = state.url.rpartition("/")[0], f"{prefix}.index"
    recorded = urls.normalise(path) if path.startswith("/") or "://" in path else urls.join(folder, path)
    if recorded.startswith(f"{folder}/") and (index := access.find(recorded)):
        return index

    # It is not known how much of the recorded path was the original folder, so every suffix of the path is tried.
    parts = [part for part in re.split(r"[/\\]", path) if part not in ("", ".", "..")][-MAX_SUBFOLDER_DEPTH - 1 :]
    endings = ["/".join(parts[start:]) for start in range(len(parts))]
    matches = [index for ending in endings if (index := access.find(urls.join(folder, ending)))]
    if len(matches) > 1:
        choices = " or ".join(index.url.removesuffix(".index") for index in matches)
        raise errors.FailedPreconditionError(
            f"{state.url} names {prefix!r}, which could mean {choices}. Give the prefix that you want."
        )
    if matches:
        return matches[0]

    if index := access.find(recorded):
        warnings.warn(
            f"{folder} does not hold the checkpoint that its `checkpoint` file names, so the weights come from "
            f"{recorded.removesuffix('.index')}. Give that prefix directly if it is the one that you want.",
            stacklevel=1,
        )
        return index
    # A checkpoint in the V1 format has no index. It is one file, which is named like the prefix.
    if single_file := access.find(urls.join(folder, parts[-1].removesuffix(".index"))):
        refuse_if_recognised(single_file)
    raise errors.DataLossError(
        f"{state.url} names {prefix!r}, but {parts[-1]} is missing, both from that path and from {folder}. Copy the "
        "checkpoint's .index and .data files into the folder, or give the prefix of another checkpoint."
    )
