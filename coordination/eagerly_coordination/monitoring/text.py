"""Prepares users' text for the status page and `eagerly status`, so that it is readable and cannot deceive.

A *name* is that of a run, key, lock, barrier or queue. Two different names should never look the same, so every
character that would be invisible is escaped or marked. Any other string is a *message*, which keeps its lines and
spaces. In both, control characters and bidirectional overrides are escaped.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Literal

from eagerly_core.text import shortened

MAX_MESSAGE_CHARACTERS = 4000

# Persian, the Indic scripts and emoji use these two joiners in ordinary spelling.
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
# Python calls these characters printable, but they draw nothing.
_BLANKS = "\u034f\u115f\u1160\u2800\u3164\uffa0"
# A browser can be newer than Python's Unicode tables, and these ranges are reserved for emoji and Han characters.
_PICTOGRAPHS = re.compile("[\U0001f000-\U0001faff\U00020000-\U000323af]")
_AMBIGUOUS_SPACES = re.compile(r"\A[ \u3000]+|[ \u3000]{2,}|[ \u3000]\Z")
# A message quotes a name with `repr`, which escapes the joiners and the ideographic space inside a word.
_ESCAPED_BY_REPR = re.compile(r"(?<=[^\x00-\x7f])\\u(200c|200d|3000)(?=[^\x00-\x7f])")

Kind = Literal["plain", "space", "escape"]


class Name(str):
    """A string that is displayed as a name, and not as a message."""

    __slots__ = ()


Text = str | tuple[str, ...]
"""A name, a message, or a sentence that consists of names and messages."""


def segments(text: str) -> Iterator[tuple[Kind, str]]:
    """Split a name or a message into plain text, spaces that a reader would overlook, and escaped characters."""
    is_name = isinstance(text, Name)
    if not is_name:
        text = shortened(text, MAX_MESSAGE_CHARACTERS).replace("\r\n", "\n").expandtabs(4)
        text = _ESCAPED_BY_REPR.sub(lambda match: chr(int(match[1], 16)), text)
    kinds: list[Kind] = ["plain"] * len(text)
    if not (text.isascii() and text.isprintable()):
        for index, character in enumerate(text):
            if not (_is_visible(text, index) or (character == "\n" and not is_name)):
                kinds[index] = "escape"
    if is_name:
        for match in _AMBIGUOUS_SPACES.finditer(text):
            kinds[match.start() : match.end()] = ["space"] * len(match[0])
    for kind, pairs in itertools.groupby(zip(kinds, text, strict=True), key=lambda pair: pair[0]):
        characters = "".join(character for _, character in pairs)
        if kind == "escape":
            characters = ascii(characters)[1:-1]  # The slice removes the quotes that `ascii` adds.
        yield kind, characters


def for_terminal(text: Text) -> str:
    """Return text that is safe to print. A name is quoted if it is in a sentence, or if its spaces need the quotes."""
    if isinstance(text, tuple):
        return "".join(f"'{_escaped(part)}'" if isinstance(part, Name) else _escaped(part) for part in text)
    if isinstance(text, Name) and _AMBIGUOUS_SPACES.search(text):
        return for_terminal((text,))
    return _escaped(text)


def count(number: int, noun: str) -> str:
    """Format a number with a regular noun, such as "1 key" or "1,200 keys"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _escaped(text: str) -> str:
    return "".join(part for _, part in segments(text))


def _is_visible(text: str, index: int) -> bool:
    """Return whether a reader can see the character at this index, or its effect on its neighbours."""
    character = text[index]
    if character in _JOINERS:
        neighbours = text[max(index - 1, 0) : index] + text[index + 1 : index + 2]
        return len(neighbours) == 2 and all(not other.isascii() and _is_drawn(other) for other in neighbours)
    return _is_drawn(character)


def _is_drawn(character: str) -> bool:
    if character.isprintable():
        return character not in _BLANKS
    return character == "\N{IDEOGRAPHIC SPACE}" or _PICTOGRAPHS.match(character) is not None
