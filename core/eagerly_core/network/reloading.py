"""Keeps the last usable contents of credential files that may be replaced at any time.

A rotation is not atomic: a reader can find a file missing, empty or half written, or a new key beside an old
certificate. So only the first reading may fail. After that, unusable files are logged once, and the previous value
stays in use until they are usable again.

Files are compared by content, and are opened by their path each time. Modification times would miss two writes in quick
succession, and a resolved path would miss Kubernetes' updates, which swap a symbolic link.
"""

import abc
import logging
import os
import threading
from pathlib import Path
from typing import Generic, TypeVar

from eagerly_core.errors import InvalidArgumentError
from eagerly_core.interrupts import reraise_if_from_signal_handler

T = TypeVar("T")

MAX_FILE_BYTES = 16 << 20

_log = logging.getLogger("eagerly.credentials")


class ReloadableFiles(abc.ABC, Generic[T]):
    """A value that is parsed from some files. Any thread may use it, and a lock lets one at a time read the files.

    Args:
        kind: What messages call one of the files, such as "token file".
        paths: The files, with None for each one that is not used.
    """

    def __init__(self, kind: str, *paths: str | os.PathLike[str] | None) -> None:
        self._kind = kind
        # The paths are made absolute because the program may change its working directory.
        self.paths = tuple(None if path is None else str(Path(path).absolute()) for path in paths)
        self._lock = threading.RLock()
        self._value: T | None = None
        self._contents: list[bytes | None] | None = None  # What `_value` was parsed from.
        self._logged_problem: object = None  # Identifies the unusable state of the files that was logged last.

    @property
    def current(self) -> T:
        """The value in use. This reads the files only if they have never been read."""
        return self.reload() if self._value is None else self._value

    def reload(self, *, is_verbose: bool = False) -> T:
        """Read the files, and return their value, or the previous value if they are unusable now.

        Args:
            is_verbose: Whether to log the outcome even if it is the same as before.

        Raises:
            InvalidArgumentError: The files are unusable, and there is no previous value.
        """
        with self._lock:
            previous = self._value
            contents = None
            try:
                contents = [None if path is None else self._read(path) for path in self.paths]
                value = previous if previous and contents == self._contents else self.parse(contents, previous)
            except InvalidArgumentError as error:
                if previous is None:
                    raise
                problem = contents or str(error)  # Files that could not be read are identified by the error.
                if is_verbose or self._logged_problem != problem:
                    _log.warning("Keeping the previous credentials. %s", error)
                self._logged_problem = problem
                return previous
            if is_verbose or (previous is not None and (value != previous or self._logged_problem)):
                _log.info("Loaded %s.", self.describe(value))
            self._value, self._contents = value, contents
            self._logged_problem = None
            return value

    @abc.abstractmethod
    def parse(self, contents: list[bytes | None], previous: T | None) -> T:
        """Return the value of the files' contents, or raise InvalidArgumentError. `previous` is the value in use."""

    @abc.abstractmethod
    def describe(self, value: T) -> str:
        """Return words that can follow "Loaded", and that reveal no secret."""

    def _read(self, path: str) -> bytes:
        try:
            if self._value is not None and os.path.exists(path) and not os.path.isfile(path):
                # Opening a named pipe would block until something writes to it.
                raise InvalidArgumentError(f"The {self._kind} {path} is not a regular file.")
            with open(path, "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            reraise_if_from_signal_handler(error)
            raise InvalidArgumentError(f"Cannot read the {self._kind} {path}: {error.strerror}.") from None
        if len(data) > MAX_FILE_BYTES:
            raise InvalidArgumentError(f"The {self._kind} {path} is over {MAX_FILE_BYTES >> 20} MiB. Check the path.")
        return data
