"""The `eagerly runs` commands, which list and remove a coordinator's runs.

A run is a namespace with its own keys, barriers and members. An agent is a client of the coordinator, and a member is
an agent that has registered as a task.
"""

import json
from typing import Annotated

import typer

from eagerly.cli import options, output
from eagerly_coordination.agent import requests
from eagerly_coordination.agent.connection import Connection
from eagerly_core.text import duration

app = typer.Typer(no_args_is_help=True, help="List and remove runs.")


@app.command()
@options.with_admin_connection
def ls(connection: Connection, as_json: options.Json = False) -> None:
    """List the runs that have any state on the coordinator."""
    runs = connection.ask(requests.list_runs())
    # The seconds for which each run has had no agent, or None if it has one now.
    idle = [run.idle if run.HasField("idle") else None for run in runs]
    if as_json:
        fields = [{"name": run.name, "keys": run.keys, "members": run.members, "alive": run.alive} for run in runs]
        print(json.dumps([{**run_fields, "idle": seconds} for run_fields, seconds in zip(fields, idle, strict=True)]))
        return
    rows = [
        (
            run.name,
            run.keys,
            run.members,
            run.alive,
            "in use" if seconds is None else duration(seconds),
        )
        for run, seconds in zip(runs, idle, strict=True)
    ]
    output.show(output.table(title=None, headings=["run", "keys", "members", "alive", "idle"], rows=rows))


@app.command()
@options.with_admin_connection
def rm(
    connection: Connection,
    name: str,
    force: Annotated[bool, typer.Option("--force", help="Evict the agents that are using the run.")] = False,
) -> None:
    """Remove a run, with its keys, queues, members, barriers and history."""
    connection.ask(requests.remove_run(name, force))
    print(f"Removed the run {name!r}.")
