"""Injects faults into the tasks of a `MultiProcessRunner` or a `Pool`. It runs in the parent process."""

import signal as signals
import threading
from collections.abc import Iterable

from eagerly.multiprocess.network import COORDINATOR, Network
from eagerly.multiprocess.runner_proxy import task_names
from eagerly.multiprocess.task_process import TaskProcess
from eagerly.processes.supervisor import Supervisor
from eagerly_core.cluster.names import canonical_task, fold_tasks
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError


class FaultInjector:
    """Kills, pauses, restarts and partitions tasks. `RunnerProxy` documents the methods that inject faults.

    The test's own threads call it, and so does each `TaskProcess`'s fault thread, on behalf of its task. Faults are
    injected one at a time, and only between `enable` and `disable`.

    Args:
        tasks: The names of all tasks.
        supervisor: The supervisor of their processes.

    Attributes:
        lock: Held while a fault is injected. The owner holds it while it starts the tasks, so that a fault from the
            first task waits for the last one. Take it before the supervisor's lock.
        restarting: The task whose process `restart` is replacing, if any. The supervisor's lock guards it.
    """

    def __init__(self, tasks: list[str], supervisor: Supervisor[TaskProcess]) -> None:
        self._tasks = tasks
        self._supervisor = supervisor
        self.lock = threading.RLock()
        self._is_enabled = False
        self._network: Network | None = None
        self.restarting: set[str] = set()

    @property
    def unfinished(self) -> set[str]:
        """The tasks that have a running process, or are between two processes because they are being restarted."""
        with self._supervisor.changed:
            return self._supervisor.running | self.restarting

    def enable(self, network: Network | None) -> None:
        """Accept faults. `network` is the tasks' network, or None if they share the machine's."""
        with self.lock:
            self._is_enabled, self._network = True, network

    def disable(self) -> None:
        """Wait for any fault that is being injected, and refuse later restarts, partitions and requests of tasks."""
        with self.lock:
            self._is_enabled = False

    def serve(self, method: str, arguments: tuple[object, ...]) -> None:
        """Carry out a call that a task made on its `RunnerProxy`."""
        with self.lock:
            self._check_enabled()
            getattr(self, method)(*arguments)

    def kill(self, task: str, signal: int) -> None:
        """Signal a task, and record that its death is not a failure."""
        with self.lock:
            process = self._supervisor.child(task)
            if signal not in {0, *signals.valid_signals()}:
                raise InvalidArgumentError(f"signal is {signal!r}. Give a signal's number, such as signal.SIGTERM.")
            process.was_killed_on_request |= process.exit_code is None
            if signal == signals.SIGKILL:
                self._supervisor.kill(task)
            else:
                process.signal(signal)

    def pause(self, task: str) -> None:
        """Freeze a task, and wait until it has stopped."""
        with self.lock:
            self._supervisor.child(task).pause()

    def resume(self, task: str) -> None:
        """Continue a paused task."""
        with self.lock:
            self._supervisor.child(task).resume()

    def restart(self, task: str) -> None:
        """Replace a task's process. The task stays in `unfinished` throughout, so no wait takes it for ended."""
        with self.lock, self._supervisor.changed:
            self._check_enabled()
            task = self.checked_task(task)
            self.restarting.add(task)
            try:
                self._supervisor.start(task)
            finally:
                self.restarting.discard(task)
                self._supervisor.changed.notify_all()

    def partition(self, tasks: str | Iterable[str], others: str | Iterable[str] | None, keep_coordinator: bool) -> None:
        """Cut `tasks` off from `others`, which is all other tasks if it is None, and perhaps from the coordinator."""
        with self.lock:
            network = self._checked_network()
            isolated = set(map(self.checked_task, task_names(tasks)))
            if not isolated:
                raise InvalidArgumentError("tasks is empty. Name at least one task to cut off.")
            rest = set(self._tasks) - isolated if others is None else set(map(self.checked_task, task_names(others)))
            if both := isolated & rest:
                raise InvalidArgumentError(f"{fold_tasks(both)} cannot be on both sides of a partition.")
            network.cut(isolated, rest if keep_coordinator else rest | {COORDINATOR})

    def heal(self) -> None:
        """Remove all partitions."""
        with self.lock:
            self._checked_network().heal()

    def checked_task(self, task: str) -> str:
        """Return a task's canonical name, or raise if it is not one of the tasks."""
        if canonical_task(task) not in self._tasks:
            raise InvalidArgumentError(f"{task} is not one of this runner's tasks, {fold_tasks(self._tasks)}.")
        return canonical_task(task)

    def _check_enabled(self) -> None:
        if not self._is_enabled:
            raise FailedPreconditionError("The test has ended or has not started, so no fault can be injected.")

    def _checked_network(self) -> Network:
        self._check_enabled()
        if self._network is None:
            raise FailedPreconditionError(
                "The tasks share one network, which cannot be partitioned. Pass isolate_network=True to the marker, "
                "the runner or the pool."
            )
        return self._network
