"""Renders the status page as plain HTML that loads no resource and runs no script. All text in it is escaped.

The page lists the coordinator's *runs*, which are its namespaces of keys and barriers, and shows one of them in detail.
A run's *members* are the tasks that have registered in it.
"""

import html
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote

from eagerly_coordination.monitoring import report
from eagerly_core.cluster.names import TaskName
from eagerly_core.text import duration, printable
from eagerly_protos.coordination_pb2 import RunSummary

REFRESH_S = 2
MAX_RUNS = 100
MAX_CELLS = 10_000
MAX_EVENTS = 10

_STYLE = """
:root { color-scheme: light dark; --line: #8884; }
body { font: 14px/1.45 system-ui, sans-serif; margin: 0 auto; padding: 16px 24px; max-width: 1100px; }
h1 { font-size: 20px; margin: 0; } h2 { font-size: 15px; margin: 22px 0 6px; } p { margin: 4px 0; }
table { border-collapse: collapse; width: 100%; } th { text-align: left; font-weight: 500; opacity: .65; }
th, td { padding: 3px 16px 3px 0; border-bottom: 1px solid var(--line); vertical-align: top; overflow-wrap: anywhere; }
.grid { display: flex; flex-wrap: wrap; gap: 2px; margin-top: 8px; } .key { margin-right: 16px; }
i { display: inline-block; width: 12px; height: 12px; border-radius: 2px; box-sizing: border-box; }
.alive { background: #3a9d6e; } .late { background: #e8a317; } .left { background: #999; }
.dead, .failed { background: #d33; border-radius: 50%; } .unregistered { border: 1px solid #999; }
"""


def render(
    runs: Sequence[RunSummary], run: report.Document | None, notice: str = "", events: Sequence[tuple[float, str]] = ()
) -> str:
    """Return the HTML of the status page.

    Args:
        runs: The rows of the table of runs.
        run: The report on the selected run, or None to show only the table of runs.
        notice: A sentence to show at the top.
        events: The age in seconds and the text of each of the run's log entries, oldest first.
    """
    parts = [f"<p>{_text(notice)}</p>"] if notice else []
    if run is not None:
        parts += [*(f"<p>{_text(line)}</p>" for line in report.headlines(run)), _grid(run)]
        sections = [*report.sections(run), _events(events)]
        # Open barriers come first, because most readers want to know which tasks a run is waiting for.
        for title, headings, rows in sorted(sections, key=lambda section: section.title != "Open barriers"):
            parts.append(_table(title, headings, [map(_text, row) for row in rows]))
    parts.append(
        _table("Runs", ["name", "alive", "members", "keys", "unused for"], list(map(_run_row, runs[:MAX_RUNS])))
    )
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta http-equiv="refresh" content="{REFRESH_S}">'
        f'<meta name="viewport" content="width=device-width"><title>eagerly</title><style>{_STYLE}</style>'
        f"<h1>eagerly</h1>{''.join(parts)}</html>"
    )


def _grid(run: report.Document) -> str:
    """Return a legend and one colored cell for each task. A live task that a barrier waits for is shown as late."""
    awaited = {task for barrier in run["barriers"] for task in barrier["missing"]}
    states = dict.fromkeys(run["unregistered"], "unregistered")
    for member in run["members"]:
        states[member["task"]] = "late" if member["state"] == "alive" and member["task"] in awaited else member["state"]
    legend = "".join(
        f'<span class="key"><i class="{state}"></i> {count:,} {state}</span>'
        for state, count in Counter(states.values()).most_common()
    )
    tasks = sorted(states, key=TaskName.parse)[:MAX_CELLS]
    cells = "".join(f'<i class="{states[task]}" title="{_text(task)}: {states[task]}"></i>' for task in tasks)
    return f'<p>{legend}</p><div class="grid">{cells}</div>'


def _events(events: Sequence[tuple[float, str]]) -> report.Section:
    rows = [(duration(age), text) for age, text in reversed(events[-MAX_EVENTS:])]
    return report.Section("Recent events", ["ago", "event"], rows)


def _run_row(run: RunSummary) -> list[str]:
    link = f'<a href="?run={quote(run.name, safe="")}">{_text(run.name)}</a>'
    return [
        link,
        f"{run.alive:,}",
        f"{run.members:,}",
        f"{run.keys:,}",
        duration(run.idle) if run.HasField("idle") else "",
    ]


def _table(title: str, headings: Iterable[str], rows: Sequence[Iterable[str]]) -> str:
    """Return a titled table, or nothing if there are no rows. The caller must already have escaped the cells."""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<h2>{title}</h2><table><tr>{head}</tr>{body}</table>" if rows else ""


def _text(value: Any) -> str:
    return html.escape(printable(str(value)))
