"""Writes the list of supported ops into docs/tensorflow-clients.md. Run `python -m docs_site.tensorflow_ops`."""

import textwrap
from pathlib import Path

from eagerly_server.tensorflow.graphs import ROLES
from eagerly_server.tensorflow.kernels.table import TENSORFLOW_OPS

PAGE = Path(__file__).parent.parent / "docs/tensorflow-clients.md"

_OPENING, _CLOSING = "<!-- ops -->", "<!-- /ops -->"


def with_current_ops(page: str) -> str:
    """Return the page with the ops that a worker can run now, in one paragraph for each initial."""
    names = sorted({*TENSORFLOW_OPS, *ROLES}, key=lambda name: (name.startswith("_"), name.lower()))
    by_initial: dict[str, list[str]] = {}
    for name in names:
        by_initial.setdefault(name[0], []).append(f"`{name}`")
    paragraphs = [textwrap.fill(", ".join(group), 120) for group in by_initial.values()]
    before, after = page.partition(_OPENING)[0], page.partition(_CLOSING)[2]
    return "\n\n".join([before + _OPENING, f"There are {len(names)} ops.", *paragraphs, _CLOSING + after])


if __name__ == "__main__":
    PAGE.write_text(with_current_ops(PAGE.read_text("utf-8")), "utf-8")
