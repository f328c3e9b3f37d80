"""The HTML elements of the status page. Users' text enters the page only through this module, which escapes it.

Every string that a function returns is HTML. A `data-key` attribute identifies an element from one refresh to the next,
so that `status.js` can update it in place.
"""

import hashlib
import html
import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote, urlencode

from eagerly_coordination.monitoring.tables import Table
from eagerly_coordination.monitoring.text import Name, Text, for_terminal, segments

MAX_UNBROKEN_CHARACTERS = 28
"""A cell up to this long stays on one line, and a word up to this long is never broken. It fits a phone's screen."""
MAX_UNFOLDED_LINES = 4
"""An error with more lines than this is folded, and shows only its first and last lines until the reader opens it."""

_FLAG = re.compile(r"--[a-z]{0,20}")
_ERROR_COLUMNS = ("reason", "event")
_STATES = ("alive", "late", "dead", "failed", "left", "gone")


def text(content: Text) -> str:
    """Return a name, a message or a sentence. Its escapes, and the spaces that a reader would overlook, are marked."""
    if isinstance(content, tuple):
        return "".join(map(text, content))
    escaped = "".join(
        html.escape(part) if kind == "plain" else f'<span class="{kind}">{html.escape(part)}</span>'
        for kind, part in segments(content)
    )
    # The element <bdi> keeps a name in a right-to-left script from reordering the text around it.
    return f"<bdi>{escaped}</bdi>" if isinstance(content, Name) else escaped


def plain(content: Text) -> str:
    """Return text for an attribute or the title, where there can be no elements."""
    return html.escape(for_terminal(content))


def link(label: str, **query: str | int) -> str:
    """Return a link to another view. It is relative, so it works behind a proxy. `label` is HTML."""
    target = f"?{urlencode(query, quote_via=quote)}" if query else "./"
    return f'<a href="{html.escape(target)}">{label}</a>'


def command(line: str | None) -> str:
    """Return a shell command from `Commands.line`, which one click selects."""
    if line is None:
        return '<span class="notice">A command line cannot hold a NUL character. Use an Agent in Python.</span>'
    # A browser would break a line after a hyphen, which makes a flag hard to read.
    unbroken = _FLAG.sub(r'<span class="short">\g<0></span>', html.escape(line))
    return f'<code class="command">{unbroken}</code>'


def key(identity: str) -> str:
    """Return the attribute that identifies an element among its siblings."""
    return f'data-key="{hashlib.blake2b(identity.encode(), digest_size=6).hexdigest()}"'


def section(title: str, *parts: str) -> str:
    """Return a titled section with these HTML parts."""
    return f"<section {key(title)}><h2>{text(title)}</h2>{''.join(parts)}</section>"


def notice(content: str) -> str:
    """Return a remark below a table, or nothing if `content`, which is HTML, is empty."""
    return f'<p class="notice">{content}</p>' if content else ""


def grid(headings: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Return a table. Each row is its identity and the HTML of its cells. Columns that are empty are left out."""
    rows = list(rows)
    columns = [index for index in range(len(headings)) if any(cells[index] for _, cells in rows)]
    labels = list(map(html.escape, headings))
    head = "".join(f"<th {key(labels[index])}>{labels[index]}</th>" for index in columns)
    # On a narrow screen there is no row of headings, and the style sheet shows each cell's label beside it.
    body = "".join(
        f"<tr {key(identity)}>"
        + "".join(f'<td data-label="{labels[index]}">{cells[index]}</td>' for index in columns)
        + "</tr>"
        for identity, cells in rows
    )
    return f'<div class="scroller"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def table(content: Table, footer: str = "") -> str:
    """Return a table of the report as a section. `footer` is HTML that follows the table's notice."""
    rows = ((row[content.key_column], list(map(cell, row, content.headings))) for row in content.rows)
    return section(content.title, grid(content.headings, rows), notice(f"{text(content.notice)} {footer}".strip()))


def cell(content: str, heading: str = "") -> str:
    """Return the content of a table's cell, with the class that decides where its lines can break."""
    lines = content.splitlines()
    if not content:
        return ""
    if heading == "state" and content in _STATES:
        return f'<span class="short"><i class="{content}"></i> {content}</span>'
    if heading in _ERROR_COLUMNS and len(lines) > MAX_UNFOLDED_LINES:
        summary = text(f"{lines[0]} ... {lines[-1]}")  # A traceback names its error on the last line.
        return f'<details class="long"><summary>{summary}</summary>{text(content)}</details>'
    if len(content) <= MAX_UNBROKEN_CHARACTERS:
        return f'<span class="short">{text(content)}</span>'
    has_long_word = any(len(word) > MAX_UNBROKEN_CHARACTERS for word in content.split())
    return f'<div class="{"long" if has_long_word else "prose"}">{text(content)}</div>'
