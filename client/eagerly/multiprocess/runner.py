"""Runs a function in a new process for each task, and lets a test kill, pause, restart and partition them."""

from __future__ import annotations

import os
import signal as signals
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from eagerly.multiprocess.faults import FaultInjector
from eagerly.multiprocess.monitors import deadline_for, grace_intervals
from eagerly.multiprocess.network import IsolatedResources, Network
from eagerly.multiprocess.results import Result, collect_results, has_failed
from eagerly.multiprocess.runner_proxy import RunnerProxy
from eagerly.multiprocess.task import run_as_task
from eagerly.multiprocess.task_process import TaskFunction, TaskProcess, capture_stacks
from eagerly.processes.children import Child
from eagerly.processes.launch import CHIEF, LaunchResources, tasks_by_rank
from eagerly.processes.supervisor import Supervisor
from eagerly_coordination.agent.blocking import Agent
from eagerly_core import errors
from eagerly_core.cluster.names import fold_tasks
from eagerly_core.cluster.spec import ClusterSpec, Jobs
from eagerly_core.waiting import Deadline

DEFAULT_TIMEOUT_S = 200.0
FAILURE_GRACE_S = 3.0
"""How long other tasks may run after a failure: enough for the coordinator to detect a crash and for them to react."""
SIGTERM_GRACE_S = 2.0
"""The time between SIGTERM and SIGKILL when the runner stops its tasks."""


class MultiProcessRunner:
    """Runs a function in one new process for each task, with control over each process.

    Use it to inject faults. For a test that needs only the return values, `eagerly.testing.run` is shorter. Entering a
    `with` block starts the tasks, and leaving it kills those that remain.

    ```python
    import eagerly as eg


    def train(task):
        if task.incarnation == 1:
            task.agent.insert("started", "")
            task.agent.get("never")
        return task.incarnation


    with eg.testing.MultiProcessRunner(train, {"worker": 1}) as runner:
        runner.agent.get("started")
        runner.restart("/job:worker/task:0")
        assert runner.join()["/job:worker/task:0"].value == 2
    ```

    Args:
        fn: The function, which is called as `fn(task, *args)` with a `Task`. It may be a closure or a coroutine
            function. It, its arguments and its return value must be picklable.
        jobs: The number of tasks in each job, such as `{"worker": 2}`.
        args: Additional positional arguments for `fn`.
        env: Additional environment variables for every process.
        late: The names of tasks that do not start until `start_task` or `run_in_parent` is called.
        max_restarts: How many times each task is restarted after it fails or is killed.
        max_run_time: Seconds after which all tasks are stopped, even if `join` has not been called. None means no
            limit.
        chief_grace: If there is a job named "chief", `join` stops the other tasks this many seconds after the chief
            ends. They do not count as failed. None means that `join` waits for all tasks.
        isolate_network: Whether each task gets a network namespace and an address of its own, so that the network can
            be partitioned. The tasks then reach only each other and the coordinator. It needs Linux.

    Raises:
        InvalidArgumentError: `jobs` has no task or more than one chief, or `late` names an unknown task.
        InvalidTypeError: `fn` is not callable, or it or `args` cannot be pickled.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        jobs: Mapping[str, int],
        *,
        args: Sequence[Any] = (),
        env: Mapping[str, str] | None = None,
        late: Iterable[str] = (),
        max_restarts: int = 0,
        max_run_time: float | None = None,
        chief_grace: float | None = 3.0,
        isolate_network: bool = False,
    ) -> None:
        self._tasks = tasks_by_rank(jobs)
        self._jobs = jobs
        self._fn = fn
        self._functions = dict.fromkeys(self._tasks, TaskFunction(fn, args))
        self._clusters: dict[str, ClusterSpec] = {}
        self._env = dict(env or {})
        self._run_time = Deadline(max_run_time)
        self._chief_grace_s = chief_grace
        self._supervisor = Supervisor(self._spawn, max_restarts)
        self._faults = FaultInjector(self._tasks, self._supervisor)
        self._late = set(map(self._faults.checked_task, late))
        self._isolates_network = isolate_network
        self._resources: LaunchResources | None = None
        self._network: Network | None = None
        self._run_time_timer: threading.Timer | None = None
        self._stop_lock = threading.Lock()  # Guards `_timed_out_s`, and makes `join` wait while stacks are captured.
        self._timed_out_s: float | None = None
        self._parent_results: dict[str, Result] = {}
        self._start_was_called = self._is_in_with_block = self._is_closed = False

    @property
    def agent(self) -> Agent:
        """The parent process's client of the coordinator. It shares the tasks' keys, but is not itself a task."""
        return self._checked_resources().agent

    def start(self) -> Self:
        """Start the coordinator and every task that is not in `late`. A `with` block does this by itself.

        Returns:
            This runner.

        Raises:
            FailedPreconditionError: `start` has already been called, or `isolate_network` is set and this system does
                not allow network namespaces.
        """
        if self._start_was_called:
            raise errors.FailedPreconditionError("This runner has already been started. Make a new one.")
        self._start_was_called = True
        self._start_tasks()
        return self

    def start_task(
        self,
        task: str,
        fn: Callable[..., Any] | None = None,
        *,
        args: Sequence[Any] | None = None,
        cluster: ClusterSpec | Jobs | None = None,
    ) -> None:
        """Start a task that is listed in `late` or has ended.

        Args:
            task: The task's name, such as "/job:worker/task:0".
            fn: A function for this task to run instead of the runner's function.
            args: Arguments for this task's function. If `fn` is given, the default is no arguments.
            cluster: A cluster for this task to see, in `task.cluster` and TF_CONFIG, instead of the runner's cluster.

        Raises:
            InvalidArgumentError: The task is not in `jobs`.
            FailedPreconditionError: The task is running, or the runner is not.
        """
        task = self._checked_idle_task(task)
        if fn is not None or args is not None:
            self._functions[task] = TaskFunction(fn or self._fn, () if args is None else args)
        if cluster is not None:
            self._clusters[task] = ClusterSpec(cluster)
        self._supervisor.start(task)

    def run_in_parent(self, task: str) -> Any:
        """Run a task that is listed in `late` on the calling thread, where a debugger can step through it.

        The task's environment variables are set in this process until its function returns.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Returns:
            The function's return value, which `join` also includes in its results.

        Raises:
            InvalidArgumentError: The task is not in `jobs`.
            FailedPreconditionError: The task is running, or the runner is not, or `isolate_network` is set.
        """
        if self._isolates_network:
            raise errors.FailedPreconditionError(
                "run_in_parent cannot be used with isolate_network=True, because this process is outside the tasks' "
                "network. Call start_task."
            )
        task, saved_environment = self._checked_idle_task(task), dict(os.environ)
        os.environ.update(self._environment(task))
        try:
            with Agent.from_env() as agent:
                value = run_as_task(self._functions[task].call, agent, RunnerProxy(self._faults.serve))
                self._parent_results[task] = Result(value, error=None, exit_code=0, output="")
        finally:
            os.environ.clear()
            os.environ.update(saved_environment)
        return self._parent_results[task].value

    def kill(self, task: str, signal: int = signals.SIGKILL) -> None:
        """Send a signal to a task. If the task dies, that does not count as a failure.

        Args:
            task: The task's name, such as "/job:worker/task:0".
            signal: The signal to send. For SIGKILL, the call waits until the process has exited.

        Raises:
            InvalidArgumentError: The task has not been started, or the signal does not exist.
        """
        self._faults.kill(task, signal)

    def restart(self, task: str) -> None:
        """Kill a task if it is running, and start it in a new process. Only the last process's outcome counts.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Raises:
            InvalidArgumentError: The task is not in `jobs`.
            FailedPreconditionError: The runner has not been started, or has already been joined or closed.
        """
        self._check_running()
        self._faults.restart(task)

    def pause(self, task: str) -> None:
        """Freeze a task with SIGSTOP, and wait until its process has stopped.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Raises:
            InvalidArgumentError: The task has not been started.
        """
        self._faults.pause(task)

    def resume(self, task: str) -> None:
        """Continue a paused task with SIGCONT.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Raises:
            InvalidArgumentError: The task has not been started.
        """
        self._faults.resume(task)

    def partition(
        self, tasks: str | Iterable[str], others: str | Iterable[str] | None = None, *, keep_coordinator: bool = False
    ) -> None:
        """Silently drop all traffic between `tasks` and `others`, and between `tasks` and the coordinator.

        Partitions add up until `heal` is called, and also apply to a task that is started or restarted later. The
        runner's own `agent` always reaches the coordinator.

        Args:
            tasks: The name or names of the tasks to cut off. They can still reach each other.
            others: The tasks on the coordinator's side. By default, they are all the remaining tasks.
            keep_coordinator: Whether `tasks` can still reach the coordinator.

        Raises:
            InvalidArgumentError: `tasks` is empty, or a task is not in `jobs` or is on both sides.
            FailedPreconditionError: The runner is not running, or `isolate_network` is not set.
        """
        self._check_running()
        self._faults.partition(tasks, others, keep_coordinator)

    def heal(self) -> None:
        """Remove all partitions. Connections that have not timed out continue where they stopped.

        Raises:
            FailedPreconditionError: The runner is not running, or `isolate_network` is not set.
        """
        self._check_running()
        self._faults.heal()

    def pid(self, task: str) -> int:
        """Look up a task's process id.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Returns:
            The id of the task's most recent process.

        Raises:
            InvalidArgumentError: The task has not been started.
        """
        return self._supervisor.child(task).pid

    def exit_code(self, task: str) -> int | None:
        """Look up the exit status of a task's most recent process.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Returns:
            The exit status, or -N if signal N killed the process, or None if it is still running.

        Raises:
            InvalidArgumentError: The task has not been started.
        """
        return self._supervisor.child(task).exit_code

    def is_alive(self, task: str) -> bool:
        """Check whether a task has a process that has not exited.

        Args:
            task: The task's name, such as "/job:worker/task:0".

        Returns:
            True if the task is running or paused, and False if it has ended or has not been started.

        Raises:
            InvalidArgumentError: The task is not in `jobs`.
        """
        return self._faults.checked_task(task) in self._supervisor.running

    def join(self, timeout: float | None = DEFAULT_TIMEOUT_S, check: bool = True) -> dict[str, Result]:
        """Wait until every started task has ended, and return the results.

        The error of a failure or a timeout has the partial results as `.results` and the report's text as `.report`.

        Args:
            timeout: Seconds to wait, or None for no limit. A timeout raises an error even if `check` is false.
            check: Whether to raise the first failure. The other tasks then get 3 seconds to end before they are
                stopped. If false, each failure is returned in its task's `Result.error`.

        Returns:
            A dict from each task's name to its `Result`.

        Raises:
            Exception: The first exception that a task raised, with a report on all tasks as a note.
            UnavailableError: A process crashed or exited before its function returned.
            DeadlineExceededError: The time ran out. The message has the stacks of the tasks that were still running.
            FailedPreconditionError: The runner has not been started, or has already been joined or closed.
        """
        self._check_running()
        supervisor, deadline = self._supervisor, deadline_for(self._fn, timeout)

        def is_done() -> bool:
            return not self._faults.unfinished

        def grace_s() -> float | None:
            """Return how much longer the remaining tasks may run, or None if nothing has started a grace period."""
            unfinished = self._faults.unfinished
            ended = [process for task, process in supervisor.children.items() if task not in unfinished]
            if check and any(map(has_failed, ended)):
                return FAILURE_GRACE_S
            return self._chief_grace_s if any(process.task == CHIEF for process in ended) else None

        try:
            wait_intervals = deadline.wait_intervals(lambda: fold_tasks(set(supervisor.running)))
            if not any(
                supervisor.wait(lambda: is_done() or grace_s() is not None, wait_s) for wait_s in wait_intervals
            ):
                self._stop_running_tasks(deadline.timeout)
            elif not any(supervisor.wait(is_done, wait_s) for wait_s in grace_intervals(deadline, grace_s() or 0)):
                self._stop_running_tasks(timed_out_s=None)
        finally:
            self._close()
        with self._stop_lock:
            processes = {task: supervisor.children[task] for task in self._tasks if task in supervisor.children}
            return collect_results(processes, self._timed_out_s, check) | self._parent_results

    def __enter__(self) -> Self:
        self._is_in_with_block = True
        self._start_tasks()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_in_with_block = False
        self._close()

    def _start_tasks(self) -> None:
        if self._resources is not None:
            return
        if self._isolates_network:
            self._resources = IsolatedResources(self._jobs)
            self._network = self._resources.network
        else:
            self._resources = LaunchResources(self._jobs)
        try:
            with self._faults.lock:
                self._faults.enable(self._network)
                for task in self._tasks:
                    if task not in self._late:
                        self._supervisor.start(task)
        except BaseException:
            self.__exit__()
            raise
        if self._run_time.is_finite:
            self._run_time_timer = threading.Timer(
                self._run_time.timeout, self._stop_running_tasks, [self._run_time.timeout]
            )
            self._run_time_timer.daemon = True
            self._run_time_timer.start()

    def _stop_running_tasks(self, timed_out_s: float | None) -> None:
        """Capture the stacks of the running tasks and stop them. Called by `join` and by the `max_run_time` timer.

        Args:
            timed_out_s: The timeout that expired, or None if a grace period ended.
        """
        with self._stop_lock:
            self._faults.disable()
            self._supervisor.disable_restarts()
            if running := [self._supervisor.children[task] for task in set(self._supervisor.running)]:
                self._timed_out_s = timed_out_s
                capture_stacks(running)
                self._supervisor.stop(SIGTERM_GRACE_S)

    def _close(self) -> None:
        """Kill all tasks. Inside a `with` block the coordinator keeps running, so keys can be read after `join`."""
        self._is_closed = True
        if self._run_time_timer is not None:
            self._run_time_timer.cancel()
        self._faults.disable()
        self._supervisor.stop()
        if self._resources is not None and not self._is_in_with_block:
            self._resources.close()

    def _spawn(self, task: str, on_exit: Callable[[Child], None]) -> TaskProcess:
        environment = self._environment(task)
        prefix = self._network.command_prefix(task) if self._network else []
        process = TaskProcess(
            task, environment, len(self._tasks), on_exit, self._supervisor.changed, self._faults.serve, prefix
        )
        process.submit(self._functions[task], environment={}, is_last=True)
        return process

    def _environment(self, task: str) -> dict[str, str]:
        return self._checked_resources().environment(task, self._clusters.get(task)) | self._env

    def _checked_resources(self) -> LaunchResources:
        if self._resources is None:
            raise errors.FailedPreconditionError("This runner has not been started. Use `with`, or call start().")
        return self._resources

    def _check_running(self) -> None:
        self._checked_resources()
        if self._is_closed:
            raise errors.FailedPreconditionError("This runner has already been joined or closed. Make a new one.")

    def _checked_idle_task(self, task: str) -> str:
        """Return a task's canonical name, or raise if the task cannot be started now."""
        self._check_running()
        if self.is_alive(task):
            raise errors.FailedPreconditionError(f"{task} is running. To replace it, call restart().")
        return self._faults.checked_task(task)


def run(
    fn: Callable[..., Any],
    jobs: Mapping[str, int],
    *,
    args: Sequence[Any] = (),
    env: Mapping[str, str] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT_S,
    isolate_network: bool = False,
) -> dict[str, Any]:
    """Run a function in one new process for each task, and return the values.

    ```python
    import eagerly as eg


    def count_tasks(task):
        task.agent.insert(f"present/{task.index}", "")
        task.agent.barrier("inserted")
        return len(task.agent.list("present"))


    assert list(eg.testing.run(count_tasks, {"worker": 2}).values()) == [2, 2]
    ```

    Args:
        fn: The function, which is called as `fn(task, *args)` with a `Task`. It may be a closure or a coroutine
            function. It, its arguments and its return value must be picklable.
        jobs: The number of tasks in each job, such as `{"worker": 2}`.
        args: Additional positional arguments for `fn`.
        env: Additional environment variables for every process.
        timeout: Seconds to wait for all tasks, including their start-up, or None for no limit.
        isolate_network: Whether each task gets a network namespace and an address of its own, so that the network can
            be partitioned. The tasks then reach only each other and the coordinator. It needs Linux.

    Returns:
        A dict from each task's name to the value that `fn` returned there, or to None if `task.runner` killed the task.

    Raises:
        Exception: The first exception that a task raised, with a report on all tasks as a note.
        UnavailableError: A process crashed or exited before its function returned.
        DeadlineExceededError: The time ran out. The message has the stacks of the tasks that were still running.
    """
    Deadline(timeout)  # Reject an invalid timeout before any process starts.
    with MultiProcessRunner(fn, jobs, args=args, env=env, isolate_network=isolate_network) as runner:
        return {task: result.value for task, result in runner.join(timeout).items()}
