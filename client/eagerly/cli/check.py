"""The `eagerly check` command, which validates a cluster file."""

from pathlib import Path
from typing import Annotated

import typer

from eagerly_core import environment
from eagerly_core.cluster.server_def import ServerDef, own_task
from eagerly_core.cluster.spec import addresses, require_known_ports
from eagerly_core.text import printable


def check(
    file: Annotated[Path, typer.Argument(help="A ServerDef as text, JSON or binary, or a TF_CONFIG file.")],
    coordinator: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="The cluster's coordinator. If it has one, other tasks may have port 0."),
    ] = None,
) -> None:
    """Validate a ServerDef or TF_CONFIG file and print its tasks, without opening a socket."""
    server_def = ServerDef.from_file(file)
    task = own_task(server_def)
    if environment.coordinator(coordinator) is None:  # Only a coordinator can tell tasks the ports that others chose.
        require_known_ports(server_def.cluster, task)
    print(printable(f"{file} is valid, and describes {task or 'a client'}."))
    for listed_task, address in addresses(server_def.cluster).items():
        print(printable(f"{'*' if listed_task == task else ' '} {listed_task}  {address}"))
