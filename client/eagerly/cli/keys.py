"""The `eagerly kv` commands, which read and write a coordinator's keys.

Each command acts on the keys of one run, which is the namespace in the coordinator that --run selects.
"""

import os
import sys
from typing import Annotated

import typer

from eagerly.cli import options
from eagerly_coordination.agent import requests
from eagerly_coordination.agent.connection import Connection
from eagerly_coordination.agent.results import read_event
from eagerly_coordination.agent.watches import Watch
from eagerly_coordination.limits import MAX_VALUE_BYTES
from eagerly_core.errors import NotFoundError
from eagerly_core.text import printable

app = typer.Typer(no_args_is_help=True, help="Insert, read, list, delete and watch keys.")

Directory = Annotated[str, typer.Argument(help="A key prefix that ends at a slash. Default: all keys.")]


@app.command()
@options.with_connection
def put(
    connection: Connection,
    key: str,
    value: Annotated[str, typer.Argument(help="The value, or - to read it from standard input.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the key if it exists.")] = False,
    ttl: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Delete the key once nobody has written it for this long.")
    ] = None,
) -> None:
    """Insert a key."""
    # One byte more than the limit is read, so that a value that is too large is refused instead of truncated.
    data = sys.stdin.buffer.read(MAX_VALUE_BYTES + 1) if value == "-" else os.fsencode(value)
    connection.ask(requests.insert(key, data, overwrite, ephemeral=False, ttl=ttl))


@app.command()
@options.with_connection
def get(
    connection: Connection,
    key: str,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Wait this long for the key to exist.")
    ] = None,
) -> None:
    """Print a key's value, byte for byte."""
    value = connection.ask(requests.try_get(key)) if timeout is None else connection.ask(requests.get(key, timeout))
    if value is None:
        raise NotFoundError(
            f"There is no key {key!r} in the run {connection.hello.run!r}. To wait for it, give --timeout."
        )
    if sys.stdout.isatty():
        print("\n".join(map(printable, value.removesuffix(b"\n").split(b"\n"))))
    else:
        sys.stdout.buffer.write(value)


@app.command()
@options.with_connection
def ls(
    connection: Connection,
    directory: Directory = "",
    limit: Annotated[int | None, typer.Option(metavar="COUNT", help="List at most this many keys.")] = None,
    after: Annotated[
        str | None, typer.Option(metavar="KEY", help="Start after this key, such as the last one of the previous page.")
    ] = None,
) -> None:
    """List the keys below a directory, in order. Each line has a key, a tab and the value."""
    for key, value in connection.ask(requests.list_keys(directory, limit, after)).items():
        print(f"{printable(key)}\t{printable(value)}")


@app.command()
@options.with_connection
def rm(connection: Connection, key: str) -> None:
    """Delete a key and all keys below it."""
    count = connection.ask(requests.delete(key))
    print(f"Deleted {count:,} key{'s' * (count != 1)}.")


@app.command()
@options.with_connection
def watch(connection: Connection, directory: Directory = "") -> None:
    """Print the keys below a directory, and then every change."""
    for event in Watch(connection, requests.watch_keys(directory), read_event, timeout=None):
        change = (
            f"rm\t{printable(event.key)}"
            if event.value is None
            else f"put\t{printable(event.key)}\t{printable(event.value)}"
        )
        print(f"{event.revision}\t{change}", flush=True)
