"""One spelling for each file, and which files a task may touch."""

import os
import posixpath
import re
from collections.abc import Iterable
from urllib.parse import unquote

from eagerly_core.errors import InvalidArgumentError, InvalidTypeError, PermissionDeniedError

PathOrUrl = str | os.PathLike[str]

ANYWHERE = "*"


def normalise(location: PathOrUrl, *, allow_no_bucket: bool = False) -> str:
    """An absolute path, or `scheme://host/path`, with no `.`, `..` or repeated slash."""
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str):
        raise InvalidTypeError(f"A path or URL is needed, not {location!r}.")
    if not text or "\0" in text or "::" in re.sub(r"://\[[0-9a-fA-F:]+\]", "", text):
        raise InvalidArgumentError(f"{text!r} is not a path or a plain URL. Chained URLs, with '::', are not taken.")
    match = re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/]*)(.*)", text, re.DOTALL)
    if match is None or match[1].lower() in ("file", "local"):
        return os.path.abspath(os.path.expanduser(text if match is None else match[2] + match[3]))
    scheme, host, path = match[1].lower(), match[2], posixpath.normpath("/" + match[3].lstrip("/")).rstrip("/")
    if scheme in ("gs", "gcs", "s3") and not host and not allow_no_bucket:
        raise InvalidArgumentError(f"{text!r} names no bucket. Write {scheme}://BUCKET/PATH.")
    return f"{scheme}://{host}{path}"


def is_local(url: str) -> bool:
    return url.startswith("/")


def is_http(url: str) -> bool:
    """Return whether a normalised URL is served by a web server."""
    return url.startswith(("http://", "https://"))


def join(folder: str, name: str) -> str:
    return normalise(f"{folder}/{name}")


class Roots:
    """Folders and URL prefixes. A bare scheme, such as `s3://`, is all of it."""

    def __init__(self, locations: PathOrUrl | Iterable[PathOrUrl]) -> None:
        listed = [locations] if isinstance(locations, str | os.PathLike) else list(locations)
        self._is_unbounded = ANYWHERE in listed
        self._roots = [normalise(location, allow_no_bucket=True) for location in listed if location != ANYWHERE]

    def admit(self, location: str) -> str:
        """The URL to use, if it lies under a root, wherever its links lead."""
        url = normalise(location)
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
    real = os.path.realpath(url) if is_local(url) else url
    return real if real.endswith("/") else real + "/"
