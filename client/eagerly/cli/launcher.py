"""The `eagerly run` command, which starts one process for each task of a job on this machine.

The tasks share a new run, which is a namespace in the coordinator. A task that registers there is a member of the run.

The launcher waits until all tasks have ended, one has failed with no restarts left, or a stop signal has arrived. After
a failure, the other tasks get `FAILURE_GRACE_S` to end by themselves, then SIGTERM, and `SIGTERM_GRACE_S` later
SIGKILL. A stop signal is forwarded to the tasks, and SIGKILL follows after `SIGTERM_GRACE_S` or at a second signal.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from eagerly.cli import options
from eagerly.processes.children import Child, describe_exit
from eagerly.processes.supervisor import Supervisor
from eagerly_core import environment, errors

if TYPE_CHECKING:
    from eagerly.processes.launch import LaunchResources

FAILURE_GRACE_S = 3.0
SIGTERM_GRACE_S = 10.0

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED_SIGNALS = (*_STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")],
    count: Annotated[int | None, typer.Option("-n", metavar="N", help="Short for --job worker=N.")] = None,
    job: Annotated[
        list[str] | None, typer.Option(metavar="NAME=N", help="A job and its number of tasks. Can be repeated.")
    ] = None,
    max_restarts: Annotated[int, typer.Option(metavar="N", help="How many times to restart each task that fails.")] = 0,
    coordinator: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="The coordinator to use. Default: start a new one.")
    ] = None,
    token_file: options.TokenFile = None,
) -> None:
    """Run a command once for each task, in a new run, and prefix each line of output with its task.

    If a task fails, the other tasks are stopped, and this command exits with the status of the first failure.
    """
    # The import loads the coordinator, which would slow the start of every other command.
    from eagerly.processes.launch import LaunchResources

    jobs = options.job_sizes([*(job or []), *([] if count is None else [f"worker={count}"])])
    if not jobs:
        raise errors.InvalidArgumentError("Say how many tasks to start, as in `eagerly run -n 2 -- python train.py`.")
    with contextlib.closing(
        LaunchResources(jobs, environment.coordinator(coordinator), options.read_token(token_file))
    ) as resources:
        _print_notice(f"run {resources.agent.run}, coordinator at {resources.address}")
        raise typer.Exit(_Launcher(resources, command, max_restarts).run())


class _Launcher:
    """Supervises the processes of one `eagerly run`.

    The main thread calls `run` and the signal handler. One background thread writes `_departed_at`.
    """

    def __init__(self, resources: "LaunchResources", command: list[str], max_restarts: int) -> None:
        self._resources = resources
        self._command = command
        self._supervisor = Supervisor(self._spawn, max_restarts)
        self._departed_at: dict[str, float] = {}
        self._stop_signals: list[int] = []  # The stop signals that the launcher has received so far.

    def run(self) -> int:
        """Start all tasks, wait until they have ended, and return the launcher's exit status."""
        supervisor = self._supervisor
        for signal_number in _FORWARDED_SIGNALS:
            # An ignored signal stays ignored, as under nohup.
            if signal.getsignal(signal_number) is not signal.SIG_IGN:
                signal.signal(signal_number, self._forward_signal)
        threading.Thread(target=self._record_departures, daemon=True).start()
        try:
            for task in self._resources.tasks:
                if not self._stop_signals:
                    supervisor.start(task)
            supervisor.wait(
                lambda: not supervisor.running or self._failed_children() or self._stop_signals, float("inf")
            )
            supervisor.disable_restarts()
            grace_s = SIGTERM_GRACE_S if self._stop_signals else FAILURE_GRACE_S
            supervisor.wait(lambda: not supervisor.running or len(self._stop_signals) > 1, grace_s)
            failed = self._failed_children()
        finally:
            supervisor.stop(grace_s=0 if self._stop_signals else SIGTERM_GRACE_S)
        # Tasks that the launcher itself has just stopped count as failed only if none had failed before.
        if not (failed := failed or self._failed_children()):
            return 0
        # A failing task reports its error to the coordinator before it exits, so its peers can fail and exit
        # sooner than it does. The time of its departure from the run therefore counts, if that is earlier.
        first = min(failed, key=lambda task: min(self._departed_at.get(task, float("inf")), failed[task].ended_at))
        code = failed[first].exit_code or 0
        _print_notice(f"{first} {describe_exit(code)}")
        return code if code > 0 else 128 - code  # As in a shell, death by signal N gives 128 + N.

    def _failed_children(self) -> dict[str, Child]:
        """Return the process of each task that ended with a nonzero status and was not restarted."""
        children, running = self._supervisor.children, self._supervisor.running
        return {task: child for task, child in list(children.items()) if task not in running and child.exit_code}

    def _spawn(self, task: str, on_exit: Callable[[Child], None]) -> Child:
        from eagerly.processes.launch import thread_limit_environment

        if previous := self._supervisor.children.get(task):
            _print_notice(f"{task} {describe_exit(previous.exit_code)}, and is started again")
        defaults = {"PYTHONUNBUFFERED": "1", **thread_limit_environment(len(self._resources.tasks))}
        env = {**defaults, **os.environ, **self._resources.environment(task)}
        try:
            return Child(self._command, env, lambda line: _print_output(f"[{task}] {line}"), on_exit)
        except OSError as error:
            raise errors.InvalidArgumentError(f"Cannot run {self._command[0]!r}: {error.strerror}.") from None

    def _forward_signal(self, signal_number: int, _: object) -> None:
        if signal_number in _STOP_SIGNALS:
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


def _print_output(line: str) -> None:
    sys.stdout.buffer.write(line.encode())
    sys.stdout.buffer.flush()


def _print_notice(message: str) -> None:
    """Print one of the launcher's own messages to standard error."""
    print(f"eagerly: {message}", file=sys.stderr, flush=True)
