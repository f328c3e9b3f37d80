"""Sites: the user's line that issued an op, as one integer that is cheap to find."""

import linecache
import os
import sys
import threading
from types import CodeType, FrameType

MAX_CODE_OBJECTS = 100_000

_LIBRARY_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OFFSET_BITS = 24
_TAG_SHIFT = 42

_codes: dict[int, CodeType] = {}  # Held, so that their ids are never reused.
LOCATION_BASES: dict[
    int, int
] = {}  # By id, since hashing a code object reads all of it. A site is a base plus an offset.


def caller_location(skip: int) -> int:
    """The nearest frame outside this library, starting `skip` frames above the caller's."""
    frame: FrameType | None = sys._getframe(skip + 1)
    while frame is not None:
        base = LOCATION_BASES.get(id(frame.f_code))
        if base is None:
            if len(_codes) >= MAX_CODE_OBJECTS:
                break
            base = _register_code(frame.f_code)
        if base:
            return base + frame.f_lasti
        frame = frame.f_back
    return 0


def thread_tag() -> int:
    """Bits to add to a site, by which a thread that waits for its op knows its own failure from another's."""
    return (threading.get_native_id() % ((1 << 20) - 1) + 1) << _TAG_SHIFT


def tag_of(location: int) -> int:
    return location >> _TAG_SHIFT << _TAG_SHIFT


def describe_location(location: int) -> str:
    """As a traceback would show it, or nothing for an unknown site."""
    code, offset = _codes.get((location - tag_of(location)) >> _OFFSET_BITS), location & ((1 << _OFFSET_BITS) - 1)
    if code is None:
        return ""
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None) or code.co_firstlineno
    source = linecache.getline(code.co_filename, line).strip()
    return f'  File "{code.co_filename}", line {line}, in {code.co_name}\n    {source}'.rstrip()


def _register_code(code: CodeType) -> int:
    number = len(_codes) + 1
    while _codes.setdefault(number, code) is not code:
        number += 1
    # Our own code gets 0, and is passed over.
    base = LOCATION_BASES[id(code)] = 0 if code.co_filename.startswith(_LIBRARY_FOLDER) else number << _OFFSET_BITS
    return base
