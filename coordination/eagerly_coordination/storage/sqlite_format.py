"""The layout of a SQLite state file, which the coordinator's storage and `eagerly backup` both write."""

import os
import sqlite3
from collections.abc import Collection, Iterable

from eagerly_coordination.storage import FORMAT_VERSION
from eagerly_coordination.storage.copying import Write

APPLICATION_ID = int.from_bytes(b"eagr")

SET_VERSION = f"PRAGMA user_version = {FORMAT_VERSION}"
SCHEMA = f"""
    BEGIN;
    CREATE TABLE records (
        run TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (run, kind, name)
    );
    PRAGMA application_id = {APPLICATION_ID};
    {SET_VERSION};
    COMMIT;
"""
UNOPENED_TABLE = "unopened_backup"
"""An empty table that a backup has until a coordinator opens it. Such a file cannot have a write-ahead log."""

_WRITE = "INSERT INTO records VALUES (?, ?, ?, ?) ON CONFLICT (run, kind, name) DO UPDATE SET data = excluded.data"
_DELETE = "DELETE FROM records WHERE run = ? AND kind = ? AND name = ?"


def apply_changes(database: sqlite3.Connection, dropped_runs: Iterable[str], writes: Collection[Write]) -> None:
    """Delete the runs and then make the writes, in a transaction that the caller commits."""
    database.executemany("DELETE FROM records WHERE run = ?", [(run,) for run in dropped_runs])
    database.executemany(_DELETE, [(run, kind, name) for run, kind, name, data in writes if data is None])
    database.executemany(_WRITE, [write for write in writes if write[3] is not None])


def log_path(path: str) -> str:
    """Return the path of a file's write-ahead log, which SQLite keeps beside the target of a symbolic link."""
    return os.path.realpath(path) + "-wal"
