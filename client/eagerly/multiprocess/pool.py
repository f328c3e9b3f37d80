"""Pool: the same processes for one function after another."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from eagerly.multiprocess.results import conclude, has_failed
from eagerly.multiprocess.runner import AFTERMATH_S, JOIN_S
from eagerly.multiprocess.task_process import Body, TaskProcess, take_stacks
from eagerly.processes.children import Child
from eagerly.processes.launch import Launch, checked_tasks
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
        self._tasks = checked_tasks(jobs)
        self._jobs = jobs
        self._initializer = None if initializer is None else Body(initializer, ())
        self._env = dict(env or {})
        self._lock = threading.Lock()
        self._supervisor = Supervisor(self._spawn)
        self._launch: Launch | None = None
        self._needs_processes = True
        self._why_closed = ""

    @property
    def is_closed(self) -> bool:
        return bool(self._why_closed)

    def run(
        self, fn: Callable[..., Any], *, args: Sequence[Any] = (), timeout: float | None = JOIN_S
    ) -> dict[str, Any]:
        """As `eagerly.testing.run`. The pool survives an exception or a time-out, and closes if a process dies."""
        body, deadline = Body(fn, args), Deadline(timeout)
        with self._lock:
            if self._why_closed:
                raise FailedPreconditionError(f"This pool {self._why_closed}. Make a new one.")
            if self._needs_processes:
                self._start(deadline)
            return self._call(body, deadline)

    def close(self) -> None:
        self._why_closed = self._why_closed or "is closed"
        self._supervisor.stop()
        if self._launch is not None:
            self._launch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, deadline: Deadline) -> None:
        self._launch = self._launch or Launch(self._jobs)
        for task in self._tasks:
            self._supervisor.start(task)
        if self._initializer is not None:
            self._call(self._initializer, deadline)
        self._needs_processes = False

    def _spawn(self, task: str, on_exit: Callable[[Child], None]) -> TaskProcess:
        return TaskProcess(task, self._env, len(self._tasks), on_exit, self._supervisor.changed)

    def _call(self, body: Body, deadline: Deadline) -> dict[str, Any]:
        assert self._launch is not None
        supervisor, processes = self._supervisor, dict(self._supervisor.children)
        self._launch.start_afresh()
        for task, process in processes.items():
            process.forget_output()
            process.order(body, {**os.environ, **self._launch.environment(task), **self._env}, is_last=False)

        def busy() -> list[str]:
            return [task for task in set(supervisor.running) if processes[task].outcome is None]

        def is_decided() -> bool:
            return not busy() or any(map(has_failed, processes.values()))

        try:
            in_time = any(supervisor.wait(is_decided, pause) for pause in deadline.slices(lambda: fold_tasks(busy())))
            if not supervisor.wait(lambda: not busy(), min(AFTERMATH_S, deadline.remaining)):
                take_stacks(processes[task] for task in busy())
            results = conclude(processes, None if in_time else deadline.timeout, check=True)
            return {task: result.value for task, result in results.items()}
        finally:
            if dead := set(self._tasks) - supervisor.running:
                self._why_closed = f"closed when {fold_tasks(dead)} died"
                self.close()
            elif busy():  # Nothing can stop a function but the end of its process.
                self._needs_processes = True
                for task in self._tasks:
                    supervisor.kill(task)
