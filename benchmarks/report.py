"""Format results as table rows, check them against targets, and write them to docs/performance.md.

Each suite replaces only its own section of that page. The chart is then redrawn from the whole page.
"""

import os
import platform
import re
import time
from pathlib import Path

import psutil

from benchmarks import chart
from benchmarks.harness import GRPC, OURS

PAGE = Path(__file__).parent.parent / "docs/performance.md"
LEAD, TARGET = "lead over the best peer", "target"
PEER, SPEED = "the fastest other system", "eagerly's speed, relative to that"

README = PAGE.parent.parent / "README.md"
README_ROWS = (
    "5,000 chained",
    "mixed ops",
    "one op and",
    "a function over",
    "a six-layer",
    "DistilGPT2",
    "an increment",
)
"""The README repeats the rows of the summary whose names begin like this."""


def row(work, figures, formatter, *targets):
    """Return a table row. `figures` maps column names to numbers, and `formatter` converts each number to text."""
    return {"work": work, **{name: formatter(figure) for name, figure in figures.items()}, TARGET: "<br>".join(targets)}


def headline(work, seconds, formatter, peers, *targets):
    """Return a table row that includes eagerly's lead over the fastest peer, and so also appears in the chart."""
    peer = _best(seconds, peers)
    return row(work, seconds, formatter, *targets) | {LEAD: f"**{seconds[peer] / seconds[OURS]:.2f}x** {peer}"}


def best_modes(seconds):
    """Merge results named `system/mode` into one result for each system, keeping its fastest mode."""
    best = {}
    for name, figure in seconds.items():
        system = name.partition("/")[0]
        best[system] = min(figure, best.get(system, figure))
    return best


def faster(factor, seconds, *peers):
    """Return the verdict on whether eagerly is at least `factor` times as fast as the fastest of `peers`."""
    peer = _best(seconds, peers)
    gain = seconds[peer] / seconds[OURS]
    return verdict(f"{gain:.2f}x the speed of {peer}, for {factor:g}x", gain >= factor)


def within(factor, value, reference, reference_name):
    """Return the verdict on whether `value` is at most `factor` times `reference`."""
    return verdict(f"{value / reference:.2f}x {reference_name}, for {factor:g}x or less", value <= factor * reference)


def verdict(target, is_met):
    return f"{target}: {'met' if is_met else 'MISSED'}"


def nanos(seconds):
    return f"{seconds * 1e9:,.0f} ns"


def micros(seconds):
    return f"{seconds * 1e6:,.0f} µs"


def millis(seconds):
    return f"{seconds * 1e3:,.{1 if seconds < 0.1 else 0}f} ms"


def megabytes(count):
    return f"{count:,.1f} MB"


def run(suite, tables):
    """Run a suite, print its tables and write them to the page. Each table is a function that yields its rows."""
    print(f"\n## {suite}\n", flush=True)
    start, before, parts = time.monotonic(), psutil.cpu_times(), []
    for table in tables:
        parts.append(_markdown(list(table())))
        print(parts[-1], end="\n\n", flush=True)
    after = psutil.cpu_times()
    stolen, user, system = after.steal - before.steal, after.user - before.user, after.system - before.system
    machine = f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores"
    machine += f", {stolen / (stolen + user + system):.0%} stolen"
    parts.append(f"`python -m benchmarks {suite}` took {time.monotonic() - start:.0f} s ({machine}).")
    print(parts[-1], flush=True)
    _publish(suite, "\n\n".join(parts))


def _best(seconds, peers):
    return min((name for name in peers if name in seconds), key=seconds.get)


def _markdown(rows):
    used = dict.fromkeys(name for cells in rows for name, cell in cells.items() if cell)
    headings = [name for name in used if name not in (LEAD, TARGET)] + [name for name in (LEAD, TARGET) if name in used]
    lines = [headings, ["---"] * len(headings), *([cells.get(name, "") for name in headings] for cells in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _publish(suite, text):
    """Replace the suite's section of the page with `text`, and rebuild the summary tables and the chart."""
    _replace_section(PAGE, suite, text)
    summary = [_summarise(cells) for cells in _read_rows(PAGE.read_text("utf-8")) if cells.get(LEAD)]
    _replace_section(PAGE, "summary", _markdown(summary))
    in_readme = [cells | {TARGET: ""} for cells in summary if cells["work"].startswith(README_ROWS)]
    _replace_section(README, "summary", _markdown(in_readme))
    leads = [(cells["work"], float(cells[SPEED].rstrip("x")), cells[PEER].rpartition("(")[2][:-1]) for cells in summary]
    PAGE.with_suffix(".svg").write_text(chart.draw(leads), "utf-8")


def _replace_section(path, name, text):
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, rest = path.read_text("utf-8").split(opening)
    path.write_text(f"{before}{opening}\n\n{text}\n\n{closing}{rest.split(closing)[1]}", "utf-8")


def _read_rows(page):
    """Yield each row of the page's tables as a dict from heading to cell."""
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        headings, _, *lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
        yield from (dict(zip(headings, cells, strict=True)) for cells in lines)


def _summarise(cells):
    """Reduce a `headline` row to our figure, the best peer's, their ratio, and whether its targets were met."""
    ratio, peer = re.fullmatch(r"\*\*(.+)\*\* (.+)", cells[LEAD]).groups()
    verdicts = {target.rpartition(": ")[2] for target in cells.get(TARGET, "").split("<br>")}
    ours = cells.get(OURS) or cells[GRPC]
    return {"work": cells["work"], OURS: ours, PEER: f"{cells[peer]} ({peer})", SPEED: ratio, TARGET: min(verdicts)}
