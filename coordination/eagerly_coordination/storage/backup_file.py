"""Writes a backup, which is a SQLite state file, so that the file appears whole or not at all."""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Iterable

from eagerly_coordination.storage import sqlite_format
from eagerly_coordination.storage.copying import writes_of
from eagerly_core import errors
from eagerly_protos.state_pb2 import Commit


def write_backup(path: str, parts: Iterable[Commit], overwrite: bool) -> int:
    """Apply the parts of a copy, which `copying.py` describes, to a temporary file, sync it, and move it to `path`.

    Args:
        path: The file to create. Only its owner can read it, because keys may hold secrets.
        parts: The commits that build the state from nothing. They are not read unless the path is usable.
        overwrite: Whether to replace an existing file.

    Returns:
        The file's size in bytes.

    Raises:
        AlreadyExistsError: The file exists, and `overwrite` is false.
        FailedPreconditionError: The file cannot be written, or is a coordinator's state file that is in use.
    """
    _check_destination(path, overwrite)
    folder = os.path.dirname(os.path.abspath(path))
    try:
        with contextlib.ExitStack() as cleanup:
            descriptor, temporary = tempfile.mkstemp(prefix=".eagerly-backup-", suffix=".partial", dir=folder)
            cleanup.callback(_remove_if_present, temporary)
            cleanup.callback(os.close, descriptor)
            _fill(temporary, parts)
            os.fsync(descriptor)
            size_bytes = os.fstat(descriptor).st_size
            _check_destination(path, overwrite)  # A file may have appeared during the copy.
            _publish(temporary, path, overwrite)
        _sync_folder(folder)
    except (OSError, sqlite3.Error) as error:
        if isinstance(error, errors.EagerlyError):  # Some of the coordinator's errors are also built-in errors.
            raise
        cause = getattr(error, "strerror", None) or error
        raise errors.FailedPreconditionError(
            f"Cannot write the backup {path}: {cause}. Check the folder and its free space."
        ) from None
    return size_bytes


def _check_destination(path: str, overwrite: bool) -> None:
    if not path or path.endswith(os.sep) or (os.path.exists(path) and not os.path.isfile(path)):
        raise errors.InvalidArgumentError(f"{path!r} is not a regular file. Give the name of the backup's file.")
    log_path = sqlite_format.log_path(path)
    # SQLite would apply that log to the new file, and a running coordinator would go on writing to the replaced file.
    if os.path.exists(log_path):
        raise errors.FailedPreconditionError(
            f"{path} is the state file of a coordinator that is running or has crashed, because {log_path} exists. "
            "Choose another path."
        )
    if os.path.lexists(path) and not overwrite:
        raise _exists_error(path)


def _fill(path: str, parts: Iterable[Commit]) -> None:
    with contextlib.closing(sqlite3.connect(path)) as database:
        # An unfinished file is deleted, so it needs no journal, and the caller syncs the finished file.
        database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {sqlite_format.SCHEMA}")
        database.execute(f"CREATE TABLE {sqlite_format.UNOPENED_TABLE} (unused)")
        for part in parts:
            sqlite_format.apply_changes(database, part.dropped_runs, list(writes_of(part)))
        database.commit()


def _publish(temporary: str, path: str, overwrite: bool) -> None:
    """Give the finished file its name. A hard link does that without replacing a file that has just appeared."""
    if not overwrite:
        try:
            os.link(temporary, path)
            return
        except FileExistsError:
            raise _exists_error(path) from None
        except OSError:
            pass  # Some file systems have no hard links, and there the caller's check must suffice.
    os.replace(temporary, path)


def _sync_folder(folder: str) -> None:
    """Make the file's name durable, on the file systems that can sync a folder."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        descriptor = os.open(folder, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
        os.fsync(descriptor)


def _remove_if_present(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)


def _exists_error(path: str) -> errors.EagerlyError:
    return errors.AlreadyExistsError(f"{path} exists already. To replace it, pass --overwrite.")
