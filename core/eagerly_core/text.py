"""Formats text and durations for logs, terminals and status pages."""

from datetime import UTC, datetime


def printable(text: str | bytes) -> str:
    """Escape control characters and invalid UTF-8, so that a user's text cannot control a terminal or forge a log."""
    decoded = text.decode(errors="backslashreplace") if isinstance(text, bytes) else text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in decoded)


def timestamp(seconds: float) -> str:
    """Format seconds since 1970 as local time in ISO 8601, such as "2025-03-01T14:05:09.250+01:00"."""
    return datetime.fromtimestamp(seconds, UTC).astimezone().isoformat(timespec="milliseconds")


def duration(seconds: float) -> str:
    """Format a duration roughly, in the largest unit that it contains at least twice, such as "90 s" or "3 h"."""
    for unit, length_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds / length_s:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def shortened(message: str, max_characters: int) -> str:
    """Cut a long message in the middle, because a traceback names its error at the end."""
    if len(message) <= max_characters:
        return message
    kept = max_characters // 2 - 3
    return f"{message[:kept]} ... {message[-kept:]}"
