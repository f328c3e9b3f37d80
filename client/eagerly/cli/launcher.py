"""`eagerly run`."""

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
    from eagerly.processes.launch import Launch

AFTERMATH_S = 3.0
TERMINATION_S = 10.0

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    count: Annotated[int | None, typer.Option("-n", metavar="N", help="Short for --job worker=N.")] = None,
    job: Annotated[list[str] | None, typer.Option(metavar="NAME=N", help="A job and its size.")] = None,
    max_restarts: Annotated[int, typer.Option(metavar="N", help="How often a task that fails is started again.")] = 0,
    coordinator: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Default: one of its own.")] = None,
    token_file: options.TokenFile = None,
) -> None:
    """Run a command once for each task, in a fresh run, with labelled output.

    The first task to fail ends the others, and its exit status is this command's.
    """
    from eagerly.processes.launch import Launch

    jobs = options.job_sizes([*(job or []), *([] if count is None else [f"worker={count}"])])
    if not jobs:
        raise errors.InvalidArgumentError("Say how many tasks to start, as in `eagerly run -n 2 -- python train.py`.")
    with contextlib.closing(
        Launch(jobs, environment.coordinator(coordinator), options.read_token(token_file))
    ) as launch:
        _say(f"run {launch.agent.run}, coordinator at {launch.address}")
        raise typer.Exit(_Job(launch, command, max_restarts).run())


class _Job:
    def __init__(self, launch: "Launch", command: list[str], max_restarts: int) -> None:
        self._launch = launch
        self._command = command
        self._supervisor = Supervisor(self._spawn, max_restarts)
        self._left_at: dict[str, float] = {}
        self._signals: list[int] = []

    def run(self) -> int:
        supervisor = self._supervisor
        for number in _PASSED_ON:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._pass_on)
        threading.Thread(target=self._note_departures, daemon=True).start()
        try:
            for task in self._launch.tasks:
                if not self._signals:
                    supervisor.start(task)
            supervisor.wait(lambda: not supervisor.running or self._failed() or self._signals, float("inf"))
            supervisor.end_restarts()
            grace_s = TERMINATION_S if self._signals else AFTERMATH_S
            supervisor.wait(lambda: not supervisor.running or len(self._signals) > 1, grace_s)
            failed = self._failed()
        finally:
            supervisor.stop(0 if self._signals else TERMINATION_S)
        if not (failed := failed or self._failed()):
            return 0
        # A task tells its peers that it is going before it exits, so they can fail and exit ahead of it.
        first = min(failed, key=lambda task: min(self._left_at.get(task, float("inf")), failed[task].ended_at))
        code = failed[first].exit_code or 0
        _say(f"{first} {describe_exit(code)}")
        return code if code > 0 else 128 - code

    def _failed(self) -> dict[str, Child]:
        children, running = self._supervisor.children, self._supervisor.running
        return {task: child for task, child in list(children.items()) if task not in running and child.exit_code}

    def _spawn(self, task: str, on_exit: Callable[[Child], None]) -> Child:
        from eagerly.processes.launch import share_of_cores

        if earlier := self._supervisor.children.get(task):
            _say(f"{task} {describe_exit(earlier.exit_code)}, and is started again")
        defaults = {"PYTHONUNBUFFERED": "1", **share_of_cores(len(self._launch.tasks))}
        env = {**defaults, **os.environ, **self._launch.environment(task)}
        try:
            return Child(self._command, env, lambda line: _print(f"[{task}] {line}"), on_exit)
        except OSError as error:
            raise errors.InvalidArgumentError(f"Cannot run {self._command[0]!r}: {error.strerror}.") from None

    def _pass_on(self, number: int, _: object) -> None:
        if number in _ENDING:
            self._supervisor.end_restarts()
            self._signals.append(number)
        self._supervisor.signal_all(number)

    def _note_departures(self) -> None:
        with contextlib.suppress(errors.EagerlyError):
            for member in self._launch.agent.watch_members():
                if member.state == "alive":
                    self._left_at.pop(member.task, None)
                else:
                    self._left_at[member.task] = time.monotonic()


def _print(line: str) -> None:
    sys.stdout.buffer.write(line.encode())
    sys.stdout.buffer.flush()


def _say(news: str) -> None:
    print(f"eagerly: {news}", file=sys.stderr, flush=True)
