"""The format-independent description of a checkpoint, and the helpers that the readers of all formats share."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from google.protobuf.text_format import ParseError

from eagerly.checkpoints import other_formats
from eagerly_core import errors
from eagerly_core.files import access
from eagerly_core.files.access import File
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.ops.shards import TensorSlice
from eagerly_core.ops.specs import Spec

MAX_INDEX_BYTES = 256 << 20


class StoredTensor(NamedTuple):
    """A tensor's dtype and shape, and the location of each slice of its data. Most tensors have one slice."""

    spec: Spec
    slices: tuple[TensorSlice, ...]


@dataclass
class Catalogue:
    """The tensors and metadata that a checkpoint holds.

    Attributes:
        tensors: Each tensor by name. For a tensor whose dtype eagerly does not support, the value is the dtype's name.
        metadata: The JSON values that were saved with the tensors.
    """

    tensors: dict[str, StoredTensor | str] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)


def read_index(file: File, offset: int = 0, length: int | None = None) -> bytes:
    """Read an index or a header, by default the whole file. Raises ValueError if it exceeds `MAX_INDEX_BYTES`."""
    size = file.size if length is None else length
    if size > MAX_INDEX_BYTES:
        raise ValueError(f"its index would have {size:,} bytes, and the limit is {MAX_INDEX_BYTES >> 20} MiB")
    return access.read(file, offset, size)


def require(url: str) -> File:
    """Find a file that a checkpoint's index names.

    Raises:
        DataLossError: The file is missing.
        FailedPreconditionError: The file is a Git LFS pointer.
    """
    file = access.find(url)
    if file is None:
        raise errors.DataLossError(f"{url} is missing, though the checkpoint's index names it.")
    other_formats.refuse_lfs_pointer(file)
    return file


@contextlib.contextmanager
def parsing(file: File, expected_format: str, *, may_be_another_format: bool = True) -> Iterator[None]:
    """Turn the errors of parsing a file into one error that names the file.

    Args:
        file: The file that the block parses.
        expected_format: The expected format, as a noun phrase for the message.
        may_be_another_format: Whether to check for other known formats before reporting damage.

    Raises:
        FailedPreconditionError: The file is in another known format.
        DataLossError: The file could not be parsed for any other reason.
    """
    try:
        yield
    except RecursionError:
        raise errors.DataLossError(
            f"{file.url} is damaged, or is not {expected_format}: its values are nested too deeply to parse."
        ) from None
    except (ValueError, TypeError, LookupError, AttributeError, DecodeError, ParseError) as error:
        reraise_if_from_signal_handler(error)
        if isinstance(error, errors.EagerlyError) and not isinstance(error, ValueError):
            raise
        if may_be_another_format:
            other_formats.refuse_if_recognised(file)
        raise errors.DataLossError(
            f"{file.url} is damaged, or is not {expected_format}: {str(error).rstrip('.')}."
        ) from None
