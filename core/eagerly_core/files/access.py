"""Reading and writing by normalised URL. Whatever a file system raises becomes one of our errors, with the URL."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from eagerly_core import errors
from eagerly_core.files.blocks import BlockCache
from eagerly_core.files.urls import is_local

BLOCK_BYTES = 8 << 20
CACHE_BYTES = 256 << 20
CACHE_S = 30.0
CONCURRENT_FETCHES = 4

_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "sha", "mtime", "LastModified", "created")
_ERRORS: list[tuple[tuple[type[Exception], ...], type[errors.EagerlyError]]] = [
    ((FileNotFoundError,), errors.NotFoundError),
    ((IsADirectoryError, NotADirectoryError, FileExistsError, ImportError), errors.FailedPreconditionError),
    ((PermissionError,), errors.PermissionDeniedError),
    ((NotImplementedError,), errors.UnimplementedError),
    ((MemoryError,), errors.ResourceExhaustedError),
    ((ValueError,), errors.InvalidArgumentError),
]
_ERRORS_BY_NUMBER: dict[int | None, type[errors.EagerlyError]] = {
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], errors.ResourceExhaustedError),
    errno.EROFS: errors.PermissionDeniedError,
    errno.ENAMETOOLONG: errors.InvalidArgumentError,
}


class File(NamedTuple):
    url: str
    size: int
    version: str  # Changes whenever its content does.


def find(url: str) -> File | None:
    """None for a folder, or for nothing."""
    with _opened(url, "look for") as (system, path):
        system.invalidate_cache()
        try:
            info = system.info(os.path.realpath(path) if is_local(url) else path)
        except (FileNotFoundError, NotADirectoryError):
            return None
    if info["type"] == "directory":
        return None
    return File(url, info["size"], f"{info['size']} {next((info[it] for it in _VERSION_FIELDS if info.get(it)), '')}")


def read(file: File, offset: int, length: int) -> bytes:
    """Just those bytes, with no cache: for headers, whose reader wants nothing of what follows."""
    _check_range(file, offset, length)
    data = _fetch(file.url, offset, length) if length else b""
    _require_all(file, len(data), length)
    return data


def read_into(file: File, offset: int, buffer: memoryview) -> None:
    """Fills the buffer, or raises."""
    _check_range(file, offset, len(buffer))
    if is_local(file.url):
        with _opened(file.url, "read") as (system, path), system.open(path, "rb") as stream:
            stream.seek(offset)
            _require_all(file, stream.readinto(buffer), len(buffer))
        return

    def fill(start: int) -> None:
        span = buffer[max(start - offset, 0) : start + BLOCK_BYTES - offset]
        data = _cache.read(file.url, max(start, offset), len(span))
        _require_all(file, len(data), len(span))
        span[:] = data

    _cache.validate(file.url, file.version)
    with ThreadPoolExecutor(CONCURRENT_FETCHES, "eagerly-fetch") as pool:
        list(pool.map(fill, range(offset - offset % BLOCK_BYTES, offset + len(buffer), BLOCK_BYTES)))


def write(url: str, pieces: Iterable[bytes | memoryview]) -> None:
    """Makes any folders that it needs, and returns once the file is durable."""
    with _opened(url, "write") as (system, path):
        if not system.async_impl:  # An object store has no folders, and would make a bucket.
            system.makedirs(system._parent(path), exist_ok=True)
        with system.open(path, "wb") as stream:
            for piece in pieces:
                for start in range(0, len(piece), BLOCK_BYTES):
                    stream.write(piece[start : start + BLOCK_BYTES])
        if is_local(url):
            _sync(path, os.path.dirname(path))


def replace(url: str, data: bytes) -> None:
    """A reader sees all of the old content, or all of the new."""
    with _opened(url, "write") as (system, path):
        if system.async_impl:  # An object appears whole.
            system.pipe_file(path, data)
            return
        draft = f".{secrets.token_hex(4)}.draft"
        write(url + draft, [data])
        system.mv(path + draft, path)
        if is_local(url):
            _sync(os.path.dirname(path), os.path.dirname(os.path.dirname(path)))


def remove(url: str) -> None:
    with _opened(url, "remove") as (system, path):
        system.rm_file(path)
    _cache.remove(url)


def list_names(folder: str) -> list[str]:
    with _opened(folder, "list") as (system, path):
        system.invalidate_cache()
        return [name.rpartition("/")[2] for name in system.ls(path, detail=False)]


def cached_bytes() -> int:
    return _cache.size_bytes


@contextlib.contextmanager
def _opened(url: str, verb: str) -> Iterator[tuple[Any, str]]:
    import fsspec

    try:
        yield (fsspec.filesystem("file"), url) if is_local(url) else fsspec.core.url_to_fs(url)
    except errors.EagerlyError:
        raise
    except Exception as error:
        by_type = next((ours for theirs, ours in _ERRORS if isinstance(error, theirs)), errors.UnavailableError)
        reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise _ERRORS_BY_NUMBER.get(getattr(error, "errno", None), by_type)(
            f"Cannot {verb} {url}: {reason}."
        ) from error


def _fetch(url: str, offset: int, length: int) -> bytes:
    with _opened(url, "read") as (system, path):
        return bytes(system.cat_file(path, start=offset, end=offset + length))


def _check_range(file: File, offset: int, length: int) -> None:
    if not 0 <= offset <= offset + length <= file.size:
        raise errors.DataLossError(
            f"{file.url} is cut short: it has {file.size:,} bytes, and needs {offset + length:,}."
        )


def _require_all(file: File, got: int, wanted: int) -> None:
    if got != wanted:
        _cache.remove(file.url)
        raise errors.InternalError(f"{file.url} ended before its size of {file.size:,} bytes. Read it again.")


def _sync(*paths: str) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


_cache = BlockCache(_fetch, BLOCK_BYTES, CACHE_BYTES, CACHE_S)
