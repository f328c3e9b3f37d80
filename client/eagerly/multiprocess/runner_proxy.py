"""`task.runner`, with which a task asks the parent process to inject a fault.

Calls do not use the network, so they work during a partition. Each task inherits a channel, which is a Unix socket to
the parent. For each call, the task creates a pipe and sends one end of it over the channel. The request and its reply
then travel over that pipe. So calls share no state and need no lock, and a call that a signal handler interrupts leaves
no half-read reply for the next one.
"""

from __future__ import annotations

import contextlib
import signal as signals
import socket
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, Pipe

from eagerly_core.cluster.names import canonical_task
from eagerly_core.errors import FailedPreconditionError, UnavailableError

FaultHandler = Callable[[str, tuple[object, ...]], None]
"""Injects a fault, given the name of a `RunnerProxy` method and its arguments."""


class RunnerProxy:
    """Injects faults from inside a task. It is the `runner` attribute of a `Task`.

    Each call returns when the parent process has injected the fault. Calls do not use the network, so they work during
    a partition. A task may name itself, and any of its threads may make a call.

    ```python
    import eagerly as eg


    def restart_once(task):
        if task.incarnation == 1:
            task.runner.restart(task.name)
        return task.incarnation


    assert eg.testing.run(restart_once, {"worker": 1}) == {"/job:worker/task:0": 2}
    ```

    Args:
        inject: Carries out each call. None makes every call raise `FailedPreconditionError`.
    """

    def __init__(self, inject: FaultHandler | None = None) -> None:
        self._inject = inject

    def kill(self, task: str, signal: int = signals.SIGKILL) -> None:
        """Send a signal to a task. If the task dies, that does not count as a failure.

        Args:
            task: The task's name, such as "/job:worker/task:0".
            signal: The signal to send. For SIGKILL, the call waits until the process has exited.

        Raises:
            InvalidArgumentError: The task has not been started, or the signal does not exist.
        """
        self._call("kill", task, signal)

    def pause(self, task: str) -> None:
        """Freeze a task with SIGSTOP. If a task pauses itself, the call returns after another task resumes it.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Raises:
            InvalidArgumentError: The task has not been started.
        """
        self._call("pause", task)

    def resume(self, task: str) -> None:
        """Continue a paused task with SIGCONT.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Raises:
            InvalidArgumentError: The task has not been started.
        """
        self._call("resume", task)

    def restart(self, task: str) -> None:
        """Kill a task if it is running, and run its function again in a new process. Only the last outcome counts.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Raises:
            InvalidArgumentError: There is no such task.
        """
        self._call("restart", task)

    def partition(
        self, tasks: str | Iterable[str], others: str | Iterable[str] | None = None, *, keep_coordinator: bool = False
    ) -> None:
        """Silently drop all traffic between `tasks` and `others`, and between `tasks` and the coordinator.

        Partitions add up until `heal` is called.

        Args:
            tasks: The name or names of the tasks to cut off. They can still reach each other.
            others: The tasks on the coordinator's side. By default, they are all the remaining tasks.
            keep_coordinator: Whether `tasks` can still reach the coordinator.

        Raises:
            InvalidArgumentError: `tasks` is empty, or a task is unknown or is on both sides.
            FailedPreconditionError: The tasks were not started with `isolate_network=True`.
        """
        self._call("partition", task_names(tasks), None if others is None else task_names(others), keep_coordinator)

    def heal(self) -> None:
        """Remove all partitions. Connections that have not timed out continue where they stopped.

        Raises:
            FailedPreconditionError: The tasks were not started with `isolate_network=True`.
        """
        self._call("heal")

    def _call(self, method: str, *arguments: object) -> None:
        if self._inject is None:
            raise FailedPreconditionError("This Task was not made by a runner, so it cannot inject faults.")
        self._inject(method, arguments)


def request_fault(channel: socket.socket, method: str, arguments: tuple[object, ...]) -> None:
    """Have `serve_faults` in the parent inject a fault, and raise the error that it reports, if any."""
    pipe, parent_end = Pipe()
    with pipe:
        try:
            with parent_end:
                socket.send_fds(channel, [b"\0"], [parent_end.fileno()])
            pipe.send((method, arguments))
            error = pipe.recv()
        except (EOFError, BrokenPipeError):
            raise UnavailableError("The parent process did not answer, so the fault may not be in place.") from None
    if error is not None:
        raise error


def serve_faults(channel: socket.socket, inject: FaultHandler) -> None:
    """Carry out a task's requests until its process exits, and then close the channel. Runs in the parent."""
    with channel, contextlib.suppress(OSError):
        while descriptors := socket.recv_fds(channel, bufsize=1, maxfds=1)[1]:
            # The pipe breaks if the task dies or is interrupted during its call.
            with Connection(descriptors[0]) as pipe, contextlib.suppress(EOFError, OSError):
                method, arguments = pipe.recv()
                try:
                    inject(method, arguments)
                except Exception as error:
                    pipe.send(error)
                else:
                    pipe.send(None)


def task_names(tasks: str | Iterable[str]) -> list[str]:
    """Return one task name or several as a list of canonical names."""
    names = tasks if isinstance(tasks, Iterable) and not isinstance(tasks, str) else [tasks]
    return [canonical_task(name) for name in names]
