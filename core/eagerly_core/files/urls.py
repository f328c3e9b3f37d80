"""Normalises paths and URLs, so that each file has one spelling, and restricts which files a task may access."""

import os
import posixpath
import re
from collections.abc import Iterable
from urllib.parse import unquote

from eagerly_core.errors import InvalidArgumentError, InvalidTypeError, PermissionDeniedError

PathOrUrl = str | os.PathLike[str]

ANYWHERE = "*"
ANYWHERE_WITH_TOKEN = "*with-token"
"""The default root of a `LocalCluster`. It allows everything, but only to callers that have shown the token."""


def normalise(location: PathOrUrl, *, allow_no_bucket: bool = False) -> str:
    """Return a location as an absolute path or as `scheme://host/path`, without `.`, `..` or repeated slashes.

    Args:
        location: A path or URL. A `file://` URL becomes a path, and `~` is expanded.
        allow_no_bucket: Whether to accept an object store's URL that has no bucket, such as `s3://`.

    Raises:
        InvalidTypeError: The location is neither a string nor a path.
        InvalidArgumentError: The location is empty, has a NUL character, is a chained fsspec URL, or lacks its bucket.
    """
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str):
        raise InvalidTypeError(f"A path or URL is needed, not {location!r}.")
    if not text or "\0" in text or "::" in re.sub(r"://\[[0-9a-fA-F:]+\]", "", text):
        raise InvalidArgumentError(
            f"{text!r} is not a path or a plain URL. Chained URLs, with '::', are not supported."
        )
    match = re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/]*)(.*)", text, re.DOTALL)
    if match is None or match[1].lower() in ("file", "local"):
        return os.path.abspath(os.path.expanduser(text if match is None else match[2] + match[3]))
    scheme, host, path = match[1].lower(), match[2], posixpath.normpath("/" + match[3].lstrip("/")).rstrip("/")
    if scheme in ("gs", "gcs", "s3") and not host and not allow_no_bucket:
        raise InvalidArgumentError(f"{text!r} names no bucket. Write {scheme}://BUCKET/PATH.")
    return f"{scheme}://{host}{path}"


def is_local(url: str) -> bool:
    """Return whether a normalised URL is a path on this machine."""
    return url.startswith("/")


def is_http(url: str) -> bool:
    """Return whether a normalised URL is served by a web server."""
    return url.startswith(("http://", "https://"))


def join(folder: str, name: str) -> str:
    """Return the normalised URL of a name within a folder."""
    return normalise(f"{folder}/{name}")


class Roots:
    """The folders and URL prefixes under which a task may read and write files. A worker gets them from --data-root.

    Args:
        locations: One root or several. A scheme alone, such as `s3://`, allows every URL with that scheme, and
            `ANYWHERE` allows everything.
        has_token: Whether the callers have shown the task's token, so that `ANYWHERE_WITH_TOKEN` applies to them.
    """

    def __init__(self, locations: PathOrUrl | Iterable[PathOrUrl], has_token: bool = True) -> None:
        listed = [locations] if isinstance(locations, str | os.PathLike) else list(locations)
        self._is_unbounded = ANYWHERE in listed or (has_token and ANYWHERE_WITH_TOKEN in listed)
        named = [location for location in listed if location not in (ANYWHERE, ANYWHERE_WITH_TOKEN)]
        self._roots = [normalise(location, allow_no_bucket=True) for location in named]

    def admit(self, location: str) -> str:
        """Return the normalised URL of a location, after checking that it is under a root once symlinks are followed.

        Raises:
            PermissionDeniedError: The location is outside every root.
        """
        url = normalise(location)
        # A server may decode %2e%2e to `..`, or treat a backslash as a slash, which would lead out of the root.
        has_encoded_parent = not is_local(url) and ".." in re.split(r"[/\\]", unquote(url))
        if self._is_unbounded or (
            not has_encoded_parent
            and any(_resolved_prefix(url).startswith(_resolved_prefix(root)) for root in self._roots)
        ):
            return url
        raise PermissionDeniedError(
            f"{url} is not under its data_roots, which are {', '.join(self._roots) or 'none'}. Use --data-root"
        )


def _resolved_prefix(url: str) -> str:
    """Resolve a local path's symlinks, and add a final slash so that /data does not match /database."""
    real = os.path.realpath(url) if is_local(url) else url
    return real if real.endswith("/") else real + "/"
