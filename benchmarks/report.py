"""Rows, targets and the page. A suite replaces only its own part of the page, and the chart is drawn from the page."""

import os
import platform
import re
import time
from pathlib import Path

import psutil

from benchmarks import chart
from benchmarks.harness import OURS

PAGE = Path(__file__).parent.parent / "docs/performance.md"
LEAD, TARGET = "lead over the best peer", "target"


def row(work, figures, formatter, *targets):
    """`figures` has a number for each column, and `show` makes it text."""
    return {"work": work, **{name: formatter(figure) for name, figure in figures.items()}, TARGET: "<br>".join(targets)}


def headline(work, seconds, formatter, peers, *targets):
    """A row that is also a bar of the chart."""
    peer = _best(seconds, peers)
    return row(work, seconds, formatter, *targets) | {LEAD: f"**{seconds[peer] / seconds[OURS]:.2f}x** {peer}"}


def best_modes(seconds):
    """A system that ran as `name/mode` is given the best of its modes."""
    best = {}
    for name, figure in seconds.items():
        system = name.partition("/")[0]
        best[system] = min(figure, best.get(system, figure))
    return best


def faster(factor, seconds, *peers):
    """The target of being that many times as fast as the best of these."""
    peer = _best(seconds, peers)
    gain = seconds[peer] / seconds[OURS]
    return verdict(f"{gain:.2f}x the speed of {peer}, for {factor:g}x", gain >= factor)


def within(factor, value, reference, reference_name):
    return verdict(f"{value / reference:.2f}x {reference_name}, for {factor:g}x or less", value <= factor * reference)


def verdict(target, is_met):
    return f"{target}: {'met' if is_met else 'MISSED'}"


def micros(seconds):
    return f"{seconds * 1e6:,.0f} µs"


def millis(seconds):
    return f"{seconds * 1e3:,.{1 if seconds < 0.1 else 0}f} ms"


def megabytes(count):
    return f"{count:,.1f} MB"


def run(suite, tables):
    """Each table is a function that yields its rows."""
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
    opening, closing = f"<!-- {suite} -->", f"<!-- /{suite} -->"
    before, rest = PAGE.read_text("utf-8").split(opening)
    page = f"{before}{opening}\n\n{text}\n\n{closing}{rest.split(closing)[1]}"
    PAGE.write_text(page, "utf-8")
    leads = re.findall(r"^\| (.+?) \|.* \*\*([\d.]+)x\*\* (.+?) \|", page, re.MULTILINE)
    PAGE.with_suffix(".svg").write_text(
        chart.draw([(work, float(ratio), peer) for work, ratio, peer in leads]), "utf-8"
    )
