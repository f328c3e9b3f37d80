"""The `eagerly events` command, which shows the history of a run (a namespace in the coordinator)."""

import json
from typing import Any

from eagerly.cli import options, output
from eagerly_coordination import limits
from eagerly_coordination.agent import requests
from eagerly_coordination.agent.connection import Connection
from eagerly_coordination.monitoring.report import kind_of
from eagerly_core.text import printable, timestamp
from eagerly_protos.coordination_pb2 import HistoryEntry, RunHistory


@options.with_connection
def events(connection: Connection, as_json: options.Json = False) -> None:
    """Show a run's history, with times.

    It lists the members that joined, left, reported an error or stopped responding, and any failed barriers, preemption
    notices and restores from a backup. The incarnation tells the successive processes of one task apart.
    """
    run = connection.hello.run
    history = connection.ask(requests.history())
    if as_json:
        document = {
            "run": run,
            "events": [_as_json(entry) for entry in history.entries],
            "dropped": history.dropped,
            "first_failure": _as_json(history.first_failure) if history.HasField("first_failure") else None,
        }
        print(json.dumps(document))
    elif history.entries:
        headings = ["time", "event", "task", "incarnation", "host", "detail"]
        rows = [_row(entry, history) for entry in history.entries]
        output.show(output.table(title=None, headings=headings, rows=rows), *_notes(history))
    else:
        print(printable(f"The run {run!r} has no events. `eagerly runs ls` lists the runs, and --run selects one."))


def _as_json(entry: HistoryEntry) -> dict[str, Any]:
    details = {name: getattr(entry, name) or None for name in ("task", "incarnation", "host", "detail")}
    return {"number": entry.number, "time": entry.time, "kind": kind_of(entry), **details}


def _row(entry: HistoryEntry, history: RunHistory) -> list[object]:
    event = kind_of(entry).replace("_", " ") + (" (first failure)" if entry == history.first_failure else "")
    detail = " ".join(line.strip() for line in entry.detail.splitlines())  # One line for each entry suits grep.
    return [timestamp(entry.time), event, entry.task, entry.incarnation or "", entry.host, detail]


def _notes(history: RunHistory) -> list[str]:
    if not history.dropped:
        return []
    limit = f"{limits.KEPT_HISTORY_ENTRIES:,}"
    return [
        f"Older events dropped: {history.dropped:,}. A run keeps its first failure, its last {limit} joins and leaves, "
        f"and its last {limit} other events."
    ]
