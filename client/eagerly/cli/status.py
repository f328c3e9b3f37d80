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
from eagerly_coordination.monitoring import findings, report, tables, torchrun
from eagerly_coordination.monitoring.text import Name, for_terminal
from eagerly_core import errors
from eagerly_core.text import printable
from eagerly_protos.coordination_pb2 import RunHistory

REFRESH_S = 1.0


@options.with_connection
def status(
    connection: Connection,
    as_json: options.Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh the status every second.")] = False,
) -> None:
    """Show what a run is waiting for, and its failures, members, locks, queues and workers."""
    while True:
        document = _read_document(connection)
        if as_json:
            print(json.dumps(document), flush=True)
        else:
            if watch and sys.stdout.isatty():
                print("\x1b[H\x1b[J", end="")  # Clear the screen.
            show(*_tables(document), *_describe_launched_job(connection))
        if not watch:
            return
        time.sleep(REFRESH_S)


def _read_document(connection: Connection) -> report.Document:
    """Ask the coordinator and the run's workers for everything that the status shows."""
    try:
        history = connection.ask(requests.history())
    except errors.UnimplementedError:  # An older coordinator keeps no history.
        history = RunHistory()
    torchrun_keys = connection.ask(requests.list_keys(torchrun.DIRECTORY))
    document = report.document(connection.ask(requests.status()), history, torchrun_keys)
    document["workers"] = report.workers(report.live_workers(document), connection.credentials)
    return document


def _describe_launched_job(connection: Connection) -> list[str]:
    """Return a line about the job whose launchers meet in this run, unless there is none or its format is unknown."""
    with contextlib.suppress(errors.FailedPreconditionError):
        if stored := connection.ask(requests.try_get(job_state.STATE_KEY)):
            return [printable(job_state.decode_state(stored).describe())]
    return []


def _tables(document: report.Document) -> Iterator[object]:
    from rich.text import Text

    yield for_terminal(
        ("Run ", Name(document["run"]), f" on eagerly {document['version']}: ", findings.headline(document))
    )
    for finding in findings.findings(document):
        # Further lines are indented, so that the text of an error cannot pass for a finding.
        yield for_terminal(finding.text).replace("\n", "\n    ")
    for content in tables.tables(document):
        yield ""
        yield table(
            content.title, content.headings, [[Text(for_terminal(cell)) for cell in row] for row in content.rows]
        )
        if content.notice:
            yield content.notice
