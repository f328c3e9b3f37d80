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
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from eagerly_coordination.machine.effects import Changes, Record, RecordKind
from eagerly_coordination.storage import FORMAT_VERSION, sqlite_format
from eagerly_coordination.storage.copying import Copies, pages
from eagerly_core import VERSION, errors
from eagerly_protos.state_pb2 import Commit

T = TypeVar("T")

LOW_SPACE_BYTES = 32 << 20
RESERVE_BYTES = 256 << 10
"""Space that users' keys may not use, which is kept for deletions, members, locks and barriers."""

_SCAN = "SELECT rowid, run, kind, name, data FROM records WHERE rowid > ? AND rowid <= ? ORDER BY rowid"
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
        self._has_old_format = False
        self._copies = Copies()  # Unlike the two attributes above, this belongs to the event loop.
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
        # A record's id is its run, kind and name. A record of None is a deletion.
        writes = [
            (*record_id, None if record is None else record.SerializeToString())
            for record_id, record in changes.records.items()
        ]
        size_bytes = sum(len(run) + len(name) + len(data) for run, _, name, data in writes if data is not None)
        has_keys = any(kind in (RecordKind.KEY, RecordKind.ITEM) and data is not None for _, kind, _, data in writes)

        def write() -> None:
            with self._connection() as database:
                database.execute("BEGIN")
                sqlite_format.apply_changes(database, changes.dropped_runs, writes)
                # An empty commit is a test for free space, so it must write something. Setting the version writes a
                # page even if the value is unchanged.
                if self._has_old_format or not (writes or changes.dropped_runs):
                    database.execute(sqlite_format.SET_VERSION)
            self._has_old_format = False

        await self._run(lambda: self._write_within_space(write, size_bytes, has_keys))
        # The storage thread's results reach the event loop in order, so this precedes any page that has these changes.
        self._copies.forward(changes.dropped_runs, writes)

    def copy(self) -> AsyncGenerator[Commit, None]:
        """Return the parts of a consistent copy, as `Storage.copy` specifies. This needs no disk space."""
        return self._copies.copy(self._scan())

    async def close(self) -> None:
        """Close the file, which releases its lock, and stop the storage thread."""
        if self._database is not None:
            await self._run(self._database.close)
        self._thread.shutdown()

    async def _scan(self) -> AsyncIterator[list[Record]]:
        """Yield the rows that exist now, in pages. A row keeps its id until it is deleted."""
        (last_id,) = await self._run(lambda: self._connection().execute("SELECT max(rowid) FROM records").fetchone())
        previous_id = 0

        def unread_records(cursor: sqlite3.Cursor) -> Iterator[Record]:
            nonlocal previous_id
            for row_id, run, kind, name, data in cursor:
                previous_id = row_id
                yield run, kind, name, data

        def read_page() -> list[Record]:
            with contextlib.closing(self._connection().execute(_SCAN, (previous_id, last_id or 0))) as cursor:
                return next(pages(unread_records(cursor)), [])

        while page := await self._run(read_page):
            yield page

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
            self._check_log_belongs_to_file()
            with contextlib.ExitStack() as cleanup:
                database = sqlite3.connect(self._path, timeout=_LOCK_WAIT_S)
                cleanup.callback(database.close)
                database.execute("PRAGMA locking_mode = EXCLUSIVE")
                is_new = self._check_format(database)
                database.execute(f"DROP TABLE IF EXISTS {sqlite_format.UNOPENED_TABLE}")
                # The empty transaction takes the file's lock, which the EXCLUSIVE mode then holds until `close`.
                database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; BEGIN EXCLUSIVE; COMMIT;")
                database.execute("PRAGMA journal_size_limit = 16777216")
                if is_new:
                    database.executescript(sqlite_format.SCHEMA)
                cleanup.pop_all()
            self._database = database
        return self._database

    def _check_log_belongs_to_file(self) -> None:
        """Refuse a backup that was copied over a crashed coordinator's file, whose log SQLite would apply to it."""
        if not os.path.exists(log := sqlite_format.log_path(self._path)):
            return
        uri = f"{Path(self._path).as_uri()}?immutable=1"  # Such a connection takes no lock and ignores the log.
        # Any other file may be unreadable without its log, and is validated when it is opened with the log.
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            database.execute(f"SELECT * FROM {sqlite_format.UNOPENED_TABLE}")
            raise errors.FailedPreconditionError(
                f"{self._path} is a backup, but {log} belongs to the state file that had this name before. "
                "Delete that log, or give the backup another name."
            )

    def _check_format(self, database: sqlite3.Connection) -> bool:
        """Validate the file's format, and return whether it is empty. A refused file is left unmodified."""
        application, version, tables = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        # SQLite treats a file of one byte as empty, but such a file belongs to something else.
        if not (application or version or tables) and os.path.getsize(self._path) != 1:
            return True
        if application != sqlite_format.APPLICATION_ID:
            raise self._foreign_file_error()
        if version > FORMAT_VERSION:
            raise errors.FailedPreconditionError(
                f"The state file {self._path} has format version {version}, and eagerly {VERSION} reads up to version "
                f"{FORMAT_VERSION}. Upgrade eagerly."
            )
        self._has_old_format = version < FORMAT_VERSION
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
