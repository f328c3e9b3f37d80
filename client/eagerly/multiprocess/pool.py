"""Pool: the same processes for one function after another."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from eagerly.multiprocess.results import collect_results, has_failed
from eagerly.multiprocess.runner import DEFAULT_TIMEOUT_S, FAILURE_GRACE_S
from eagerly.multiprocess.task_process import TaskFunction, TaskProcess, capture_stacks
from eagerly.processes.children import Child
from eagerly.processes.launch import LaunchResources, tasks_by_rank
from eagerly.processes.supervisor import Supervisor
from eagerly_core.cluster.names import fold_tasks
from eagerly_core.errors import FailedPreconditionError
from eagerly_core.waiting import Deadline


class Pool:
    """One process for each task, started at the first `run`. `initializer(task)` then runs once in each.

    Every call gets a fresh run of the coordinator, but whatever else a function leaves in its process stays there.
    """

    def __init__(
        self,
        jobs: Mapping[str, int],
        *,
        initializer: Callable[..., Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._tasks = tasks_by_rank(jobs)
        self._jobs = jobs
        self._initializer = None if initializer is None else TaskFunction(initializer, ())
        self._env = dict(env or {})
        self._lock = threading.Lock()
        self._supervisor = Supervisor(self._spawn)
        self._resources: LaunchResources | None = None
        self._needs_processes = True
        self._closed_reason = ""

    @property
    def is_closed(self) -> bool:
        return bool(self._closed_reason)

    def run(
        self, fn: Callable[..., Any], *, args: Sequence[Any] = (), timeout: float | None = DEFAULT_TIMEOUT_S
    ) -> dict[str, Any]:
        """As `eagerly.testing.run`. The pool survives an exception or a time-out, and closes if a process dies."""
        function, deadline = TaskFunction(fn, args), Deadline(timeout)
        with self._lock:
            if self._closed_reason:
                raise FailedPreconditionError(f"This pool {self._closed_reason}. Make a new one.")
            if self._needs_processes:
                self._start(deadline)
            return self._call(function, deadline)

    def close(self) -> None:
        self._closed_reason = self._closed_reason or "is closed"
        self._supervisor.stop()
        if self._resources is not None:
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, deadline: Deadline) -> None:
        self._resources = self._resources or LaunchResources(self._jobs)
        for task in self._tasks:
            self._supervisor.start(task)
        if self._initializer is not None:
            self._call(self._initializer, deadline)
        self._needs_processes = False

    def _spawn(self, task: str, on_exit: Callable[[Child], None]) -> TaskProcess:
        return TaskProcess(task, self._env, len(self._tasks), on_exit, self._supervisor.changed)

    def _call(self, function: TaskFunction, deadline: Deadline) -> dict[str, Any]:
        assert self._resources is not None
        supervisor, processes = self._supervisor, dict(self._supervisor.children)
        self._resources.start_new_run()
        for task, process in processes.items():
            process.clear_output()
            process.submit(function, {**os.environ, **self._resources.environment(task), **self._env}, is_last=False)

        def busy() -> list[str]:
            return [task for task in set(supervisor.running) if processes[task].outcome is None]

        def is_decided() -> bool:
            return not busy() or any(map(has_failed, processes.values()))

        try:
            in_time = any(supervisor.wait(is_decided, wait_s) for wait_s in deadline.slices(lambda: fold_tasks(busy())))
            if not supervisor.wait(lambda: not busy(), min(FAILURE_GRACE_S, deadline.remaining)):
                capture_stacks(processes[task] for task in busy())
            results = collect_results(processes, None if in_time else deadline.timeout, check=True)
            return {task: result.value for task, result in results.items()}
        finally:
            if dead := set(self._tasks) - supervisor.running:
                self._closed_reason = f"closed when {fold_tasks(dead)} died"
                self.close()
            elif busy():  # Nothing can stop a function but the end of its process.
                self._needs_processes = True
                for task in self._tasks:
                    supervisor.kill(task)
