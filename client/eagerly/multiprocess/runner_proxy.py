"""`task.runner`, with which a task asks the parent process to inject a fault.

Requests travel over a pipe to the parent, and not over the network, so they work during a partition. The pipe is not
the one that carries functions and outcomes, because any thread may make a request at any time.
"""

from __future__ import annotations

import contextlib
import os
import signal as signals
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from eagerly_core.cluster.names import canonical_task
from eagerly_core.errors import FailedPreconditionError, UnavailableError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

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


class FaultClient:
    """The task's end of the pipe. It is a `FaultHandler` that has `serve_faults` in the parent inject each fault."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._pid = os.getpid()
        self._lock = threading.Lock()  # Guards the pipe and the count.
        self._request_count = 0

    def __call__(self, method: str, arguments: tuple[object, ...]) -> None:
        """Send a request, wait for its reply, and raise the error that the parent reports, if any."""
        if os.getpid() != self._pid:
            raise FailedPreconditionError("task.runner works only in the task's own process, and not in a fork of it.")
        with self._lock:
            self._request_count += 1
            try:
                self._pipe.send((self._request_count, method, arguments))
                # If a signal handler raised during an earlier call, the reply to that call is still in the pipe.
                error = next(error for number, error in iter(self._pipe.recv, None) if number == self._request_count)
            except (EOFError, BrokenPipeError):
                raise UnavailableError("The parent process has gone, so no fault can be injected.") from None
        if error is not None:
            raise error


def serve_faults(pipe: Connection, inject: FaultHandler) -> None:
    """Carry out a `FaultClient`'s requests until its process exits, and then close the pipe. Runs in the parent."""
    with pipe, contextlib.suppress(EOFError, OSError):
        while True:
            number, method, arguments = pipe.recv()
            try:
                inject(method, arguments)
            except Exception as error:
                pipe.send((number, error))
            else:
                pipe.send((number, None))


def task_names(tasks: str | Iterable[str]) -> list[str]:
    """Return one task name or several as a list of canonical names."""
    names = tasks if isinstance(tasks, Iterable) and not isinstance(tasks, str) else [tasks]
    return [canonical_task(name) for name in names]
