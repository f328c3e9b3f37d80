"""What `eagerly run` passes between its user and its tasks: signals to the tasks, and their output and exit status."""

import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence

from eagerly.processes.children import Child, describe_exit
from eagerly_core import errors

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def handle_forwarded_signals(handler: Callable[[int, object], None]) -> None:
    """Install a handler for each signal that tasks should get. An ignored signal stays ignored, as under nohup."""
    for number in (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handler)


def inherited_environment(task_count: int) -> dict[str, str]:
    """Return the launcher's own environment, with defaults for a machine that runs this many tasks."""
    from eagerly.processes.launch import thread_limit_environment

    return {"PYTHONUNBUFFERED": "1", **thread_limit_environment(task_count), **os.environ}


def start_task(task: str, command: Sequence[str], env: Mapping[str, str], on_exit: Callable[[Child], None]) -> Child:
    """Start a task's process, and print its output with the task's name."""
    try:
        return Child(command, env, lambda line: print_output(task, line), on_exit)
    except OSError as error:
        raise errors.InvalidArgumentError(f"Cannot run {command[0]!r}: {error.strerror}.") from None


def print_output(label: str, line: str) -> None:
    """Print a line of a child process's output, after a label that names the process."""
    sys.stdout.buffer.write(f"[{label}] {line}".encode())
    sys.stdout.buffer.flush()


def print_notice(message: str) -> None:
    """Print one of the launcher's own messages to standard error."""
    sys.stderr.write(f"eagerly: {message}\n")
    sys.stderr.flush()


def print_restart(task: str, exit_code: int | None, has_peers: bool) -> None:
    """Say that one task is restarted by itself. If the job has other tasks, say which jobs that does not suit."""
    print_notice(f"{task} {describe_exit(exit_code)}, and is started again")
    if has_peers:
        print_notice(
            "the other tasks keep running, which suits independent tasks. If the tasks use collectives, as in torch "
            "DDP or JAX, they may now hang: use --restart all."
        )


def shell_status(exit_code: int) -> int:
    """Convert a child's exit code to the status that a shell would report, in which death by signal N is 128 + N."""
    return exit_code if exit_code >= 0 else 128 - exit_code
