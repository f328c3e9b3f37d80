"""MultiProcessRunner: one function, one process for each task, and the faults that a test can stage."""

import os
import signal as signals
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from eagerly.multiprocess.results import Result, collect_results, has_failed
from eagerly.multiprocess.task import run_as_task
from eagerly.multiprocess.task_process import TaskFunction, TaskProcess, capture_stacks
from eagerly.processes.children import Child
from eagerly.processes.launch import CHIEF, LaunchResources, tasks_by_rank
from eagerly.processes.supervisor import Supervisor
from eagerly_coordination.agent.blocking import Agent
from eagerly_core import errors
from eagerly_core.cluster.names import canonical_task, fold_tasks
from eagerly_core.cluster.spec import ClusterSpec, Jobs
from eagerly_core.waiting import Deadline

DEFAULT_TIMEOUT_S = 200.0
# After a failure: long enough for the coordinator to tell the others of a crash, and for them to say so.
FAILURE_GRACE_S = 3.0
SIGTERM_GRACE_S = 2.0


class MultiProcessRunner:
    """Runs `fn(task, *args)` once for each task of `jobs`, each in a fresh process. `with` starts and cleans up.

    Tasks in `late` wait for `start_task` or `run_in_parent`. A task that exits with an error is started again, up
    to `max_restarts` times. After `max_run_time` all are killed, whether or not anybody is joining. If there is a
    job called 'chief', the other tasks are stopped `chief_grace` seconds after it ends, which is no failure.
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
    ) -> None:
        self._tasks = tasks_by_rank(jobs)
        self._jobs = jobs
        self._fn = fn
        self._functions = dict.fromkeys(self._tasks, TaskFunction(fn, args))
        self._clusters: dict[str, ClusterSpec] = {}
        self._env = dict(env or {})
        self._late = set(map(self._checked_task, late))
        self._run_time = Deadline(max_run_time)
        self._chief_grace_s = chief_grace
        self._supervisor = Supervisor(self._spawn, max_restarts)
        self._resources: LaunchResources | None = None
        self._run_time_timer: threading.Timer | None = None
        self._stop_lock = threading.Lock()
        self._timed_out_s: float | None = None
        self._parent_results: dict[str, Result] = {}
        self._start_was_called = self._is_in_with_block = self._is_closed = False

    @property
    def agent(self) -> Agent:
        """The parent's agent, which shares the tasks' keys and is no member."""
        return self._checked_resources().agent

    def start(self) -> Self:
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
        """Starts a task that is late or has ended, perhaps with a function or a cluster that only it sees."""
        task = self._checked_idle_task(task)
        if fn is not None or args is not None:
            self._functions[task] = TaskFunction(fn or self._fn, () if args is None else args)
        if cluster is not None:
            self._clusters[task] = ClusterSpec(cluster)
        self._supervisor.start(task)

    def run_in_parent(self, task: str) -> Any:
        """Runs a late task in this thread, as for a debugger, with its environment set for so long."""
        task, saved_environment = self._checked_idle_task(task), dict(os.environ)
        os.environ.update(self._environment(task))
        try:
            with Agent.from_env() as agent:
                self._parent_results[task] = Result(run_as_task(self._functions[task].call, agent), None, 0, "")
        finally:
            os.environ.clear()
            os.environ.update(saved_environment)
        return self._parent_results[task].value

    def kill(self, task: str, signal: int = signals.SIGKILL) -> None:
        """The task's death is then no failure. For SIGKILL, this returns once the process has gone."""
        process = self._supervisor.child(task)
        process.was_killed_on_request |= process.exit_code is None
        if signal == signals.SIGKILL:
            self._supervisor.kill(task)
        else:
            process.signal(signal)

    def restart(self, task: str) -> None:
        """Kills the task if it is running, and starts its next incarnation. Only the last one's outcome counts."""
        self._check_running()
        self._supervisor.start(self._checked_task(task))

    def pause(self, task: str) -> None:
        self._supervisor.child(task).pause()

    def resume(self, task: str) -> None:
        self._supervisor.child(task).resume()

    def pid(self, task: str) -> int:
        return self._supervisor.child(task).pid

    def exit_code(self, task: str) -> int | None:
        """None while the task is running."""
        return self._supervisor.child(task).exit_code

    def is_alive(self, task: str) -> bool:
        return self._checked_task(task) in self._supervisor.running

    def join(self, timeout: float | None = DEFAULT_TIMEOUT_S, check: bool = True) -> dict[str, Result]:
        """Waits for every task, and gives each one's result by name.

        With `check`, the first failure soon stops the other tasks, and is raised here. A time-out is always raised.
        Either error has the partial results as `.results`.
        """
        self._check_running()
        supervisor, deadline = self._supervisor, Deadline(timeout)

        def is_done() -> bool:
            return not supervisor.running

        def grace_s() -> float | None:
            ended = [process for task, process in supervisor.children.items() if task not in supervisor.running]
            if check and any(map(has_failed, ended)):
                return FAILURE_GRACE_S
            return self._chief_grace_s if any(process.task == CHIEF for process in ended) else None

        try:
            wait_intervals = deadline.slices(lambda: fold_tasks(set(supervisor.running)))
            if not any(
                supervisor.wait(lambda: is_done() or grace_s() is not None, wait_s) for wait_s in wait_intervals
            ):
                self._stop_running_tasks(deadline.timeout)
            elif not supervisor.wait(is_done, min(grace_s() or 0, deadline.remaining)):
                self._stop_running_tasks(None)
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
        self._resources = LaunchResources(self._jobs)
        try:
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
        with self._stop_lock:
            self._supervisor.disable_restarts()
            if running := [self._supervisor.children[task] for task in set(self._supervisor.running)]:
                self._timed_out_s = timed_out_s
                capture_stacks(running)
                self._supervisor.stop(SIGTERM_GRACE_S)

    def _close(self) -> None:
        """Inside a `with` block the coordinator stays, so that the keys can be read after the join."""
        self._is_closed = True
        if self._run_time_timer is not None:
            self._run_time_timer.cancel()
        self._supervisor.stop()
        if self._resources is not None and not self._is_in_with_block:
            self._resources.close()

    def _spawn(self, task: str, on_exit: Callable[[Child], None]) -> TaskProcess:
        environment = self._environment(task)
        process = TaskProcess(task, environment, len(self._tasks), on_exit, self._supervisor.changed)
        process.submit(self._functions[task], {}, is_last=True)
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

    def _checked_task(self, task: str) -> str:
        if canonical_task(task) not in self._tasks:
            raise errors.InvalidArgumentError(f"{task} is not one of this runner's tasks, {fold_tasks(self._tasks)}.")
        return canonical_task(task)

    def _checked_idle_task(self, task: str) -> str:
        self._check_running()
        if self.is_alive(task):
            raise errors.FailedPreconditionError(f"{task} is running. To replace it, call restart().")
        return self._checked_task(task)


def run(
    fn: Callable[..., Any],
    jobs: Mapping[str, int],
    *,
    args: Sequence[Any] = (),
    env: Mapping[str, str] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT_S,
) -> dict[str, Any]:
    """Runs `fn(task, *args)` in one process for each task, and gives what each returned, or raises."""
    Deadline(timeout)
    with MultiProcessRunner(fn, jobs, args=args, env=env) as runner:
        return {task: result.value for task, result in runner.join(timeout).items()}
