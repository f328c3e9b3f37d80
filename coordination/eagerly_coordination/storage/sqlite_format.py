"""The layout of a SQLite state file, which the coordinator's storage and `eagerly backup` both write.

Each row holds one *record*, which is a serialized piece of the coordinator's state. Three columns identify it: `run` is
the namespace that it belongs to, `kind` is its `RecordKind`, such as a key or a lock, and `name` says which one it is.
"""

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
"""The name of an empty table that marks a backup, until a coordinator opens the file and drops the table.

A backup is written without a write-ahead log. So a log beside a file that has this table was left by an earlier file of
the same name, and the coordinator refuses to start, because SQLite would apply that log to the backup.
"""

_WRITE = "INSERT INTO records VALUES (?, ?, ?, ?) ON CONFLICT (run, kind, name) DO UPDATE SET data = excluded.data"
_DELETE = "DELETE FROM records WHERE run = ? AND kind = ? AND name = ?"


def apply_changes(database: sqlite3.Connection, dropped_runs: Iterable[str], writes: Collection[Write]) -> None:
    """Delete all records of `dropped_runs` and then apply `writes`, in a transaction that the caller commits.

    There must be at most one write for each record, because the deletions among `writes` are applied first.
    """
    database.executemany("DELETE FROM records WHERE run = ?", [(run,) for run in dropped_runs])
    database.executemany(_DELETE, [(run, kind, name) for run, kind, name, data in writes if data is None])
    database.executemany(_WRITE, [(run, kind, name, data) for run, kind, name, data in writes if data is not None])


def log_path(path: str) -> str:
    """Return the path of a file's write-ahead log, which SQLite keeps beside the target of a symbolic link."""
    return os.path.realpath(path) + "-wal"
