"""The `eagerly backup` command, which copies a running coordinator's state into a file.

The coordinator keeps serving meanwhile. It sends its stored records in *parts*, and also sends every change that it
makes during the backup. Applied in order, the parts therefore give its exact state at one moment near the end of the
backup. `eagerly_coordination/storage/copying.py` has the details.
"""

import itertools
import os
import shlex
from collections.abc import Iterator
from typing import Annotated

import typer

from eagerly.cli import options
from eagerly_coordination.agent import requests
from eagerly_coordination.agent.connection import Connection
from eagerly_core import VERSION
from eagerly_core.errors import FailedPreconditionError
from eagerly_core.text import printable
from eagerly_protos.state_pb2 import Commit


@options.with_admin_connection
def backup(
    connection: Connection,
    file: Annotated[str, typer.Argument(help="The file to create, on this machine.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
) -> None:
    """Save a consistent copy of the coordinator's whole state, without stopping it.

    To restore it, start a coordinator with --state FILE.
    """
    # These imports load SQLite and rich, which would slow the start of every other command.
    from rich.filesize import decimal

    from eagerly_coordination.storage.backup_file import write_backup

    path = os.path.expanduser(file)
    size_bytes = write_backup(path, read_parts(connection), overwrite)
    print(printable(f"Wrote {decimal(size_bytes)}. To restore it: eagerly coordinator --state {shlex.quote(path)}"))


def read_parts(connection: Connection) -> Iterator[Commit]:
    """Start a backup, and yield its parts in order. Each is a `Commit`, a batch of records to write or delete."""
    from eagerly_coordination.storage import FORMAT_VERSION

    for number in itertools.count():
        part = connection.ask(requests.backup_part(number))
        # Records of an older format are valid in the current one, so the file can always carry the current version.
        if part.format_version > FORMAT_VERSION:
            raise FailedPreconditionError(
                f"The coordinator's state has format version {part.format_version}, and eagerly {VERSION} writes "
                f"version {FORMAT_VERSION}. Upgrade eagerly on this machine."
            )
        yield Commit.FromString(part.commit)
        if part.is_last:
            return
