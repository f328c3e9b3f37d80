"""Reads and writes local and remote files through fsspec.

Every URL must come from `urls.normalise`. Any exception from a file system is converted to an `EagerlyError` that names
the URL. Tensor data from remote stores is read through one block cache, which the whole process shares.
"""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Any, NamedTuple

from eagerly_core import errors
from eagerly_core.files.blocks import BlockCache
from eagerly_core.files.urls import is_http, is_local
from eagerly_core.interrupts import reraise_if_from_signal_handler

BLOCK_BYTES = 8 << 20
CACHE_BYTES = 256 << 20
CACHE_MAX_AGE_S = 30.0
CONCURRENT_FETCHES = 4
MAX_BYTES_WITHOUT_RANGES = 64 << 20
"""The largest file to read from a web server that ignores the Range header, and so resends the file for each block."""

# The fields of fsspec's file information that change with a file's content, in order of preference.
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "sha", "mtime", "LastModified", "Last-Modified", "created")
_ERRORS_BY_TYPE: list[tuple[tuple[type[Exception], ...], type[errors.EagerlyError]]] = [
    ((FileNotFoundError,), errors.NotFoundError),
    ((IsADirectoryError, NotADirectoryError, FileExistsError, ImportError), errors.FailedPreconditionError),
    ((PermissionError,), errors.PermissionDeniedError),
    ((NotImplementedError,), errors.UnimplementedError),
    ((MemoryError,), errors.ResourceExhaustedError),
    ((ValueError,), errors.InvalidArgumentError),
]
_ERRORS_BY_ERRNO: dict[int | None, type[errors.EagerlyError]] = {
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], errors.ResourceExhaustedError),
    errno.EROFS: errors.PermissionDeniedError,
    errno.ENAMETOOLONG: errors.InvalidArgumentError,
}


class File(NamedTuple):
    """A file as `find` saw it. `version` is an opaque string that changes whenever the file's content changes."""

    url: str
    size: int
    version: str


def find(url: str) -> File | None:
    """Return the file at a URL as it is now, or None if a folder or nothing is there."""
    with _file_system(url, "look for") as (system, path):
        info = _info(url, system, path)
        if info is None and is_local(url):
            _revalidate_parents(path)
            info = _info(url, system, path)
    if info is None or info["type"] == "directory":
        return None
    if info["size"] is None:
        if info.get("mimetype") == "text/html":  # An HTML page with no size is taken to be a folder's listing.
            return None
        raise errors.FailedPreconditionError(
            f"Cannot read {url}: the server does not report its size. Download the file, and use the copy."
        )
    return File(
        url, info["size"], f"{info['size']} {next((info[field] for field in _VERSION_FIELDS if info.get(field)), '')}"
    )


def read(file: File, offset: int, length: int) -> bytes:
    """Read exactly this range of a file, bypassing the block cache. Use this for indexes and headers.

    Raises:
        DataLossError: The range extends past the end of the file.
        InternalError: The file has become shorter since `find` saw it.
    """
    _check_range(file, offset, length)
    data = _fetch(file.url, offset, length) if length else b""
    _check_complete(file, len(data), length)
    return data


def read_into(file: File, offset: int, buffer: memoryview) -> None:
    """Fill the buffer with the file's bytes from `offset` on. A remote file's blocks are fetched concurrently.

    Raises:
        DataLossError: The range extends past the end of the file.
        InternalError: The file has become shorter since `find` saw it.
    """
    _check_range(file, offset, len(buffer))
    if is_local(file.url):
        with _file_system(file.url, "read") as (system, path), system.open(path, "rb") as stream:
            stream.seek(offset)
            _check_complete(file, stream.readinto(buffer), len(buffer))
        return

    def fill(start: int) -> None:
        """Copy the wanted part of the block at the file offset `start` into the buffer."""
        span = buffer[max(start - offset, 0) : start + BLOCK_BYTES - offset]
        data = _cache.read(file.url, max(start, offset), len(span))
        _check_complete(file, len(data), len(span))
        span[:] = data

    _cache.validate(file.url, file.version)
    with ThreadPoolExecutor(CONCURRENT_FETCHES, thread_name_prefix="eagerly-fetch") as pool:
        list(pool.map(fill, range(offset - offset % BLOCK_BYTES, offset + len(buffer), BLOCK_BYTES)))


def make_folder(url: str) -> None:
    """Create a folder and its parents, unless they exist or the store has no folders."""
    with _file_system(url, "create") as (system, path):
        _make_folder(system, path)


def write(url: str, pieces: Iterable[bytes | memoryview]) -> None:
    """Write a file, creating any folders that it needs, and return once it is durable."""
    with _file_system(url, "write") as (system, path):
        _make_folder(system, system._parent(path))
        with system.open(path, "wb") as stream:
            for piece in pieces:
                for start in range(0, len(piece), BLOCK_BYTES):
                    stream.write(piece[start : start + BLOCK_BYTES])
        if is_local(url):
            _fsync(path, os.path.dirname(path))


def replace(url: str, data: bytes, *, draft_url: str) -> None:
    """Write a file so that a reader sees either all of its old content or all of the new.

    Args:
        url: The file to create or replace.
        data: The new content.
        draft_url: An unused name in the same folder, under which the content is written before it is renamed. The
            draft is deleted if either step fails.
    """
    with _file_system(url, "write") as (system, path):
        # fsspec's asynchronous file systems are object stores, which publish an object only when it is complete.
        if system.async_impl:
            system.pipe_file(path, data)
            return
        try:
            write(draft_url, [data])
            _rename(system, system._strip_protocol(draft_url), path)
        except BaseException:
            with contextlib.suppress(errors.EagerlyError):
                remove(draft_url)
            raise
        if is_local(url):
            # Syncing the folder makes the rename durable. Its parent is synced too, since the folder may be new.
            _fsync(os.path.dirname(path), os.path.dirname(os.path.dirname(path)))


def remove(url: str) -> None:
    """Delete a file, and drop its cached blocks."""
    with _file_system(url, "remove") as (system, path):
        system.rm_file(path)
    _cache.remove(url)


def move(source: str, target: str) -> None:
    """Rename a file within one file system, replacing any file at the target, and return once that is durable."""
    with (
        _file_system(source, "move") as (source_system, source_path),
        _file_system(target, f"move {source} to") as (system, path),
    ):
        if source_system != system:
            raise errors.InvalidArgumentError(f"Cannot move {source} to {target}, which is on another file system.")
        if is_local(target) and os.path.isdir(path):  # fsspec would move the file into the folder.
            raise IsADirectoryError(errno.EISDIR, "Is a directory")
        _make_folder(system, system._parent(path))
        _rename(system, source_path, path)
        if is_local(target):
            _fsync(os.path.dirname(path))
    _cache.remove(source)
    _cache.remove(target)


def remove_empty_folder(url: str) -> None:
    """Delete a folder, which must be empty, unless the store has no folders."""
    with _file_system(url, "remove") as (system, path):
        if not system.async_impl:  # On an object store, `rmdir` deletes a bucket.
            system.rmdir(path)


def list_names(folder: str) -> list[str]:
    """Return the names of the entries in a folder, without the folder's path."""
    with _file_system(folder, "list") as (system, path):
        system.invalidate_cache()
        return [name.rpartition("/")[2] for name in system.ls(path, detail=False)]


def cached_bytes() -> int:
    """Return the number of bytes in the block cache."""
    return _cache.size_bytes


@contextlib.contextmanager
def _file_system(url: str, verb: str) -> Iterator[tuple[Any, str]]:
    """Yield a URL's fsspec file system and path, and convert errors in the `with` body to "Cannot VERB URL: reason"."""
    import fsspec

    try:
        yield (fsspec.filesystem("file"), url) if is_local(url) else fsspec.core.url_to_fs(url)
    except errors.EagerlyError:
        raise
    except Exception as error:
        reraise_if_from_signal_handler(error)
        by_type = next(
            (error_class for causes, error_class in _ERRORS_BY_TYPE if isinstance(error, causes)),
            errors.UnavailableError,
        )
        reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise _ERRORS_BY_ERRNO.get(getattr(error, "errno", None), by_type)(f"Cannot {verb} {url}: {reason}.") from error


def _info(url: str, system: Any, path: str) -> dict[str, Any] | None:
    """Return what fsspec reports about a path, bypassing its cache of listings, or None if nothing is there."""
    system.invalidate_cache()
    try:
        return dict(system.info(os.path.realpath(path) if is_local(url) else path))
    except (FileNotFoundError, NotADirectoryError) as error:
        if is_http(url) and isinstance(error.__cause__, OSError):
            raise error.__cause__ from None  # fsspec reports a web server that it cannot reach as a missing file.
        return None


def _revalidate_parents(path: str) -> None:
    """Make an NFS client notice files that another machine has created on the way to `path`.

    The NFS client caches a failed lookup until it sees that the parent folder has changed, which by default can take a
    minute. Opening a folder makes the client fetch the folder's attributes at once.
    """
    for folder in reversed(PurePath(path).parents):
        try:
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        except OSError as error:
            reraise_if_from_signal_handler(error)


def _make_folder(system: Any, path: str) -> None:
    if not system.async_impl:  # An object store has no folders, and `makedirs` would create a bucket there.
        system.makedirs(path, exist_ok=True)


def _rename(system: Any, source: str, target: str) -> None:
    """Move one file, taking both paths literally."""
    import fsspec

    if system.async_impl or type(system).mv is fsspec.AbstractFileSystem.mv:
        # This is an object store, or has no rename of its own. Its `mv` may copy and delete too, but expands globs.
        system.cp_file(source, target)
        system.rm_file(source)
    else:
        system.mv(source, target)


def _fetch(url: str, offset: int, length: int) -> bytes:
    """Fetch a range of a file. The result is shorter than `length` only at the end of the file."""
    with _file_system(url, "read") as (system, path):
        data = bytes(system.cat_file(path, start=offset, end=offset + length))
    if len(data) <= length:
        return data
    # HTTP allows a server to ignore the Range header and send the whole file.
    if len(data) > MAX_BYTES_WITHOUT_RANGES:
        raise errors.FailedPreconditionError(
            f"Cannot read {url}: the server ignores Range requests, which a file of over "
            f"{MAX_BYTES_WITHOUT_RANGES >> 20} MiB needs. Download the file, or use a server that supports them."
        )
    return data[offset : offset + length]


def _check_range(file: File, offset: int, length: int) -> None:
    if not 0 <= offset <= offset + length <= file.size:
        raise errors.DataLossError(
            f"{file.url} is cut short: it has {file.size:,} bytes, and needs {offset + length:,}."
        )


def _check_complete(file: File, actual_bytes: int, expected_bytes: int) -> None:
    """Raise if a read returned too few bytes, which means that the file changed. Also drop its cached blocks."""
    if actual_bytes != expected_bytes:
        _cache.remove(file.url)
        raise errors.InternalError(f"{file.url} ended before its size of {file.size:,} bytes. Read it again.")


def _fsync(*paths: str) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


_cache = BlockCache(_fetch, BLOCK_BYTES, CACHE_BYTES, CACHE_MAX_AGE_S)
