"""Records in one SQLite file, which one coordinator holds locked. A commit returns after its fsync."""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from eagerly_coordination.machine.effects import Changes, Record
from eagerly_core import VERSION, errors

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"eagr")
FORMAT_VERSION = 1

_SCHEMA = f"""
    BEGIN;
    CREATE TABLE records (
        run TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (run, kind, name)
    );
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_WRITE = "INSERT INTO records VALUES (?, ?, ?, ?) ON CONFLICT (run, kind, name) DO UPDATE SET data = excluded.data"
_DELETE = "DELETE FROM records WHERE run = ? AND kind = ? AND name = ?"
# Long enough for a coordinator that was just killed to have let go.
_LOCK_WAIT_S = 1.0


class SqliteStorage:
    durable, is_shared = True, False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        self._database: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1, "eagerly-storage")

    def is_ours(self) -> bool:
        return True

    async def check(self) -> None:
        pass

    async def load(self) -> Iterable[Record]:
        return await self._run(lambda: self._opened().execute("SELECT run, kind, name, data FROM records").fetchall())

    async def commit(self, changes: Changes) -> None:
        records = changes.records
        written = [(*key, record.SerializeToString()) for key, record in records.items() if record is not None]
        deleted = [key for key, record in records.items() if record is None]

        def write() -> None:
            with self._opened() as database:
                database.executemany("DELETE FROM records WHERE run = ?", [(run,) for run in changes.dropped_runs])
                database.executemany(_DELETE, deleted)
                database.executemany(_WRITE, written)

        await self._run(write)

    async def close(self) -> None:
        if self._database is not None:
            await self._run(self._database.close)
        self._thread.shutdown()

    async def _run(self, action: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, action)
        except sqlite3.Error as error:
            raise self._explain(error) from None

    def _opened(self) -> sqlite3.Connection:
        if self._database is None:
            with contextlib.suppress(OSError):  # Keys may hold secrets, so a new file is private.
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            database = self._database = sqlite3.connect(self._path, timeout=_LOCK_WAIT_S)
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            is_new = self._check_format(database)
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; BEGIN EXCLUSIVE; COMMIT;")
            database.execute("PRAGMA journal_size_limit = 16777216")
            if is_new:
                database.executescript(_SCHEMA)
        return self._database

    def _check_format(self, database: sqlite3.Connection) -> bool:
        """Returns whether the file is empty. It only reads, so a file that is refused stays as it was."""
        application, version, tables = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (application or version or tables) and os.path.getsize(self._path) != 1:  # SQLite takes 1 byte for 0.
            return True
        if application != APPLICATION_ID:
            raise self._not_ours()
        if version > FORMAT_VERSION:
            raise errors.FailedPreconditionError(
                f"The state file {self._path} has format version {version}, and eagerly {VERSION} reads up to version "
                f"{FORMAT_VERSION}. Upgrade eagerly."
            )
        return False

    def _explain(self, error: sqlite3.Error) -> errors.EagerlyError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            return errors.FailedPreconditionError(
                f"The state file {self._path} is in use by another coordinator. Stop it, or choose another file."
            )
        if code == sqlite3.SQLITE_NOTADB:
            return self._not_ours()
        if code == sqlite3.SQLITE_CORRUPT:
            return errors.DataLossError(f"The state file {self._path} is damaged. Restore it, or choose another file.")
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            return errors.ResourceExhaustedError(
                f"The coordinator cannot write to {self._path} ({error}), so this change was not made. "
                "The disk may be full: free some space, and try again."
            )
        return errors.FailedPreconditionError(f"Cannot use the state file {self._path}: {error}. Choose another path.")

    def _not_ours(self) -> errors.EagerlyError:
        return errors.InvalidArgumentError(
            f"{self._path} is not an eagerly state file, and was left as it is. Choose another path."
        )
