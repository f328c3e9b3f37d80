"""`JobExecutor`, which runs each submitted function on whichever task of a job is free.

A *step* is one submitted function call. Steps wait in one queue. Each task of the job has a thread that takes a step
from the queue, runs it to its end with `steps.py`, and takes the next. So a slow task holds one step and no more.

A task's thread takes steps only while the task is connected. If the task is lost during a step, the thread puts the
step back at the front of the queue, and then tries to reconnect. A further thread, the monitor, starts a thread for
each task that joins, and fails the queued steps when the context closes or the job has been unreachable for too long.
"""

import collections
import concurrent.futures
import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from eagerly.contexts.steps import Step, StepRunner, TransferError
from eagerly.contexts.workers import Workers
from eagerly.runtime.state import CURRENT, ROOT
from eagerly.runtime.topology import PhysicalDevice, Topology
from eagerly.streams import failures
from eagerly.streams.remote import RemoteStream
from eagerly_core import errors
from eagerly_core.cluster.names import DeviceName, TaskName
from eagerly_core.network import forks
from eagerly_core.transport.describe import describe
from eagerly_core.waiting import Deadline, longest_wait_interval_s

P = ParamSpec("P")
R = TypeVar("R")

MAX_ATTEMPTS = 10
"""How often one step is started. Without a limit, a step that crashes its worker would crash every restarted worker."""
POLL_INTERVAL_S = 0.5
"""How often a lost task is probed, and how often an idle thread checks whether its task is still connected."""

_log = logging.getLogger("eagerly")


@dataclass
class _Submission:
    """A step, its future, and the number of times that it has been started."""

    step: Step
    future: Future[Any]
    attempts: int = 0


class JobExecutor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` that runs traced functions on the tasks of one job.

    Get one from `Context.executor`. Any thread may use it. Each task runs one submitted call, or *step*, at a time.
    If a task is lost, its step runs again on another task, so each step runs at least once.

    Args:
        job: The job's name.
        workers: The context's streams to its workers.
        topology: The context's devices.
        max_pending: The number of steps that may be queued or running.
        worker_timeout: Seconds for which queued steps wait while no task of the job is connected, or None for no limit.
    """

    def __init__(
        self, job: str, workers: Workers, topology: Topology, max_pending: int, worker_timeout: float | None
    ) -> None:
        self._job, self._workers, self._topology = job, workers, topology
        self._max_pending, self._worker_timeout = max_pending, worker_timeout
        self._runner = StepRunner(topology)
        self._own_thread = threading.local()  # Has the attribute `is_marked` on the executor's threads.
        # The lock guards the three attributes after the conditions. A future is never completed while it is held,
        # because that runs the user's callbacks.
        self._lock = threading.RLock()
        self._step_queued = threading.Condition(self._lock)
        self._step_finished = threading.Condition(self._lock)
        self._queue = collections.deque[_Submission]()
        self._running = 0
        self._is_shut_down = False
        self._start_thread("eagerly-executor-monitor", self._monitor)

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Queue a call of a function, first waiting for room if `max_pending` steps are unfinished.

        Args:
            fn: A function that `eagerly.function` has wrapped or could wrap. It is traced once for each signature, and
                its ops run as if the call were in the device scope of the chosen task.
            *args: Tensors, variables, NumPy arrays and plain values, which may be nested. The step gets the values that
                the tensors and arrays have now.
            **kwargs: Keyword arguments of the same types.

        Returns:
            A future that is done when all of the step's ops, including its updates of variables, have finished. Its
                result is the function's, with each tensor copied to the client. If tracing or an op fails, or a task
                that holds one of the step's inputs is lost, the future has that error.

        Raises:
            InvalidTypeError: `fn` is not callable, or an argument cannot be passed to a traced function.
            FailedPreconditionError: The executor is shut down, its context is closed, or a function is being traced.
            ResourceExhaustedError: The queue is full, and the caller is a future's callback, which must not wait.
        """
        if forks.is_forked():
            raise forks.forked_error()
        if not callable(fn):
            raise errors.InvalidTypeError(f"submit() takes a function and then its arguments, not {fn!r}.")
        if CURRENT.get().trace is not None:
            raise errors.FailedPreconditionError("A traced function cannot submit a step. Call submit() outside it.")
        submission = _Submission(Step(fn, args, kwargs), Future())
        hash(submission.step.structure)  # This raises for an argument that cannot be part of a signature.
        with self._lock:
            # A future's callback runs while its own step still counts as running, so it is limited by the queue alone.
            is_callback = self._is_own_thread()
            while self._is_open() and (len(self._queue) if is_callback else self._unfinished()) >= self._max_pending:
                if is_callback:
                    raise errors.ResourceExhaustedError(
                        f"The executor has {self._max_pending:,} queued steps, and a future's callback cannot wait "
                        "for room. Submit from another thread, or raise max_pending."
                    )
                self._step_finished.wait(longest_wait_interval_s())
            if not self._is_open():
                raise errors.FailedPreconditionError(
                    "This executor is shut down, or its context is closed. Get another from Context.executor()."
                )
            self._queue.append(submission)
            self._step_queued.notify()
        return submission.future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse further steps, and end the executor's threads once the submitted steps have finished.

        The errors of failed steps are not raised here. Read them from the futures.

        Args:
            wait: Whether to wait for the submitted steps. A call from a future's callback never waits.
            cancel_futures: Whether to cancel the steps that have not started.
        """
        if forks.is_forked():
            return
        with self._lock:
            self._is_shut_down = True
            cancelled = [submission for submission in self._queue if cancel_futures and not submission.attempts]
            if cancelled:
                self._queue = collections.deque(submission for submission in self._queue if submission.attempts)
            self._step_queued.notify_all()
            self._step_finished.notify_all()
        for submission in cancelled:
            submission.future.cancel()
            submission.future.set_running_or_notify_cancel()  # `concurrent.futures.wait` needs this to see the change.
        self._workers.group.changed.notify_all()
        with self._lock:
            while wait and self._unfinished() and not self._is_own_thread():
                self._step_finished.wait(longest_wait_interval_s())

    def __repr__(self) -> str:
        return f"<JobExecutor of /job:{self._job}, {self._unfinished()} unfinished steps>"

    def _is_open(self) -> bool:
        return not (self._is_shut_down or self._topology.is_closed)

    def _unfinished(self) -> int:
        with self._lock:
            return len(self._queue) + self._running

    def _has_ended(self) -> bool:
        """Return whether no step is unfinished and none can be submitted, so that the threads should exit."""
        return not self._is_open() and not self._unfinished()

    def _is_own_thread(self) -> bool:
        return hasattr(self._own_thread, "is_marked")

    def _start_thread(self, name: str, target: Callable[..., None], *args: object) -> None:
        def run() -> None:
            self._own_thread.is_marked = True
            CURRENT.set(ROOT.with_contexts((self._topology.key,)))
            target(*args)

        threading.Thread(target=run, name=name, daemon=True).start()

    def _streams(self) -> dict[TaskName, RemoteStream]:
        return {task: stream for task, stream in self._workers.streams.copy().items() if task.job == self._job}

    def _monitor(self) -> None:
        """Start a thread for each new task, and fail the queued steps if nothing can run them."""
        served: set[TaskName] = set()
        deadline = Deadline(self._worker_timeout)
        while not self._has_ended():
            streams = self._streams()
            for task in streams.keys() - served:
                served.add(task)
                self._start_thread("eagerly-executor", self._serve, task)
            if self._topology.is_closed:
                self._fail_queued(errors.CancelledError, "The context was closed before this step could finish.")
            elif not self._queue or any(stream.is_connected for stream in streams.values()):
                deadline = Deadline(self._worker_timeout)
            elif not deadline.remaining:
                self._fail_queued(
                    errors.UnavailableError,
                    f"No task of /job:{self._job} has been reachable for {deadline.timeout:g} s. Start a worker, or "
                    "give the executor a longer worker_timeout.",
                )
            self._workers.group.changed.wait_for(
                lambda: self._streams().keys() - served or self._has_ended(), POLL_INTERVAL_S
            )

    def _fail_queued(self, error_class: type[errors.EagerlyError], message: str) -> None:
        while submission := self._take():
            self._finish(submission, error=error_class(message))

    def _serve(self, task: TaskName) -> None:
        """Run steps on a task whenever it is connected, until the executor ends. Runs on the task's own thread."""
        while not self._has_ended():
            with self._lock:
                if not self._queue and self._device_of(task):
                    self._step_queued.wait(POLL_INTERVAL_S)
                device = self._device_of(task)
                if device is None:
                    self._step_queued.notify()  # This thread may have been woken for a step that it cannot take.
            if device is None:
                self._await_connection(task)
            elif submission := self._take():
                self._attempt(submission, device)
                del submission  # An idle thread must not keep the last step's arguments and result alive.

    def _device_of(self, task: TaskName) -> PhysicalDevice | None:
        """Return a task's first device, or None if the task is not connected."""
        stream = self._workers.streams.get(task)
        if stream is None or not stream.is_connected:
            return None
        return next((device for device in self._topology.remote if device.stream is stream), None)

    def _await_connection(self, task: TaskName) -> None:
        """Wait a short time for a task to connect. If it is lost and its address answers again, open a new stream."""
        if self._workers.group.changed.wait_for(lambda: self._device_of(task) or self._has_ended(), POLL_INTERVAL_S):
            return
        stream = self._workers.streams.get(task)
        if stream is not None and stream.failure and not self._topology.is_closed:
            # The probe comes first because each attempt to reconnect clears the caches that other steps are using.
            with contextlib.suppress(errors.EagerlyError):
                if describe(stream.address, self._workers.group.credentials).task == stream.task:
                    self._workers.refresh(DeviceName(task.job, 0, task.number), for_use=True)

    def _take(self) -> _Submission | None:
        """Remove the first step that is not cancelled from the queue and count it as running, if there is one."""
        with self._lock:
            while self._queue:
                submission = self._queue.popleft()
                if submission.attempts or submission.future.set_running_or_notify_cancel():
                    submission.attempts += 1
                    self._running += 1
                    return submission
                self._step_finished.notify_all()
            return None

    def _attempt(self, submission: _Submission, device: PhysicalDevice) -> None:
        """Run a step once, and then either complete its future or queue it again."""
        try:
            result = self._runner.run(submission.step, device)
        except BaseException as raised:  # Tracing runs the user's code, which may even raise SystemExit.
            error = raised.error if isinstance(raised, TransferError) else raised
            if device.stream.failure and isinstance(error, errors.EagerlyError):
                self._retry(submission, failures.read(device.stream.failure))
            elif isinstance(raised, TransferError):
                self._retry(submission, raised.error)
            else:
                self._finish(submission, error=error)
        else:
            self._finish(submission, result)

    def _retry(self, submission: _Submission, cause: errors.EagerlyError) -> None:
        """Put a step back at the front of the queue, or fail it if it has had all of its attempts."""
        if submission.attempts >= MAX_ATTEMPTS:
            cause.add_note(f"The executor started this step {MAX_ATTEMPTS} times, and lost a task or a link each time.")
            self._finish(submission, error=cause)
            return
        _log.info("A step will run again. %s", cause)
        with self._lock:
            self._running -= 1
            self._queue.appendleft(submission)
            self._step_queued.notify()

    def _finish(self, submission: _Submission, result: Any = None, error: BaseException | None = None) -> None:
        """Complete a running step's future, and only then stop counting the step, so that `shutdown` waits for it."""
        try:
            if error is None:
                submission.future.set_result(result)
            else:
                submission.future.set_exception(error)
        finally:
            with self._lock:
                self._running -= 1
                self._step_finished.notify_all()
