"""`eagerly status`. The tables are drawn from the same document that --json prints."""

import json
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from eagerly.cli import options
from eagerly.cli.output import duration, printable, show, table
from eagerly_coordination.agent import requests
from eagerly_coordination.agent.connection import Connection
from eagerly_coordination.agent.results import state_of
from eagerly_core.cluster.names import describe_missing, fold_tasks
from eagerly_core.error_wire import decode_missing
from eagerly_protos.coordination_pb2 import Member, RunStatus

REFRESH_S = 1.0
MAX_MEMBER_ROWS = 100

Document = dict[str, Any]


@options.with_connection
def status(
    connection: Connection,
    as_json: options.Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Print it again every second.")] = False,
) -> None:
    """Show a run's members, its recent deaths, and who is waiting for what."""
    while True:
        document = _document(connection.ask(requests.status()))
        if as_json:
            print(json.dumps(document), flush=True)
        else:
            if watch and sys.stdout.isatty():
                print("\x1b[H\x1b[J", end="")
            show(*_tables(document))
        if not watch:
            return
        time.sleep(REFRESH_S)


def _document(run: RunStatus) -> Document:
    def member(it: Member) -> Document:
        details = {name: getattr(it, name) or None for name in ("incarnation", "address", "version", "error")}
        return {"task": it.task, "state": state_of(it), **details, "age": run.now - it.since}

    def wait(it: RunStatus.Wait) -> Document:
        return {"name": it.name, "waiters": list(it.waiters), "waited": it.waited}

    return {
        "run": run.run,
        "version": run.version,
        "recoverable": not run.strict,
        "error": run.error or None,
        "keys": run.keys,
        "members": list(map(member, run.members)),
        "unregistered": list(decode_missing(run.unregistered)),
        "deaths": list(map(member, run.deaths)),
        "barriers": [{**wait(it), "missing": decode_missing(it.missing)} for it in run.barriers],
        "gets": list(map(wait, run.gets)),
        "locks": [
            {"name": it.name, "holder": it.holder, "fence": it.fence, "waiters": list(it.waiters)} for it in run.locks
        ],
    }


def _tables(run: Document) -> Iterator[object]:
    alive = sum(it["state"] == "alive" for it in run["members"])
    yield printable(
        f"Run {run['run']!r} on eagerly {run['version']}: {alive:,} of {len(run['members']):,} members alive, "
        f"{run['keys']:,} keys"
    )
    if run["error"]:
        yield printable(run["error"])
    if run["unregistered"]:
        yield printable(f"Never registered: {fold_tasks(run['unregistered'])}")
    sections = {
        "Members": (
            ["task", "state", "for", "incarnation", "address", "version"],
            _member_rows(run["members"]),
        ),
        "Recent deaths": (
            ["task", "incarnation", "ago", "reason"],
            [(it["task"], it["incarnation"], duration(it["age"]), it["error"]) for it in run["deaths"]],
        ),
        "Open barriers": (
            ["name", "for", "waiting", "missing"],
            [(it["name"], duration(it["waited"]), _who(it), describe_missing(it["missing"])) for it in run["barriers"]],
        ),
        "Blocked gets": (
            ["key", "for", "waiting"],
            [(it["name"], duration(it["waited"]), _who(it)) for it in run["gets"]],
        ),
        "Locks": (
            ["name", "holder", "fence", "waiting"],
            [(it["name"], it["holder"], it["fence"], _who(it)) for it in run["locks"]],
        ),
    }
    for title, (headings, rows) in sections.items():
        if rows:
            yield ""
            yield table(title, headings, rows)


def _member_rows(members: list[Document]) -> list[tuple[Any, ...]]:
    """One for each member or, in a large run, one for each state and version."""
    if len(members) <= MAX_MEMBER_ROWS:
        return [
            (
                it["task"],
                it["state"],
                duration(it["age"]),
                it["incarnation"],
                it["address"] or "",
                it["version"],
            )
            for it in members
        ]
    groups: dict[tuple[str, str], list[str]] = {}
    for it in members:
        groups.setdefault((it["state"], it["version"]), []).append(it["task"])
    return [(fold_tasks(tasks), state, "", "", "", version) for (state, version), tasks in groups.items()]


def _who(wait: Document) -> str:
    tasks = [name for name in wait["waiters"] if name.startswith("/")]
    others = [name for name in wait["waiters"] if not name.startswith("/")]
    return ", ".join(filter(None, [fold_tasks(tasks), *others]))
