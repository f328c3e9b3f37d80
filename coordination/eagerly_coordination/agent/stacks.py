"""The Python stacks of this process as text, which a member (a registered task) sends when the coordinator asks."""

import sys
import threading
import traceback
from types import FrameType

from eagerly_coordination import limits

_TRUNCATED = b"\n\n[The remaining threads are omitted, because the text has reached its size limit.]"


def format_stacks() -> bytes:
    """Return the stacks of all other threads in UTF-8: the main thread's first, and eagerly's own threads' last.

    This reads source files, so it must not run on the event loop. The text has no values of variables.
    """
    # The threads go on running, so every stack is copied before the first read of a source file releases the GIL.
    stacks = {ident: list(traceback.walk_stack(frame)) for ident, frame in sys._current_frames().items()}
    del stacks[threading.get_ident()]
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main_ident = threading.main_thread().ident
    sections = []
    size_bytes = 0
    for ident in sorted(stacks, key=lambda ident: (ident != main_ident, names.get(ident, "").startswith("eagerly-"))):
        section = f"Thread {names.get(ident, ident)!r} (most recent call last):\n{_format_stack(stacks[ident])}"
        sections.append(section.encode(errors="backslashreplace"))
        size_bytes += len(sections[-1]) + len(b"\n\n")
        if size_bytes > limits.MAX_STACKS_BYTES:
            return b"\n\n".join(sections)[: limits.MAX_STACKS_BYTES - len(_TRUNCATED)] + _TRUNCATED
    return b"\n\n".join(sections)


def _format_stack(frames: list[tuple[FrameType, int]]) -> str:
    """Format one thread's frames and line numbers, which are listed from the innermost, as a traceback does."""
    omitted_count = len(frames) - limits.MAX_STACK_FRAMES
    lines = traceback.StackSummary.extract(reversed(frames[: limits.MAX_STACK_FRAMES])).format()
    note = f"  [{omitted_count:,} outer frames are omitted.]\n" if omitted_count > 0 else ""
    return note + "".join(lines).rstrip()
