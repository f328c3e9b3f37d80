"""Source locations: the user's line that issued an op, encoded as one integer that is cheap to compute.

Every instruction carries a location, and a task sends it back with a failure, so that the error can show the line. From
the lowest bit up, a location holds the bytecode offset (24 bits), the number that this module gave to the code object
(18 bits), and an optional tag that identifies the thread. The location 0 means unknown.
"""

import linecache
import os
import sys
import threading
from sys import _getframe
from types import CodeType, FrameType

from eagerly_core.interrupts import reraise_if_from_signal_handler

MAX_CODE_OBJECTS = 100_000

_LIBRARY_FOLDER = sys.modules["eagerly"].__path__[0] + os.sep
_OFFSET_BITS = 24
_TAG_SHIFT = 42

_codes: dict[int, CodeType] = {}
"""The registered code objects, by number. Holding them ensures that their `id()`s are never reused."""

_bases: dict[int, int] = {}
"""The location of offset 0 in each code object. The key is its `id()`, because hashing a code object is slow."""

_latest: tuple[CodeType | None, int] = (None, 0)
"""The user's code object that was found last, and its base. Most ops come from the same function as the one before."""


def caller_location() -> int:
    """Return the location of the nearest frame outside this library. A compiled function has no frame."""
    global _latest
    try:
        frame: FrameType | None = _getframe()
    except ValueError as error:  # The stack has no Python frame, as when `atexit` calls a compiled function.
        reraise_if_from_signal_handler(error)
        return 0
    while frame is not None:
        code = frame.f_code
        if code is None:  # In the same case, Python 3.15 gives a frame that has no code.
            break
        latest_code, base = _latest
        if code is not latest_code:
            base = _bases[id(code)] if id(code) in _bases else _register_code(code)
            if base < 0:
                break
            if base:
                _latest = code, base
        if base:
            offset = frame.f_lasti
            return base + offset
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
    """Give a code object a number, and return its entry in `_bases`, or -1 if there are too many to register."""
    if len(_codes) >= MAX_CODE_OBJECTS:
        return -1
    number = len(_codes) + 1
    while _codes.setdefault(number, code) is not code:
        number += 1
    # The library's own code gets the base 0, which makes `caller_location` skip its frames.
    base = _bases[id(code)] = 0 if code.co_filename.startswith(_LIBRARY_FOLDER) else number << _OFFSET_BITS
    return base
