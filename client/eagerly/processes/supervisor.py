"""One process for each task: starting, faults, restarts and stopping."""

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
    """`spawn` makes a task's process, and passes its second argument on as the child's `on_exit`."""

    def __init__(self, spawn: Callable[[str, Callable[[Child], None]], C], max_restarts: int = 0) -> None:
        if type(max_restarts) is not int or max_restarts < 0:
            raise errors.InvalidArgumentError(f"max_restarts is {max_restarts!r}. Give a whole number, from 0.")
        self._spawn = spawn
        self._max_restarts = max_restarts
        self._restarts = Counter[str]()
        self._replacing: set[Child] = set()
        self._is_stopping = False
        self.changed = threading.Condition()
        self.children: dict[str, C] = {}
        """Each task's latest process."""
        self.running: set[str] = set()
        """The tasks that have not ended for good."""
        atexit.register(self.stop)

    def child(self, task: str) -> C:
        child = self.children.get(canonical_task(task))
        if child is None:
            raise errors.InvalidArgumentError(
                f"{task} has not been started here. The tasks that have are {fold_tasks(self.children) or 'none'}."
            )
        return child

    def start(self, task: str) -> None:
        """Kills the task's process first, if it has one."""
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
        """Returns once the process has gone and, if it is due a restart, its successor has been started."""
        with self.changed:
            self._kill(canonical_task(task), self.child(task))

    def wait(self, condition: Callable[[], object], timeout: float) -> bool:
        """Waits until the condition holds, which is looked at whenever `changed` is notified."""
        deadline = time.monotonic() + timeout
        with self.changed:
            while not condition():
                if (remaining_s := deadline - time.monotonic()) <= 0:
                    return False
                self.changed.wait(min(remaining_s, 0.2))  # Signals that land on other threads do not wake this one.
            return True

    def disable_restarts(self) -> None:
        with self.changed:
            self._is_stopping = True

    def stop(self, grace_s: float = 0) -> None:
        """With a grace, the processes get SIGTERM, and so long before SIGKILL."""
        if forks.is_forked():
            return
        atexit.unregister(self.stop)
        self.disable_restarts()
        try:
            if grace_s:
                self.signal_all(signal.SIGTERM)
                self.signal_all(signal.SIGCONT)
                self.wait(lambda: not self.running, grace_s)
        finally:
            self.signal_all(signal.SIGKILL)
            with self.changed:
                self.changed.wait_for(lambda: not self.running)

    def signal_all(self, number: int) -> None:
        for child in list(self.children.values()):
            child.signal_group(number)
            if number == signal.SIGKILL:
                child.signal(number)  # It may have left its group.

    def _kill(self, task: str, child: C) -> None:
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
    if count > MAX_PROCESSES:
        raise errors.ResourceExhaustedError(f"At most {MAX_PROCESSES:,} processes start at once, not {count:,}.")
