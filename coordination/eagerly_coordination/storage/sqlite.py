"""Stores records in one SQLite file, which one coordinator holds locked. A commit returns after its fsync.

A *record* is one serialized piece of the coordinator's state. It is identified by its kind, its name and its *run*,
which is one namespace of keys, locks, members and barriers.

SQLite appends commits to a write-ahead log, and can empty that log only by copying it into the database. A log that has
filled the disk can therefore never be emptied. So when space is low, the log is emptied before every commit. A commit
that writes users' keys or queued items is then refused unless there is space for a copy of its data in the log, a
copy in the database, and a reserve.
"""

import asyncio
import contextlib
import math
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from eagerly_coordination.machine.effects import Changes, Record, RecordKind
from eagerly_core import VERSION, errors

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"eagr")
FORMAT_VERSION = 1
LOW_SPACE_BYTES = 32 << 20
RESERVE_BYTES = 256 << 10
"""Space that users' keys may not use, which is kept for deletions, members, locks and barriers."""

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
# This is long enough for a coordinator that was just killed to release its lock on the file.
_LOCK_WAIT_S = 1.0
# After these errors, the failed transaction is certain not to be committed. An exceeded disk quota gives IOERR_WRITE.
_OUT_OF_SPACE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)


class SqliteStorage:
    """The `Storage` for a file path. Its own `eagerly-storage` thread makes every call to SQLite."""

    durable, is_shared = True, False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        self._database: sqlite3.Connection | None = None
        self._thread = ThreadPoolExecutor(1, "eagerly-storage")
        self.generation = 0  # Rises when a commit's outcome is unknown, so that the caller trusts only a new `load`.

    def is_current(self) -> bool:
        """Return True, because the file's lock keeps other coordinators out."""
        return True

    async def check(self) -> None:
        """Do nothing. The file is validated when `load` opens it."""

    async def load(self) -> Iterable[Record]:
        """Open the file, creating it if necessary, and return all records."""
        return await self._run(
            lambda: self._connection().execute("SELECT run, kind, name, data FROM records").fetchall()
        )

    async def commit(self, changes: Changes) -> None:
        """Write the changes in one transaction, as `Storage.commit` specifies."""
        records = changes.records
        # A record's id is its run, kind and name. A record of None is a deletion.
        written = [
            (*record_id, record.SerializeToString()) for record_id, record in records.items() if record is not None
        ]
        deleted = [record_id for record_id, record in records.items() if record is None]

        size_bytes = sum(len(run) + len(name) + len(data) for run, _, name, data in written)
        has_keys = any(kind in (RecordKind.KEY, RecordKind.ITEM) for _, kind, _, _ in written)

        def write() -> None:
            with self._connection() as database:
                database.executemany("DELETE FROM records WHERE run = ?", [(run,) for run in changes.dropped_runs])
                database.executemany(_DELETE, deleted)
                database.executemany(_WRITE, written)
                if not (records or changes.dropped_runs):
                    # An empty commit is a test for free space, so it must write something. Setting the version writes
                    # a page even though the value is unchanged.
                    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

        await self._run(lambda: self._write_within_space(write, size_bytes, has_keys))

    async def close(self) -> None:
        """Close the file, which releases its lock, and stop the storage thread."""
        if self._database is not None:
            await self._run(self._database.close)
        self._thread.shutdown()

    async def _run(self, action: Callable[[], T]) -> T:
        """Run an action on the storage thread, and translate SQLite's errors."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, action)
        except sqlite3.Error as error:
            raise self._translate_error(error) from None

    def _write_within_space(self, write: Callable[[], None], size_bytes: int, has_keys: bool) -> None:
        """Call `write` under the module's rules for low space. If the disk is full, empty the log and retry once."""
        if self._free_bytes() < 2 * size_bytes + LOW_SPACE_BYTES:
            database = self._connection()
            # Some builds of SQLite overwrite deleted values with zeros, which go through the log, so deleting a value
            # would need as much free space as the value has. FAST zeroes only pages that are being written anyway.
            database.execute("PRAGMA secure_delete = FAST")
            self._empty_log()
            (reusable_bytes,) = database.execute(
                "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
            ).fetchone()
            # The log's copy needs new space. The database's copy and the reserve can also use the file's free pages.
            if has_keys and self._free_bytes() < size_bytes + max(size_bytes + RESERVE_BYTES - reusable_bytes, 0):
                raise self._no_space_error("too little space is left")
        for is_last_attempt in (False, True):
            try:
                write()
                return
            except sqlite3.Error as error:
                code = getattr(error, "sqlite_errorcode", 0)
                if code not in _OUT_OF_SPACE:
                    if code & 0xFF == sqlite3.SQLITE_IOERR:  # The low byte of an extended code is its primary code.
                        raise self._outcome_unknown(error) from None
                    raise
                self._empty_log()  # Otherwise the log would keep the space that the failed transaction took.
                if is_last_attempt:
                    raise

    def _free_bytes(self) -> float:
        """Return the free space beside the file, or infinity if the file system does not report it."""
        try:
            usage = shutil.disk_usage(os.path.dirname(self._path))
        except OSError:
            return math.inf
        return usage.free if usage.total else math.inf

    def _empty_log(self) -> None:
        with contextlib.suppress(sqlite3.OperationalError):  # A checkpoint that fails leaves the log as it was.
            self._connection().execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def _outcome_unknown(self, error: sqlite3.Error) -> errors.EagerlyError:
        """Close the file after an error such as a failed fsync, which can leave a whole commit in the log.

        This connection would not see that commit, but a restart would. Opening the file again settles the outcome.
        """
        self._connection().close()
        self._database = None
        self.generation += 1
        return errors.UnavailableError(f"The coordinator cannot tell whether it wrote to {self._path}: {error}")

    def _connection(self) -> sqlite3.Connection:
        """Return the connection. The first call opens, locks and validates the file, and initializes an empty one."""
        if self._database is None:
            with contextlib.suppress(OSError):  # Keys may hold secrets, so a new file is private.
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            with contextlib.ExitStack() as cleanup:
                database = sqlite3.connect(self._path, timeout=_LOCK_WAIT_S)
                cleanup.callback(database.close)
                database.execute("PRAGMA locking_mode = EXCLUSIVE")
                is_new = self._check_format(database)
                # The empty transaction takes the file's lock, which the EXCLUSIVE mode then holds until `close`.
                database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; BEGIN EXCLUSIVE; COMMIT;")
                database.execute("PRAGMA journal_size_limit = 16777216")
                if is_new:
                    database.executescript(_SCHEMA)
                cleanup.pop_all()
            self._database = database
        return self._database

    def _check_format(self, database: sqlite3.Connection) -> bool:
        """Validate the file's format, and return whether it is empty. A refused file is left unmodified."""
        application, version, tables = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        # SQLite treats a file of one byte as empty, but such a file belongs to something else.
        if not (application or version or tables) and os.path.getsize(self._path) != 1:
            return True
        if application != APPLICATION_ID:
            raise self._foreign_file_error()
        if version > FORMAT_VERSION:
            raise errors.FailedPreconditionError(
                f"The state file {self._path} has format version {version}, and eagerly {VERSION} reads up to version "
                f"{FORMAT_VERSION}. Upgrade eagerly."
            )
        return False

    def _translate_error(self, error: sqlite3.Error) -> errors.EagerlyError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            return errors.FailedPreconditionError(
                f"The state file {self._path} is in use by another coordinator. Stop it, or choose another file."
            )
        if code == sqlite3.SQLITE_NOTADB:
            return self._foreign_file_error()
        if code == sqlite3.SQLITE_CORRUPT:
            return errors.DataLossError(f"The state file {self._path} is damaged. Restore it, or choose another file.")
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            return self._no_space_error(str(error))
        return errors.FailedPreconditionError(f"Cannot use the state file {self._path}: {error}. Choose another path.")

    def _no_space_error(self, cause: str) -> errors.EagerlyError:
        return errors.ResourceExhaustedError(
            f"The coordinator cannot write to {self._path} ({cause}), so this change was not made. "
            "The disk may be full: free some space or delete some keys, and try again."
        )

    def _foreign_file_error(self) -> errors.EagerlyError:
        return errors.InvalidArgumentError(
            f"{self._path} is not an eagerly state file, and was left as it is. Choose another path."
        )
