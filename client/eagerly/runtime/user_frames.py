"""Finds the user's code on the stack, so that a warning points at it and not at eagerly or NumPy."""

import sys
from types import FrameType

_LIBRARIES = sys.stdlib_module_names | {"eagerly", "eagerly_core", "numpy"}


def is_library(module_name: object) -> bool:
    """Return whether a module belongs to eagerly, NumPy or the standard library."""
    return str(module_name).partition(".")[0] in _LIBRARIES


def find_user_frame() -> tuple[FrameType, int]:
    """Return the nearest frame outside the libraries, and the `stacklevel` that names it in the caller's warning."""
    frame, stacklevel = sys._getframe(1), 1
    while frame.f_back is not None and is_library(frame.f_globals.get("__name__")):
        frame, stacklevel = frame.f_back, stacklevel + 1
    return frame, stacklevel
