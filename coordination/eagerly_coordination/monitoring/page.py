"""Renders the views of the status page: the overview of all runs, one run, its members, and its keys.

A *run* is one namespace of keys and barriers, and its *members* are the tasks that have registered in it. Each view is
a complete HTML document. `status.js` fetches the same document again, and applies the differences.
"""

import html
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rich.filesize import decimal

from eagerly_coordination.monitoring import findings, markup, report, tables
from eagerly_coordination.monitoring.commands import Commands
from eagerly_coordination.monitoring.overview import RunOverview
from eagerly_coordination.monitoring.text import Name, count
from eagerly_core import VERSION, environment
from eagerly_core.cluster.names import TaskName
from eagerly_core.text import duration

REFRESH_S = 2
PAGE_ROWS = 100
MAX_CELLS = 10_000


class Slice(NamedTuple):
    """One page of a long list.

    Attributes:
        number: The page's number, from 1.
        total: The length of the whole list.
    """

    number: int
    total: int

    @staticmethod
    def nearest(number: int, total: int) -> "Slice":
        """Return the page with this number or, if there is none, the first or the last page."""
        return Slice(max(min(number, math.ceil(total / PAGE_ROWS)), 1), total)

    @property
    def rows(self) -> slice:
        """The page's part of the list."""
        return slice((self.number - 1) * PAGE_ROWS, min(self.number * PAGE_ROWS, self.total))


def standing_by(commands: Commands) -> str:
    """Return every view of a coordinator that does not lead."""
    body = (
        "<h1>Standing by</h1><p>This coordinator is standing by. The leading coordinator shows the runs. "
        "If this one takes over, the runs appear here.</p>"
    )
    return _document("Standing by", commands, body)


def no_such_run(name: str, commands: Commands) -> str:
    """Return the view of a run that does not exist."""
    body = (
        f"<h1>Run {markup.text(Name(name))}</h1><p>There is no such run. It has not started, or it was removed. "
        f"See {markup.link('all runs')}.</p>"
    )
    return _document(f"{markup.plain(Name(name))}: no such run", commands, body)


def overview(runs: Sequence[RunOverview], page_number: int, commands: Commands) -> str:
    """Return one page of the ranked runs or, if there are none, instructions for starting one."""
    if not runs:
        return _document("No runs", commands, _getting_started(commands))
    page, troubled = Slice.nearest(page_number, len(runs)), sum(run.is_troubled for run in runs)
    summary = f"{count(len(runs), 'run')}, {f'{troubled:,}' if troubled else 'none'} in trouble"
    headings = ["run", "state", "members alive", "keys", "longest wait"]
    table = markup.grid(headings, [(run.name, _run_cells(run)) for run in runs[page.rows]])
    body = f'<h1>Runs</h1><p class="headline">{summary}</p>{table}{_pager(page, "runs")}'
    return _document(f"Runs ({troubled:,} in trouble)" if troubled else "Runs", commands, body)


def run_summary(run: report.Document, commands: Commands) -> str:
    """Return the main view of a run: the findings, a cell for each task, and the tables."""
    name, members = run["run"], report.members_by_urgency(run)
    parts = [f'<p class="headline">{findings.headline(run)}</p>', _findings(run), _task_cells(run, members)]
    for table in tables.tables(run):
        is_grouped = table.title == "Members" and table.notice
        parts.append(
            markup.table(table, markup.link("List every member", run=name, view="members") if is_grouped else "")
        )
    lines = [commands.line("status", name), commands.line("events", name)]
    if late := [member["task"] for member in members if member["state"] == "late" and member["pid"]]:
        lines.append(commands.line("stack", name, late[0]))
    shell = (f"<p>{markup.command(line)}</p>" for line in lines if line)
    parts.append(markup.section("From a shell", *shell, _authentication_notice(commands)))
    return _run_document(name, "summary", commands, "".join(parts))


def run_members(run: report.Document, page_number: int, commands: Commands) -> str:
    """Return one page of a run's members, of which the troubled ones come first."""
    members = report.members_by_urgency(run)
    page = Slice.nearest(page_number, len(members))
    table = markup.table(tables.member_table(members[page.rows])) if members else "<p>No task has registered.</p>"
    body = f'<p class="headline">{findings.headline(run)}</p>{table}'
    return _run_document(
        run["run"], "members", commands, body + _pager(page, "members", run=run["run"], view="members")
    )


def run_keys(run: str, prefix: str, page: Slice, sizes: Sequence[tuple[str, int]], commands: Commands) -> str:
    """Return one page of the keys that start with the prefix. `sizes` has each key and the size of its value."""
    form = (
        f'<form><input type="hidden" name="run" value="{html.escape(run)}"><input type="hidden" name="view" '
        f'value="keys"><label>Keys that start with <input name="prefix" value="{html.escape(prefix)}" '
        'autocapitalize="none" spellcheck="false"></label> <button>Show</button></form>'
    )
    rows = [
        (key, [markup.cell(Name(key)), markup.cell(decimal(size)), markup.command(commands.line("kv get", run, key))])
        for key, size in sizes
    ]
    table = markup.grid(["key", "size", "read it with"], rows) if rows else "<p>There are no such keys.</p>"
    pager = _pager(page, "keys", run=run, view="keys", prefix=prefix)
    return _run_document(run, "keys", commands, form + table + pager + _authentication_notice(commands))


def _document(title: str, commands: Commands, body: str) -> str:
    """Put a view's HTML into the frame that all views share. The script never changes the frame's controls."""
    return f"""<!doctype html><html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1"><title>{title} - eagerly</title>
<link rel="stylesheet" href="status.css"><script src="status.js" defer></script>
<noscript><meta http-equiv="refresh" content="{REFRESH_S}"></noscript></head><body data-refresh="{REFRESH_S}">
<header><div class="bar">{markup.link("eagerly")}<span class="address">{VERSION} at {markup.text(commands.address)}\
</span><span id="updates"></span><button id="pause" hidden>Pause</button></div><p id="outage" role="alert" hidden></p>
</header><main>{body}</main></body></html>"""


def _run_document(run: str, view: str, commands: Commands, body: str) -> str:
    links = {
        "summary": markup.link("Summary", run=run),
        "members": markup.link("Members", run=run, view="members"),
        "keys": markup.link("Keys", run=run, view="keys"),
    }
    links[view] = f'<b aria-current="page">{view.capitalize()}</b>'
    navigation = f"<nav>{''.join(links.values())}{markup.link('All runs')}</nav>"
    title = markup.plain(Name(run)) + ("" if view == "summary" else f": {view}")
    return _document(title, commands, f"<h1>Run {markup.text(Name(run))}</h1>{navigation}{body}")


def _getting_started(commands: Commands) -> str:
    run = environment.DEFAULT_RUN
    return (
        f"<h1>There are no runs yet</h1><p>This coordinator listens on <b>{markup.text(commands.address)}</b>. "
        "A run appears here when a process joins it or writes a key. To try that, write a key:</p>"
        f"<p>{markup.command(commands.line('kv put', run, 'greeting', 'hello'))}</p><p>Or start a worker:</p>"
        f"<p>{markup.command(commands.line('worker --job worker --task 0', run))}</p>{_authentication_notice(commands)}"
    )


def _authentication_notice(commands: Commands) -> str:
    return markup.notice(f"To authenticate, set {', '.join(commands.variables)}." if commands.variables else "")


def _run_cells(run: RunOverview) -> list[str]:
    unused = [] if run.idle is None else [f"unused for {duration(run.idle)}"]
    state = ", ".join(f'<span class="short">{phrase}</span>' for phrase in [*run.problems, *unused] or ["in use"])
    colour = "dead" if run.is_troubled else "alive" if run.idle is None else "left"
    return [
        markup.link(markup.cell(Name(run.name)), run=run.name),
        f'<i class="{colour}"></i> {state}',
        markup.cell(f"{run.alive:,} of {run.tasks:,}" if run.tasks else ""),
        markup.link(markup.cell(f"{run.keys:,}"), run=run.name, view="keys"),
        markup.cell(f"{duration(run.longest_wait[0])}, {run.longest_wait[1]}" if run.longest_wait else ""),
    ]


def _findings(run: report.Document) -> str:
    found = findings.findings(run)
    items = [f'<li class="{severity}">{markup.text(text)}</li>' for severity, text in found]
    if all(finding.severity == "note" for finding in found):
        items.insert(0, '<li class="healthy">No task is dead or missing, and nothing is waiting.</li>')
    return f'<ul class="findings">{"".join(items)}</ul>'


def _task_cells(run: report.Document, members: Sequence[report.Document]) -> str:
    """Return a legend and one colored cell for each task. Above `MAX_CELLS` tasks, healthy ones are left out first."""
    states = {member["task"]: member["state"] for member in members if member["reason"]}
    states |= dict.fromkeys(run["unregistered"], "unregistered")
    states |= {member["task"]: member["state"] for member in members}
    legend = "".join(
        f'<span class="short"><i class="{state}"></i> {number:,} {state}</span>'
        for state, number in sorted(Counter(states.values()).items())
    )
    tasks = sorted(list(states)[:MAX_CELLS], key=TaskName.parse)
    cells = "".join(f'<i class="{states[task]}" title="{markup.plain(task)}: {states[task]}"></i>' for task in tasks)
    cut = f"Showing {len(tasks):,} of {len(states):,} tasks." if len(states) > len(tasks) else ""
    return f'<div><p class="legend">{legend}</p><div class="tasks">{cells}</div>{markup.notice(cut)}</div>'


def _pager(page: Slice, noun: str, /, **query: str) -> str:
    """Say which part of a list is shown and link to the others, unless the list fits on one page."""
    last = math.ceil(page.total / PAGE_ROWS)
    if last <= 1:
        return ""
    targets = {"First": 1, "Previous": page.number - 1, "Next": page.number + 1, "Last": last}
    links = "".join(
        markup.link(label, **query, page=number)
        for label, number in targets.items()
        if 1 <= number <= last and number != page.number
    )
    shown = f"Showing {noun} {page.rows.start + 1:,} to {page.rows.stop:,} of {page.total:,}."
    return f'<p class="pager"><span>{shown}</span>{links}</p>'
