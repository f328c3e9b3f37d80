"""Keeps one process for each task, and starts, kills, restarts and stops those processes."""

import atexit
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Generic, TypeVar

from eagerly.processes.children import Child
from eagerly_core import errors
from eagerly_core.cluster.names import canonical_task, fold_tasks
from eagerly_core.network import forks

C = TypeVar("C", bound=Child)

MAX_PROCESSES = 1024


class Supervisor(Generic[C]):
    """Tracks the current process of each task, and restarts a task that fails. Any thread may call its methods.

    When a process exits, the `Child`'s thread that waited for it calls `_on_exit`, which also does the restart. All
    processes are killed when this interpreter exits.

    Args:
        spawn: Creates the process for a task. It must pass its second argument to the `Child` as `on_exit`.
        max_restarts: How many times each task is restarted after it exits with a nonzero status.

    Attributes:
        changed: Guards all of the supervisor's state, and is notified when a process exits. The supervisor's owner may
            also use it for state of its own that a `wait` depends on.
        children: Each task's most recent process.
        running: The tasks that have a running process.
    """

    def __init__(self, spawn: Callable[[str, Callable[[Child], None]], C], max_restarts: int = 0) -> None:
        if type(max_restarts) is not int or max_restarts < 0:
            raise errors.InvalidArgumentError(f"max_restarts is {max_restarts!r}. Give a whole number, from 0.")
        self._spawn = spawn
        self._max_restarts = max_restarts
        self._restarts = Counter[str]()
        self._replacing: set[Child] = set()  # Processes that `start` is killing, which must not be restarted.
        self._is_stopping = False
        self.changed = threading.Condition()
        self.children: dict[str, C] = {}
        self.running: set[str] = set()
        atexit.register(self.stop)

    def child(self, task: str) -> C:
        """Return a task's most recent process, or raise InvalidArgumentError if the task was never started."""
        child = self.children.get(canonical_task(task))
        if child is None:
            raise errors.InvalidArgumentError(
                f"{task} has not been started here. The tasks that have are {fold_tasks(self.children) or 'none'}."
            )
        return child

    def start(self, task: str) -> None:
        """Start a process for a task. If the task already has a process, kill that one first."""
        with self.changed:
            if self._is_stopping:
                raise errors.FailedPreconditionError(f"Cannot start {task}: these processes have been stopped.")
            if previous := self.children.get(task):
                self._replacing.add(previous)
                self._kill(task, previous)
                self._replacing.remove(previous)
            self.children[task] = self._spawn(task, lambda child: self._on_exit(task, child))
            self.running.add(task)

    def kill(self, task: str) -> None:
        """Kill a task's process, and wait until it has exited and any automatic restart has been made."""
        with self.changed:
            self._kill(canonical_task(task), self.child(task))

    def wait(self, condition: Callable[[], object], timeout: float) -> bool:
        """Wait up to `timeout` seconds for a condition, which is evaluated under `changed`. Return whether it holds."""
        deadline = time.monotonic() + timeout
        with self.changed:
            while not condition():
                if (remaining_s := deadline - time.monotonic()) <= 0:
                    return False
                self.changed.wait(min(remaining_s, 0.2))  # Poll, to notice signals delivered to other threads.
            return True

    def disable_restarts(self) -> None:
        """Prevent automatic restarts, and make later calls to `start` raise."""
        with self.changed:
            self._is_stopping = True

    def stop(self, grace_s: float = 0) -> None:
        """Kill all processes and wait until they have exited. In a forked copy of this process, do nothing.

        If `grace_s` is not 0, the processes first get SIGTERM and that many seconds to exit.
        """
        if forks.is_forked():
            return
        atexit.unregister(self.stop)
        self.disable_restarts()
        try:
            if grace_s:
                self.signal_all(signal.SIGTERM)
                self.signal_all(signal.SIGCONT)  # A paused process cannot handle SIGTERM.
                self.wait(lambda: not self.running, grace_s)
        finally:
            self.signal_all(signal.SIGKILL)
            with self.changed:
                self.changed.wait_for(lambda: not self.running)

    def signal_all(self, number: int) -> None:
        """Send a signal to the process group of every task."""
        for child in list(self.children.values()):
            child.signal_group(number)
            if number == signal.SIGKILL:
                child.signal(number)  # The child may have left its process group.

    def _kill(self, task: str, child: C) -> None:
        """Kill a process and wait until its exit has been handled. The caller must hold `changed`."""
        child.signal(signal.SIGKILL)
        self.changed.wait_for(lambda: task not in self.running or self.children[task] is not child)

    def _on_exit(self, task: str, child: Child) -> None:
        with self.changed:
            self.running.discard(task)
            self.changed.notify_all()
            should_restart = child.exit_code and not self._is_stopping and child not in self._replacing
            if should_restart and self._restarts[task] < self._max_restarts:
                self._restarts[task] += 1
                self.start(task)


def check_process_count(count: int) -> None:
    """Raise ResourceExhaustedError if `count` exceeds the limit on the processes of one launcher or cluster."""
    if count > MAX_PROCESSES:
        raise errors.ResourceExhaustedError(f"At most {MAX_PROCESSES:,} processes start at once, not {count:,}.")
