"""Users' text for people to read: as text, never as control codes."""


def printable(text: str | bytes) -> str:
    decoded = text.decode(errors="backslashreplace") if isinstance(text, bytes) else text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in decoded)


def duration(seconds: float) -> str:
    for unit, length_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds / length_s:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
