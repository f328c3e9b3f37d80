"""Source locations: the user's line that issued an op, encoded as one integer that is cheap to compute.

Every instruction carries a location, and a task sends it back with a failure, so that the error can show the line. From
the lowest bit up, a location holds the bytecode offset (24 bits), the number that this module gave to the code object
(18 bits), and an optional tag that identifies the thread. The location 0 means unknown.
"""

import linecache
import os
import sys
import threading
from types import CodeType, FrameType

MAX_CODE_OBJECTS = 100_000

_LIBRARY_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OFFSET_BITS = 24
_TAG_SHIFT = 42

_codes: dict[int, CodeType] = {}
"""The registered code objects, by number. Holding them ensures that their `id()`s are never reused."""

LOCATION_BASES: dict[int, int] = {}
"""The location of offset 0 in each code object. The key is its `id()`, because hashing a code object is slow."""


def caller_location(skip: int) -> int:
    """Return the location of the nearest frame outside this library, starting `skip` frames above the caller."""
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
    """Return the bits that mark a location as this thread's, so that the thread can recognise its own failures."""
    return (threading.get_native_id() % ((1 << 20) - 1) + 1) << _TAG_SHIFT


def tag_of(location: int) -> int:
    """Return the thread tag in a location, or 0 if it has none."""
    return location >> _TAG_SHIFT << _TAG_SHIFT


def describe_location(location: int) -> str:
    """Format a location as a traceback would. Return the empty string if the location is unknown."""
    code, offset = _codes.get((location - tag_of(location)) >> _OFFSET_BITS), location & ((1 << _OFFSET_BITS) - 1)
    if code is None:
        return ""
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None) or code.co_firstlineno
    source = linecache.getline(code.co_filename, line).strip()
    return f'  File "{code.co_filename}", line {line}, in {code.co_name}\n    {source}'.rstrip()


def _register_code(code: CodeType) -> int:
    """Give a code object a number, and return its entry in `LOCATION_BASES`."""
    number = len(_codes) + 1
    while _codes.setdefault(number, code) is not code:
        number += 1
    # The library's own code gets the base 0, which makes `caller_location` skip its frames.
    base = LOCATION_BASES[id(code)] = 0 if code.co_filename.startswith(_LIBRARY_FOLDER) else number << _OFFSET_BITS
    return base
