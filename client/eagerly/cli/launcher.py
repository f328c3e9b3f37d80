"""The `eagerly run` command, which starts one process for each task of a job.

This module reads the flags, and has the launcher for independent tasks on one machine. A job that spans machines or
restarts as a whole is run by `processes/node_launcher.py` instead.

The tasks share a new run, which is a namespace in the coordinator. A task that registers there is a member of the run.

The launcher waits until all tasks have ended, one has failed with no restarts left, or a stop signal has arrived. After
a failure, the other tasks get `FAILURE_GRACE_S` to end by themselves, then SIGTERM, and after --stop-timeout SIGKILL. A
stop signal is forwarded to the tasks, and SIGKILL follows after --stop-timeout or at a second signal.
"""

import contextlib
import enum
import re
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from eagerly.cli import options
from eagerly.processes import forwarding
from eagerly.processes.children import Child, describe_exit
from eagerly.processes.supervisor import Supervisor
from eagerly_core import environment, errors
from eagerly_core.cluster.addresses import Address

if TYPE_CHECKING:
    from eagerly.processes.job_state import Rules
    from eagerly.processes.launch import LaunchResources
    from eagerly.processes.node_launcher import NodeOptions

FAILURE_GRACE_S = 3.0
DEFAULT_JOB_RESTARTS = 3


class Restart(enum.StrEnum):
    """The values of --restart."""

    ONE = "one"
    ALL = "all"


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")],
    count: Annotated[int | None, typer.Option("-n", metavar="N", help="Short for --job worker=N.")] = None,
    job: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N", help="A job and its number of tasks on this machine. Can be repeated."),
    ] = None,
    nnodes: Annotated[
        str | None,
        typer.Option(metavar="N|MIN:MAX", help="How many machines run this command. A range makes the job elastic."),
    ] = None,
    run_name: Annotated[
        str | None,
        typer.Option(
            "--run",
            metavar="NAME",
            help=f"The run in which the machines meet. Default with --nnodes: ${environment.RUN}.",
        ),
    ] = None,
    restart: Annotated[
        Restart | None,
        typer.Option(
            help="What to restart when a task fails. Use 'all' if the tasks use collectives, as in torch DDP or JAX, "
            "and 'one' if they are independent. Default: 'all' with --nnodes, and otherwise 'one'."
        ),
    ] = None,
    max_restarts: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help=f"How many times to restart each task (default 0), or with --restart all, the job (default "
            f"{DEFAULT_JOB_RESTARTS}).",
        ),
    ] = None,
    preload: Annotated[
        str | None,
        typer.Option(metavar="MODULE,...", help="Import these modules in standby processes, to restart sooner."),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(metavar="HOST", help="This machine's address. Default: the one that reaches the coordinator."),
    ] = None,
    join_timeout: Annotated[
        float, typer.Option(metavar="S", help="How long to wait for missing machines or the coordinator.")
    ] = 600,
    stop_timeout: Annotated[float, typer.Option(metavar="S", help="The time between SIGTERM and SIGKILL.")] = 10,
    coordinator: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="The coordinator to use. Default: start a new one.")
    ] = None,
    token_file: options.TokenFile = None,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
) -> None:
    """Run a command once for each task, in a new run, and prefix each line of output with its task.

    For a job on several machines, run this on each of them with the same --nnodes, --run and --coordinator.

    If a task fails and no restarts are left, the other tasks are stopped, and this command exits with the status of
    that failure.
    """
    # These imports load the coordinator, which would slow the start of every other command.
    from eagerly.processes.job_state import Rules
    from eagerly.processes.launch import LaunchResources
    from eagerly.processes.node_launcher import NodeOptions
    from eagerly.processes.standby import standby_command

    jobs = options.job_sizes([*(job or []), *([] if count is None else [f"worker={count}"])])
    if not jobs:
        raise errors.InvalidArgumentError("Say how many tasks to start, as in `eagerly run -n 2 -- python train.py`.")
    restarts_all = restart == Restart.ALL if restart else nnodes is not None
    if max_restarts is None:
        max_restarts = DEFAULT_JOB_RESTARTS if restarts_all else 0
    if max_restarts < 0:
        raise errors.InvalidArgumentError(f"max_restarts is {max_restarts}. Give a whole number, from 0.")
    if not (join_timeout > 0 and stop_timeout >= 0):
        raise errors.InvalidArgumentError("--join-timeout must be more than 0 seconds, and --stop-timeout at least 0.")
    if preload is not None and not restarts_all:
        raise errors.InvalidArgumentError("--preload needs --restart all.")
    address, security = environment.coordinator(coordinator), options.security(token_file, tls_ca, tls_cert, tls_key)

    if nnodes is None and not (restarts_all or run_name or advertise or security["tls"]):
        with contextlib.closing(LaunchResources(jobs, address, security["token"])) as resources:
            forwarding.print_notice(f"run {resources.agent.run}, coordinator at {resources.address}")
            raise typer.Exit(_Launcher(resources, command, max_restarts, stop_timeout).run())

    rules = Rules(*_node_range("1" if nnodes is None else nnodes), "all" if restarts_all else "one", max_restarts)
    standby = None if preload is None else standby_command(command, preload.split(","))
    node = NodeOptions(command, standby, jobs, _advertised_host(advertise), join_timeout, stop_timeout)
    name = run_name if nnodes is None else environment.run(run_name, default="")
    raise typer.Exit(_run_as_node(address, name, security, rules, node))


def _node_range(flag: str) -> tuple[int, int]:
    """Parse --nnodes into the least and the greatest number of nodes."""
    from eagerly.processes.job_state import MAX_NODES

    match = re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", flag)
    least, most = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= least <= most <= MAX_NODES:
        raise errors.InvalidArgumentError(
            f"--nnodes is {flag!r}. Give a number from 1 to {MAX_NODES:,}, or a range such as 2:4."
        )
    return least, most


def _advertised_host(flag: str | None) -> str | None:
    """Validate --advertise, and return its host without any brackets."""
    if flag is None:
        return None
    with contextlib.suppress(errors.InvalidArgumentError):
        address = Address.parse(str(Address(flag.strip("[]"), port=0)))
        if not address.is_wildcard:
            return address.host
    raise errors.InvalidArgumentError(f"--advertise is {flag!r}. Give this machine's name or address, without a port.")


def _run_as_node(
    address: str | None, name: str | None, security: options.Security, rules: "Rules", node: "NodeOptions"
) -> int:
    """Run this machine's share of a job and return the exit status. Without `address`, start a private coordinator."""
    from eagerly.processes.launch import tasks_by_rank
    from eagerly.processes.node_launcher import NodeLauncher
    from eagerly.processes.rendezvous import Meeting
    from eagerly_coordination.coordinator import Coordinator

    # A node that joins and then fails disturbs the whole job, so everything that can be checked is checked first.
    tasks_by_rank(node.jobs)
    if shutil.which(node.command[0]) is None:
        raise errors.InvalidArgumentError(f"Cannot run {node.command[0]!r}: there is no such executable file.")
    if rules.max_nodes > 1 and not (address and name):
        raise errors.InvalidArgumentError(
            "The machines need a place to meet. Start `eagerly coordinator`, and pass the same --coordinator ADDRESS "
            "and --run NAME on each machine."
        )
    if security["tls"] and not address:
        raise errors.InvalidArgumentError("The TLS flags are for reaching a coordinator. Pass --coordinator too.")
    with contextlib.ExitStack() as stack:
        token = security["token"]
        if address is None:
            token = token or secrets.token_urlsafe(24)
            address = stack.enter_context(Coordinator(token=token)).address
        name = name or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        forwarding.print_notice(f"run {name}, coordinator at {address}, {rules}")
        return NodeLauncher(Meeting(address, name, token, security["tls"]), rules, node).run()


class _Launcher:
    """Supervises tasks on one machine, each of which is restarted by itself.

    The main thread calls `run` and the signal handler. One background thread writes `_departed_at`.
    """

    def __init__(
        self, resources: "LaunchResources", command: list[str], max_restarts: int, stop_timeout_s: float
    ) -> None:
        self._resources = resources
        self._command = command
        self._stop_timeout_s = stop_timeout_s
        self._supervisor = Supervisor(self._spawn, max_restarts)
        self._departed_at: dict[str, float] = {}
        self._stop_signals: list[int] = []  # The stop signals that the launcher has received so far.

    def run(self) -> int:
        """Start all tasks, wait until they have ended, and return the launcher's exit status."""
        supervisor = self._supervisor
        forwarding.handle_forwarded_signals(self._forward_signal)
        threading.Thread(target=self._record_departures, daemon=True).start()
        try:
            for task in self._resources.tasks:
                if not self._stop_signals:
                    supervisor.start(task)
            supervisor.wait(
                lambda: not supervisor.running or self._failed_children() or self._stop_signals, float("inf")
            )
            supervisor.disable_restarts()
            grace_s = self._stop_timeout_s if self._stop_signals else FAILURE_GRACE_S
            supervisor.wait(lambda: not supervisor.running or len(self._stop_signals) > 1, grace_s)
            failed = self._failed_children()
        finally:
            supervisor.stop(grace_s=0 if self._stop_signals else self._stop_timeout_s)
        # Tasks that the launcher itself has just stopped count as failed only if none had failed before.
        if not (failed := failed or self._failed_children()):
            return 0
        # A failing task reports its error to the coordinator before it exits, so its peers can fail and exit
        # sooner than it does. The time of its departure from the run therefore counts, if that is earlier.
        first = min(failed, key=lambda task: min(self._departed_at.get(task, float("inf")), failed[task].ended_at))
        code = failed[first].exit_code or 0
        forwarding.print_notice(f"{first} {describe_exit(code)}")
        return forwarding.shell_status(code)

    def _failed_children(self) -> dict[str, Child]:
        """Return the process of each task that ended with a nonzero status and was not restarted."""
        children, running = self._supervisor.children, self._supervisor.running
        return {task: child for task, child in list(children.items()) if task not in running and child.exit_code}

    def _spawn(self, task: str, on_exit: Callable[[Child], None]) -> Child:
        task_count = len(self._resources.tasks)
        if previous := self._supervisor.children.get(task):
            forwarding.print_restart(task, previous.exit_code, has_peers=task_count > 1)
        env = {**forwarding.inherited_environment(task_count), **self._resources.environment(task)}
        return forwarding.start_task(task, self._command, env, on_exit)

    def _forward_signal(self, signal_number: int, _: object) -> None:
        if signal_number in forwarding.STOP_SIGNALS:
            self._supervisor.disable_restarts()
            self._stop_signals.append(signal_number)
        self._supervisor.signal_all(signal_number)

    def _record_departures(self) -> None:
        """Record when each task stopped being a live member of the run, to find out later which failed first."""
        with contextlib.suppress(errors.EagerlyError):
            for member in self._resources.agent.watch_members():
                if member.state == "alive":
                    self._departed_at.pop(member.task, None)
                else:
                    self._departed_at[member.task] = time.monotonic()
