"""Prints tables and logs. Text from users is shown literally, and never interpreted as control codes or markup.

The rich library is imported inside the functions, so commands that print no table start faster.
"""

import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from eagerly_core.text import printable

if TYPE_CHECKING:
    from rich.table import Table


def table(title: str | None, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> "Table":
    """Build a borderless table, with the control characters in its cells escaped. A rich `Text` is shown as it is."""
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(heading, overflow="fold") for heading in headings]
    rich_table = Table(*columns, title=title, title_justify="left", title_style="bold", box=None, pad_edge=False)
    for row in rows:
        rich_table.add_row(*[cell if isinstance(cell, Text) else Text(printable(str(cell))) for cell in row])
    return rich_table


def show(*renderables: object) -> None:
    """Print strings and tables to standard output, without trailing spaces."""
    from rich.console import Console

    # Rows are not wrapped when the output is a pipe, so that grep sees each row as one line.
    console = Console() if Console().is_terminal else Console(width=10_000)
    with console.capture() as capture:
        for renderable in renderables:
            console.print(renderable, markup=False, highlight=False, emoji=False)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)


def log_to_stderr() -> None:
    """Send eagerly's log messages of level INFO and above to standard error."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("eagerly").setLevel(logging.INFO)
