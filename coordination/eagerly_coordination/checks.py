"""Validation of keys, values and names. Clients validate before they send, and the server validates again."""

from collections.abc import Mapping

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


def check_jobs(jobs: Mapping[str, int]) -> None:
    """Raise an error if a job's name or size is invalid, or if the jobs have more tasks in total than the limit."""
    check_job_sizes(jobs)
    if sum(jobs.values()) > limits.MAX_TASKS_PER_RUN:
        raise ResourceExhaustedError(f"The jobs {jobs} are over the limit of {limits.MAX_TASKS_PER_RUN:,} tasks.")
