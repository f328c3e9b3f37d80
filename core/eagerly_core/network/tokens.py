"""Tokens, which are the shared secrets that callers present to servers, and the files that hold them.

A token file has one token on each line. A server accepts all of them, and a caller tries them in order.
"""

import codecs
import contextlib
import enum
import hmac
import os
import re

from eagerly_core import environment
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.network.reloading import ReloadableFiles

MAX_TOKENS = 16

Token = str | os.PathLike[str]
"""What users give as a token: the secret itself, or the path of a token file."""

_TOKEN = re.compile(r"[!-~]{1,1024}")
_TOKEN_RULE = "A token is 1 to 1,024 printable ASCII characters, with no spaces"
_DESCRIPTOR_PATHS = ("/dev/stdin", "/dev/fd/", "/proc/self/")  # Each process sees different files at these paths.


class Access(enum.Enum):
    """What a token allows its bearer to do."""

    READ_ONLY = enum.auto()
    FULL = enum.auto()


class TokenFile(ReloadableFiles[tuple[str, ...]]):
    """A token file with its last usable tokens. It is path-like, so that it can be passed on as a `token` argument."""

    def __init__(self, path: Token, kind: str) -> None:
        super().__init__(kind, path)

    def __fspath__(self) -> str:
        return str(self.paths[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TokenFile) and self.paths == other.paths

    def __hash__(self) -> int:
        return hash(self.paths)

    def parse(self, contents: list[bytes | None], previous: tuple[str, ...] | None) -> tuple[str, ...]:
        """Return the distinct tokens in the file, in order."""
        name = f"{self._kind} {os.fspath(self)}"
        data = contents[0] or b""
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InvalidArgumentError(f"The {name} is in UTF-16. Save it as ASCII or UTF-8.")
        text = data.decode("utf-8-sig", "replace")
        lines = [line.strip() for line in text.splitlines()]
        for number, line in enumerate(lines, start=1):
            if line and not _TOKEN.fullmatch(line):
                raise InvalidArgumentError(f"Line {number} of the {name} is not a token. {_TOKEN_RULE}.")
        tokens = tuple(dict.fromkeys(filter(None, lines)))
        if not tokens:
            raise InvalidArgumentError(f"The {name} is empty. Write the token in it.")
        if len(tokens) > MAX_TOKENS:
            raise InvalidArgumentError(f"The {name} has {len(tokens):,} tokens, and the limit is {MAX_TOKENS}.")
        # The start of a token would be easy to guess, so it must not be accepted as one. A final newline cannot simply
        # be required, because `kubectl create secret --from-literal` writes none.
        is_unterminated = not text[-1].isspace()
        if previous and is_unterminated and lines[-1] not in previous and len(lines[-1]) < max(map(len, previous)):
            raise InvalidArgumentError(
                f"The {name} looks half written, because its last line is shorter than a token in use and has no "
                "newline. If the file is complete, end it with a newline."
            )
        return tokens

    def describe(self, value: tuple[str, ...]) -> str:
        """Say how many tokens the file has."""
        return f"{len(value)} token{'s' if len(value) > 1 else ''} from the {self._kind} {os.fspath(self)}"


Tokens = str | TokenFile | None
"""The tokens of a process: a fixed one, a file, or none."""


def resolve(token: Token | None, kind: str = "token file") -> Tokens:
    """Validate a token, or read a token file for the first time. `kind` is what messages call the file."""
    if token is None or isinstance(token, TokenFile):
        return token
    if isinstance(token, str):
        if not _TOKEN.fullmatch(token):
            raise InvalidArgumentError(f"{_TOKEN_RULE}.")
        return token
    if not isinstance(token, os.PathLike):
        raise InvalidTypeError(f"A token is a str, or the pathlib.Path of a token file, not {type(token).__name__}.")
    file = TokenFile(token, kind)
    first, *others = file.current
    if os.path.isfile(file) and not os.fspath(file).startswith(_DESCRIPTOR_PATHS):
        return file
    # A pipe or an inherited descriptor cannot be read again, so its token is used as a fixed one.
    if others:
        raise InvalidArgumentError(f"The {kind} {token} can be read only once, so it must hold just one token.")
    return first


def resolve_with_default(token: Token | None) -> Tokens:
    """Do the same as `resolve`, but take an omitted token from EAGERLY_TOKEN_FILE, or else from EAGERLY_TOKEN."""
    if token:
        return resolve(token)
    path = environment.token_file()
    fixed_token = environment.token()
    if path is not None and fixed_token is not None:
        # A launcher sets both variables, and its task may run where the file is out of reach, such as in a container.
        with contextlib.suppress(InvalidArgumentError):
            return resolve(path)
    return resolve(fixed_token or path)


def current(tokens: Tokens) -> tuple[str, ...]:
    """Return the tokens that are in use, without reading a file."""
    if isinstance(tokens, TokenFile):
        return tokens.current
    return (tokens,) if tokens else ()


def reload(tokens: Tokens) -> tuple[str, ...]:
    """Return the tokens, after reading their file again if they have one."""
    return tokens.reload() if isinstance(tokens, TokenFile) else current(tokens)


def accepts(tokens: Tokens, authorization: str) -> bool:
    """Return whether the value of an authorization header presents one of the tokens that are in use."""
    presented = authorization.encode(errors="replace")
    return any(hmac.compare_digest(presented, f"Bearer {token}".encode()) for token in current(tokens))


def child_environment(tokens: Tokens) -> dict[str, str]:
    """Return the environment variables that give a child process these tokens, and override any inherited ones."""
    return {
        environment.TOKEN: next(iter(reload(tokens)), ""),
        environment.TOKEN_FILE: os.fspath(tokens) if isinstance(tokens, TokenFile) else "",
    }
