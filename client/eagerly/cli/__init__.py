"""The `eagerly` command, built with Typer. The docstring of each command's function is its --help text."""

import sys
from typing import Annotated

import typer

from eagerly.cli import backup, check, events, keys, launcher, members, runs, servers, status
from eagerly_core import VERSION, compiled
from eagerly_core.errors import EagerlyError
from eagerly_core.text import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(servers.coordinator)
app.command()(servers.worker)
app.command()(servers.cluster)
app.command(context_settings={"allow_interspersed_args": False})(launcher.run)
app.add_typer(keys.app, name="kv")
app.add_typer(runs.app, name="runs")
app.command()(status.status)
app.command()(events.events)
app.command()(backup.backup)
app.command()(members.stack)
app.command()(members.preempt)
app.command()(check.check)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"eagerly {VERSION} ({compiled.describe()})")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Start coordinators and workers, launch multi-process jobs, and inspect keys and runs."""


def main() -> None:
    """Run the command line. An eagerly error is printed without a traceback, and the exit status is 1."""
    try:
        app(prog_name="eagerly")
    except EagerlyError as error:
        sys.exit("error: " + "\n".join(map(printable, str(error).split("\n"))))
