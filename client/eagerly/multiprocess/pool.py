"""A pool of task processes that is reused from one function to the next."""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from eagerly.multiprocess.faults import FaultInjector
from eagerly.multiprocess.monitors import deadline_for, grace_intervals
from eagerly.multiprocess.network import IsolatedResources, Network
from eagerly.multiprocess.results import collect_results, has_failed
from eagerly.multiprocess.runner import DEFAULT_TIMEOUT_S, FAILURE_GRACE_S
from eagerly.multiprocess.task import Task, call_with_task
from eagerly.multiprocess.task_process import TaskFunction, TaskProcess, capture_stacks
from eagerly.processes.children import Child
from eagerly.processes.launch import LaunchResources, tasks_by_rank
from eagerly.processes.supervisor import Supervisor
from eagerly_core.cluster.names import fold_tasks
from eagerly_core.errors import FailedPreconditionError
from eagerly_core.waiting import Deadline


class Pool:
    """Keeps one process for each task, and runs functions in them, to avoid paying for start-up in every test.

    The processes start at the first call to `run`. Each call gets a new, empty namespace of keys and barriers on the
    coordinator, but any state that a function leaves in its process remains. Calls from several threads run one at a
    time.

    ```python
    import eagerly as eg

    with eg.testing.Pool({"worker": 2}) as pool:
        indices = pool.run(lambda task: task.index)
        assert indices == {"/job:worker/task:0": 0, "/job:worker/task:1": 1}
    ```

    Args:
        jobs: The number of tasks in each job, such as `{"worker": 2}`.
        initializer: Called as `initializer(task)` once in each new process, before its first function.
        env: Additional environment variables for every process.
        isolate_network: Whether each task gets a network namespace and an address of its own, so that the network can
            be partitioned. The tasks then reach only each other and the coordinator. It needs Linux.
    """

    def __init__(
        self,
        jobs: Mapping[str, int],
        *,
        initializer: Callable[..., Any] | None = None,
        env: Mapping[str, str] | None = None,
        isolate_network: bool = False,
    ) -> None:
        self._tasks = tasks_by_rank(jobs)
        self._jobs = jobs
        self._initializer = None if initializer is None else TaskFunction(initializer, ())
        self._env = dict(env or {})
        self._lock = threading.Lock()  # Serializes calls to `run`.
        self._supervisor = Supervisor(self._spawn)
        self._faults = FaultInjector(self._tasks, self._supervisor)
        self._isolates_network = isolate_network
        self._resources: LaunchResources | None = None
        self._network: Network | None = None
        self._function: TaskFunction | None = None  # The current call's function, for a task that is restarted.
        self._needs_processes = True
        self._closed_reason = ""  # Completes "This pool ...". It is empty while the pool is open.

    @property
    def is_closed(self) -> bool:
        """Whether the pool has been closed, either by `close` or because one of its processes died."""
        return bool(self._closed_reason)

    def run(
        self, fn: Callable[..., Any], *, args: Sequence[Any] = (), timeout: float | None = DEFAULT_TIMEOUT_S
    ) -> dict[str, Any]:
        """Call a function in each of the pool's processes, and wait for all of them.

        The pool remains usable after an exception or a timeout, although its processes are replaced if a function had
        to be stopped. The pool closes if a process dies, unless `task.runner` killed it. Partitions and pauses end
        with the call.

        Args:
            fn: The function, which is called as `fn(task, *args)` with a `Task`. It may be a closure or a coroutine
                function. It, its arguments and its return value must be picklable.
            args: Additional positional arguments for `fn`.
            timeout: Seconds to wait for all tasks, including their start-up, or None for no limit.

        Returns:
            A dict from each task's name to the value that `fn` returned there, or to None if `task.runner` killed the
            task.

        Raises:
            Exception: The first exception that a task raised, with a report on all tasks as a note.
            UnavailableError: A process crashed or exited before its function returned.
            DeadlineExceededError: The time ran out. The message has the stacks of the tasks that were still running.
            FailedPreconditionError: The pool is closed, or `isolate_network` is set and this system does not allow
                network namespaces.
        """
        function, deadline = TaskFunction(fn, args), deadline_for(fn, timeout)
        with self._lock:
            if self._closed_reason:
                raise FailedPreconditionError(f"This pool {self._closed_reason}. Make a new one.")
            if self._needs_processes:
                self._start(deadline)
            return self._call(function, deadline, allows_faults=True)

    def close(self) -> None:
        """Kill the pool's processes and stop its coordinator. Closing again has no effect."""
        self._closed_reason = self._closed_reason or "is closed"
        self._faults.disable()
        self._supervisor.stop()
        if self._resources is not None:
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, deadline: Deadline) -> None:
        """Start a new process for every task, and run the initializer in each."""
        if self._isolates_network and self._resources is None:
            self._resources = IsolatedResources(self._jobs)
            self._network = self._resources.network
        self._resources = self._resources or LaunchResources(self._jobs)
        for task in self._tasks:
            self._supervisor.start(task)
        if self._initializer is not None:
            self._call(self._initializer, deadline, allows_faults=False)
        self._needs_processes = False

    def _spawn(self, task: str, on_exit: Callable[[Child], None]) -> TaskProcess:
        prefix = self._network.command_prefix(task) if self._network else []
        process = TaskProcess(
            task, self._env, len(self._tasks), on_exit, self._supervisor.changed, self._faults.serve, prefix
        )
        if self._function is not None:  # `task.runner` is restarting the task in the middle of a call.
            steps = [step.pickled for step in (self._initializer, self._function) if step is not None]
            function = TaskFunction(_call_in_order, [steps])
            function.monitor = self._function.monitor
            self._submit(process, function)
        return process

    def _submit(self, process: TaskProcess, function: TaskFunction) -> None:
        assert self._resources is not None
        environment = {**os.environ, **self._resources.environment(process.task), **self._env}
        process.submit(function, environment, is_last=False)

    def _call(self, function: TaskFunction, deadline: Deadline, *, allows_faults: bool) -> dict[str, Any]:
        """Run a function in every process, with a new namespace of keys, and return the values. Requires `_lock`."""
        assert self._resources is not None
        supervisor, processes, restarting = self._supervisor, self._supervisor.children, self._faults.restarting
        self._resources.start_new_run()
        with self._faults.lock:
            for process in processes.values():
                process.clear_output()
                self._submit(process, function)
            if allows_faults:
                self._function = function
                self._faults.enable(self._network)

        def busy() -> set[str]:
            without_outcome = {task for task in set(supervisor.running) if processes[task].outcome is None}
            return without_outcome | restarting

        def is_decided() -> bool:
            return not busy() or any(has_failed(processes[task]) for task in processes.keys() - restarting)

        try:
            in_time = any(
                supervisor.wait(is_decided, wait_s) for wait_s in deadline.wait_intervals(lambda: fold_tasks(busy()))
            )
            # After a failure, the other tasks get a short time to end. Those that do not are killed below.
            for wait_s in grace_intervals(deadline, FAILURE_GRACE_S):
                if supervisor.wait(lambda: not busy(), wait_s):
                    break
            self._faults.disable()
            if stuck := busy():
                capture_stacks(processes[task] for task in stuck)
            results = collect_results(processes, timed_out_s=None if in_time else deadline.timeout, check=True)
            return {task: result.value for task, result in results.items()}
        finally:
            self._end_faults()
            killed = {task for task, process in processes.items() if process.was_killed_on_request}
            if dead := set(self._tasks) - supervisor.running - killed:
                self._closed_reason = f"closed when {fold_tasks(dead)} died"
                self.close()
            elif killed or busy():  # The only way to stop a running function is to kill its process.
                self._needs_processes = True
                for task in self._tasks:
                    supervisor.kill(task)

    def _end_faults(self) -> None:
        """Refuse further faults, and undo the pauses and partitions of the call that has ended."""
        self._faults.disable()
        self._function = None
        for process in self._supervisor.children.values():
            process.resume()
        if self._network is not None and not self.is_closed:
            self._network.heal()


def _call_in_order(task: Task, pickled_functions: list[bytes]) -> Any:
    """Call several functions in a task's process, and return the last one's value."""
    return [call_with_task(pickle.loads(function), task) for function in pickled_functions][-1]
