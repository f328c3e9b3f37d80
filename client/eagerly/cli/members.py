"""The `eagerly preempt` and `eagerly stack` commands, which act on the tasks that have registered in a run.

A *run* is one namespace in the coordinator, and the tasks that have registered in it are its *members*.
"""

from typing import Annotated

import typer

from eagerly.cli import options
from eagerly_coordination.agent import requests
from eagerly_coordination.agent.connection import Connection
from eagerly_coordination.machine.stacks import describe_process
from eagerly_core.cluster.names import canonical_task
from eagerly_core.text import printable


@options.with_connection
def preempt(
    connection: Connection,
    task: Annotated[str | None, typer.Argument(help="The live task whose machine is being taken away.")] = None,
) -> None:
    """Give a preemption notice, so that all members of a run stop at one step."""
    connection.ask(requests.preempt("" if task is None else canonical_task(task)))
    print(f"The run {connection.hello.run!r} has the notice. `eagerly status` shows the step at which it stops.")


@options.with_connection
def stack(
    connection: Connection,
    task: Annotated[str, typer.Argument(help="A member or a worker, such as /job:worker/task:0.")],
    timeout: Annotated[float, typer.Option(metavar="S", help="How long to wait for the task's answer.")] = 5,
) -> None:
    """Show the Python stacks of all threads of a task's process."""
    member, text = connection.ask(requests.get_stacks(canonical_task(task), timeout))
    for line in [describe_process(member), "", *text.split("\n")]:
        print(printable(line))
