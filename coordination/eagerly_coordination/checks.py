"""Validation of keys, values and names. Clients validate before they send, and the server validates again."""

import numbers
from collections.abc import Iterable, Mapping

from eagerly_coordination import limits
from eagerly_core.cluster.names import check_job_sizes
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError, ResourceExhaustedError


def checked_name(name: str, what: str) -> str:
    """Return `name` if it is a non-empty string within the size limit. `what` describes it in error messages."""
    if not isinstance(name, str):
        raise InvalidTypeError(f"A {what} is a str, not {type(name).__name__}.")
    if not name:
        raise InvalidArgumentError(f"A {what} cannot be empty.")
    try:
        size = len(name.encode())
    except UnicodeError:
        raise InvalidArgumentError(f"The {what} {name!r} is not valid Unicode.") from None
    if size > limits.MAX_NAME_BYTES:
        raise InvalidArgumentError(
            f"The {what} {name[:40]!r}... has {size:,} bytes, and the limit is {limits.MAX_NAME_BYTES:,}."
        )
    return name


def normal_directory(path: str) -> str:
    """Return the path without leading, trailing or repeated slashes. The root directory is the empty string."""
    if path == "" or "/" not in checked_name(path, "key"):
        return path
    return "/".join(filter(None, path.split("/")))


def normal_key(path: str) -> str:
    """Return the path as `normal_directory` does, but raise InvalidArgumentError if the result is empty."""
    key = normal_directory(path)
    if not key:
        raise InvalidArgumentError(f"The key {path!r} is empty. Give it a name, such as 'config/rate'.")
    return key


def checked_value(value: bytes | str) -> bytes:
    """Return a key's value as bytes, after checking its type and size. A string is encoded as UTF-8."""
    if not isinstance(value, (bytes, str, bytearray, memoryview)):
        raise InvalidTypeError(
            f"A value is bytes or str, not {type(value).__name__}. Convert it, with str() or json.dumps()."
        )
    try:
        data = value.encode(errors="surrogateescape") if isinstance(value, str) else bytes(value)
    except UnicodeError:
        raise InvalidArgumentError(f"The value {value[:40]!r} is not valid Unicode. Give bytes.") from None
    if len(data) > limits.MAX_VALUE_BYTES:
        raise ResourceExhaustedError(
            f"The value has {len(data):,} bytes, and the limit is {limits.MAX_VALUE_BYTES >> 20} MiB. "
            "Store it elsewhere, and put its location in the key."
        )
    return data


def checked_ttl(ttl: float) -> float:
    """Return a key's time to live as a float, if it is a number of seconds within the limit."""
    if isinstance(ttl, bool) or not isinstance(ttl, int | float | numbers.Real):
        raise InvalidTypeError(f"ttl is {ttl!r}. Give a number of seconds.")
    if not 0 < ttl <= limits.MAX_TTL_S:  # This form also refuses NaN.
        raise InvalidArgumentError(
            f"ttl is {ttl!r}. Give a number of seconds above 0 and up to {limits.MAX_TTL_S:,}, "
            "or no ttl for a key that does not expire."
        )
    return float(ttl)


def checked_page_start(directory: str, after: str) -> str:
    """Return the normal form of the key after which a list starts. `directory` must be in normal form already."""
    key = normal_directory(after)
    if key and directory and not key.startswith(directory + "/"):
        raise InvalidArgumentError(
            f"after is {after!r}, which is not below the directory {directory!r}. "
            "Give a full key, such as the last key of the previous page."
        )
    return key


KeyValues = dict[str, bytes | None]
"""The expectations or the writes of a transaction. None means that the key is absent, or is to be deleted."""


def checked_transaction(
    expect: Iterable[tuple[str, bytes | str | None]], write: Iterable[tuple[str, bytes | str | None]]
) -> tuple[KeyValues, KeyValues]:
    """Return a transaction's expectations and writes with their keys in normal form, if they are within the limits."""
    parts = _checked_key_values(expect, "expect"), _checked_key_values(write, "write")
    size = sum(len(key.encode()) + len(value or b"") for part in parts for key, value in part.items())
    if size > limits.MAX_TRANSACTION_BYTES:
        raise ResourceExhaustedError(
            f"The transaction's keys and values have {size:,} bytes, and the limit is "
            f"{limits.MAX_TRANSACTION_BYTES >> 20} MiB. Insert the large values first, and then switch small keys that "
            "name them."
        )
    return parts


def _checked_key_values(items: Iterable[tuple[str, bytes | str | None]], argument: str) -> KeyValues:
    checked: KeyValues = {}
    for path, value in items:
        key, data = normal_key(path), None if value is None else checked_value(value)
        if checked.setdefault(key, data) != data:
            raise InvalidArgumentError(
                f"`{argument}` has two different values for the key {key!r}, because leading, trailing and repeated "
                "slashes are ignored. Give each key once."
            )
        if len(checked) > limits.MAX_TRANSACTION_KEYS:
            raise ResourceExhaustedError(
                f"`{argument}` has more than {limits.MAX_TRANSACTION_KEYS:,} keys, which is the limit. "
                "Split the transaction."
            )
    return checked


def check_jobs(jobs: Mapping[str, int]) -> None:
    """Raise an error if a job's name or size is invalid, or if the jobs have more tasks in total than the limit."""
    check_job_sizes(jobs)
    if sum(jobs.values()) > limits.MAX_TASKS_PER_RUN:
        raise ResourceExhaustedError(f"The jobs {jobs} are over the limit of {limits.MAX_TASKS_PER_RUN:,} tasks.")
