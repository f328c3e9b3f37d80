"""The `eagerly status` command. Its tables are drawn from the same document that --json prints.

It describes one run, which is a namespace in the coordinator, and the run's members, which are its registered tasks.
"""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from eagerly.cli import options
from eagerly.cli.output import show, table
from eagerly.processes import job_state
from eagerly_coordination.agent import requests
from eagerly_coordination.agent.connection import Connection
from eagerly_coordination.monitoring import report, torchrun
from eagerly_core import errors
from eagerly_core.text import printable

REFRESH_S = 1.0


@options.with_connection
def status(
    connection: Connection,
    as_json: options.Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh the status every second.")] = False,
) -> None:
    """Show a run's members, recent deaths, workers' memory and activity, and pending waits."""
    while True:
        torchrun_keys = connection.ask(requests.list_keys(torchrun.DIRECTORY))
        document = report.document(connection.ask(requests.status()), torchrun_keys)
        document["workers"] = report.workers(document["members"], connection.credentials)
        if as_json:
            print(json.dumps(document), flush=True)
        else:
            if watch and sys.stdout.isatty():
                print("\x1b[H\x1b[J", end="")  # Clear the screen.
            show(*_tables(document), *_describe_launched_job(connection))
        if not watch:
            return
        time.sleep(REFRESH_S)


def _describe_launched_job(connection: Connection) -> list[str]:
    """Return a line about the job whose launchers meet in this run, unless there is none or its format is unknown."""
    with contextlib.suppress(errors.FailedPreconditionError):
        if stored := connection.ask(requests.try_get(job_state.STATE_KEY)):
            return [printable(job_state.decode_state(stored).describe())]
    return []


def _tables(document: report.Document) -> Iterator[object]:
    yield from map(printable, report.headlines(document))
    for title, headings, rows in report.sections(document):
        yield ""
        yield table(title, headings, rows)
