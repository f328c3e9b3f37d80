"""Lays out a run's status as tables, for `eagerly status` and the status page.

A parameter named `run` is the dictionary that `document` in `report.py` builds. That module defines the terms.

A column that is headed "for" holds a duration: how long the row's state, op or wait has lasted.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.filesize import decimal

from eagerly_coordination import limits
from eagerly_coordination.monitoring import phrases
from eagerly_coordination.monitoring.report import Document, members_by_urgency
from eagerly_coordination.monitoring.text import Name
from eagerly_core.cluster.names import fold_tasks
from eagerly_core.text import duration

MAX_ROWS = 100
"""The most members or torchrun nodes that a table lists one by one."""

Row = tuple[str, ...]


class Table(NamedTuple):
    """One table of a report.

    Attributes:
        title: The table's heading.
        headings: The heading of each column.
        rows: The cells of each row.
        notice: A sentence that says what the table leaves out, or the empty string.
        key_column: The column that identifies a row from one refresh to the next.
    """

    title: str
    headings: Sequence[str]
    rows: Sequence[Row]
    notice: str = ""
    key_column: int = 0


def tables(run: Document) -> list[Table]:
    """Return the run's tables that have rows. The waits come first, because they explain why a run is stuck."""
    builders = (_barriers, _locks, _gets, _queues, _members, _nodes, _workers, _contexts, _deaths, _events)
    return [table for build in builders if (table := build(run)).rows]


def member_table(members: Iterable[Document], notice: str = "") -> Table:
    """Return a table with a row for each of these members, which come from `members_by_urgency`."""
    rows = [
        (
            member["task"],
            member["state"],
            "" if member["state"] == "late" else duration(member["age"]),  # A member's age is not its lateness.
            str(member["incarnation"]),
            phrases.process(member),
            member["address"] or "",
            member["version"] or "",
            member["reason"],
        )
        for member in members
    ]
    headings = ["task", "state", "for", "incarnation", "process", "address", "version", "reason"]
    return Table("Members", headings, rows, notice)


def _members(run: Document) -> Table:
    """List every member. In a large run, list only the troubled ones, and group the others by state and version."""
    members = members_by_urgency(run)
    if len(members) <= MAX_ROWS:
        return member_table(members)
    troubled = [member for member in members[:MAX_ROWS] if member["reason"]]
    groups = defaultdict[tuple[str, str], list[str]](list)
    for member in members[len(troubled) :]:
        groups[member["state"], member["version"] or ""].append(member["task"])
    table = member_table(
        troubled, f"{len(members) - len(troubled):,} of the {len(members):,} members are grouped by state."
    )
    group_rows = [(fold_tasks(tasks), state, "", "", "", "", version, "") for (state, version), tasks in groups.items()]
    return table._replace(rows=[*table.rows, *group_rows])


def _barriers(run: Document) -> Table:
    rows = [(*_wait_cells(barrier), phrases.missing(barrier["missing"])) for barrier in run["barriers"]]
    return Table("Open barriers", ["name", "for", "waiting", "missing"], rows, _truncation_notice(run, "barriers"))


def _gets(run: Document) -> Table:
    return Table(
        "Blocked gets", ["key", "for", "waiting"], list(map(_wait_cells, run["gets"])), _truncation_notice(run, "gets")
    )


def _wait_cells(wait: Document) -> Row:
    return Name(wait["name"]), duration(wait["waited"]), phrases.waiters(wait["waiters"])


def _locks(run: Document) -> Table:
    def row(lock: Document) -> Row:
        queue = [
            f"{place}. {label}" + ("" if waited is None else f" ({duration(waited)})")
            for place, (label, waited) in enumerate(itertools.zip_longest(lock["waiters"], lock["waited"]), start=1)
        ]
        held_for = "" if lock["held_for"] is None else duration(lock["held_for"])
        waiting = "\n".join(phrases.first_few(queue))
        return Name(lock["name"]), lock["holder"], str(lock["fence"]), held_for, phrases.process(lock), waiting

    headings = ["name", "holder", "fence", "held for", "holder's process", "waiting, in order"]
    return Table("Locks", headings, list(map(row, run["locks"])), _truncation_notice(run, "locks"))


def _queues(run: Document) -> Table:
    def held_item(item: Document) -> str:
        delivery = f", delivery {item['deliveries']:,}" if item["deliveries"] > 1 else ""
        lease = "" if item["lease_left"] is None else f", {duration(item['lease_left'])} of its lease left"
        return f"{item['holder']} ({duration(item['held_for'])}{delivery}{lease})"

    def row(queue: Document) -> Row:
        holders = "\n".join(phrases.first_few(list(map(held_item, queue["held_items"])), total=queue["held"]))
        takers = f"{phrases.waiters(queue['takers'])} ({duration(queue['waited'])})" if queue["takers"] else ""
        return Name(queue["name"]), f"{queue['waiting']:,}", f"{queue['held']:,}", holders, takers

    headings = ["name", "items waiting", "items held", "held by", "idle consumers"]
    return Table("Queues", headings, list(map(row, run["queues"])), _truncation_notice(run, "queues"))


def _nodes(run: Document) -> Table:
    nodes = [(job, node) for job in run["torchrun"] for node in job["nodes"]]
    nodes.sort(key=lambda pair: pair[1]["state"] == "alive")
    rows = [(Name(job["id"]), str(node["node"]), node["state"], node["launcher"]) for job, node in nodes[:MAX_ROWS]]
    notice = f"Showing {len(rows):,} of {len(nodes):,} nodes." if len(nodes) > len(rows) else ""
    return Table("torchrun nodes", ["job", "node", "state", "launcher"], rows, notice, key_column=3)


def _workers(run: Document) -> Table:
    def row(worker: Document) -> Row:
        if worker["error"]:
            return worker["task"], "?", "?", f"does not answer: {worker['error']}"
        limit = f" of {decimal(worker['memory_limit'])}" if worker["memory_limit"] else ""
        return worker["task"], str(len(worker["contexts"])), str(worker["variables"]), decimal(worker["bytes"]) + limit

    rows = [row(worker) for worker in sorted(run["workers"], key=lambda worker: not worker["error"])]
    notice = _truncation_notice(run, "workers")
    if notice:
        notice += " The command 'eagerly status' queries all of them."
    return Table("Workers", ["task", "contexts", "variables", "memory"], rows, notice)


def _contexts(run: Document) -> Table:
    def row(task: str, context: Document) -> Row:
        client = context["client"] + ("" if context["connected"] else " (away)")
        activity = (context["op"], duration(context["op_age"])) if context["op"] else ("idle", "")
        return task, client, Name(context["run"]), f"{context['tensors']:,}", decimal(context["bytes"]), *activity

    rows = [row(worker["task"], context) for worker in run["workers"] for context in worker["contexts"]]
    return Table("Contexts", ["task", "client", "run", "tensors", "memory", "op", "for"], rows, key_column=1)


def _deaths(run: Document) -> Table:
    rows = [
        (death["task"], str(death["incarnation"]), duration(death["age"]), phrases.process(death), death["error"] or "")
        for death in run["deaths"]
    ]
    notice = f"Only the latest {len(rows)} deaths are listed." if len(rows) >= limits.KEPT_DEATHS else ""
    return Table("Recent deaths", ["task", "incarnation", "ago", "process", "reason"], rows, notice)


def _events(run: Document) -> Table:
    rows = [(duration(entry["age"]), phrases.event(entry)) for entry in reversed(run["events"])]
    notice = _truncation_notice(run, "events")
    if notice:
        notice += " The command 'eagerly events' shows the history."
    return Table("Recent events", ["ago", "event"], rows, notice, key_column=1)


def _truncation_notice(run: Document, name: str) -> str:
    """Return a sentence that says how many items of `run[name]` are shown, or the empty string if all are."""
    shown_count = len(run[name])
    omitted_count = run["omitted"].get(name, 0)
    return f"Showing {shown_count:,} of {shown_count + omitted_count:,} {name}." if omitted_count else ""
