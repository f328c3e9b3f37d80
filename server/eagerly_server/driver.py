"""Decides which thread steps an engine: the I/O thread for small work, and the driver's own thread for the rest.

An *engine* is the state machine that runs one client's instructions, and a *step* is a short piece of its work. A step
is *inline* if it runs on the I/O thread, which serves all of the process's connections and so must never be held up.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from eagerly_core.errors import EagerlyError, InvalidArgumentError, ResourceExhaustedError
from eagerly_protos.worker_pb2 import Batch
from eagerly_server.engine import limits
from eagerly_server.engine.budgets import Budget
from eagerly_server.engine.engine import Engine, Status
from eagerly_server.engine.events import RunBatch, Stop
from eagerly_server.engine.host import EngineHost
from eagerly_server.engine.interpreter import BlockingOp

_AWAITING_EVENT = (Status.IDLE, Status.WAITING, Status.MEMORY_PRESSURE)


class Driver:
    """Owns an engine and the thread that steps it. No method blocks.

    To give the engine an event, append it to `inbox`. Then call `run_inline` on the I/O thread, or `wake` on any other.
    One lock guards the engine and `_outcome`. Only the driver's thread waits for that lock, and only for the length of
    an inline step. Each blocking op gets a short-lived thread, which touches nothing but `inbox`.

    Args:
        task: The task's name, for error messages.
        host: Receives the engine's output, on whichever thread steps it.
        on_error: Called on the driver's thread if the program is malformed or exceeds a limit. The engine has ended.
        on_exit: Called last on the driver's thread, after `stop` or an error, once the engine's values are freed.
        budget: The worker's memory limit, if it has one.
        observe_batch_seconds: Called with the duration of each batch, on whichever thread steps the engine.

    Attributes:
        engine: For reading figures from any thread: `ops`, `open_transfers`, `counters`, `cached` and `describe`.
        inbox: The events that the engine has not taken yet. Any thread may append to it.
        wake_effect: Wakes the driver's thread like `wake`, but runs no Python code, so Ctrl-C cannot interrupt it.
        thread: The driver's thread.
    """

    def __init__(
        self,
        task: str,
        host: EngineHost,
        *,
        on_error: Callable[[EagerlyError], object],
        on_exit: Callable[[], object] = lambda: None,
        budget: Budget | None = None,
        observe_batch_seconds: Callable[[float], None] | None = None,
    ) -> None:
        self.engine = Engine(task, host, self._start_blocking_op, time.monotonic, budget, observe_batch_seconds)
        self.inbox = self.engine.inbox
        self._on_error, self._on_exit = on_error, on_exit
        self._lock = threading.Lock()
        self._wakeups = SimpleQueue[None]()
        self.wake_effect = partial(self._wakeups.put, None)
        self._idle_callbacks = deque[Callable[[], object]]()
        self._submitted_bytes = 0
        self._outcome: Status | EagerlyError | None = None  # Why the engine has ended, if it has.
        self._has_exited = False
        self.thread = threading.Thread(target=self._serve, name="eagerly-engine", daemon=True)
        self.thread.start()

    def submit(self, batch: Batch, size_bytes: int) -> None:
        """Append a batch from a remote client to `inbox`. Only one thread at a time may call this.

        Raises:
            ResourceExhaustedError: The batches that have not started exceed `limits.MAX_QUEUED_BYTES`.
        """
        self._submitted_bytes += size_bytes
        if self._submitted_bytes - self.engine.started_bytes > limits.MAX_QUEUED_BYTES:
            raise ResourceExhaustedError("The client has sent far more than its credit")
        self.inbox.append(RunBatch(batch, size_bytes))

    def wake(self) -> None:
        """Have the driver's thread step the engine. This takes no lock, so it is safe on a user's thread."""
        if self._has_exited:  # Nothing will take these events, and they may hold tensors.
            self.inbox.clear()
        elif self._wakeups.empty():
            self._wakeups.put(None)

    def run_inline(self) -> None:
        """Do one step of cheap work on the calling thread, which saves a thread switch.

        The driver's thread is woken for any work that remains. Never call this on a user's thread, where a signal
        handler could interrupt the step.
        """
        if self._lock.acquire(blocking=False):
            try:
                if self._step(inline=True) in _AWAITING_EVENT and not self._idle_callbacks:
                    return
            finally:
                self._lock.release()
        self.wake()

    def call_when_idle(self, callback: Callable[[], object]) -> None:
        """Call the callback once no op is queued or waiting for an operand, or the engine has ended.

        It runs on the driver's thread, or on the calling thread if the driver's has exited.
        """
        self._idle_callbacks.append(callback)
        self.wake()
        if self._has_exited:
            self._notify_idle(len(self._idle_callbacks))

    def stop(self) -> None:
        """End the engine after the kernel that is running. Blocking ops in progress are left to finish."""
        self.inbox.append(Stop())
        self.wake()

    def _step(self, inline: bool) -> Status:
        """Step the engine unless it has ended, and record the reason if it ends now. The caller holds the lock."""
        if self._outcome is None:
            try:
                if (status := self.engine.step(inline)) is not Status.STOPPED:
                    return status
                self._outcome = status
            except EagerlyError as error:
                self._outcome = error.with_traceback(None)  # The traceback's frames hold tensors.
            except Exception as error:
                self._outcome = InvalidArgumentError(f"The program is malformed ({str(error)[:200]})")
        return Status.STOPPED

    def _serve(self) -> None:
        status = Status.IDLE
        while status is not Status.STOPPED:
            if status is not Status.MORE_WORK:
                self._wakeups.get()
            while not self._wakeups.empty():  # One step answers every wakeup so far.
                self._wakeups.get()
            # An idle result applies only to the callbacks that were added before the step. A later one may be waiting
            # for events that the step did not see.
            callback_count = len(self._idle_callbacks)
            with self._lock:
                status = self._step(inline=False)
            if status is Status.IDLE:
                self._notify_idle(callback_count)
        self._has_exited = True
        self.engine.close()
        if isinstance(self._outcome, EagerlyError):
            self._on_error(self._outcome)
        self._notify_idle(len(self._idle_callbacks))
        self._on_exit()

    def _notify_idle(self, count: int) -> None:
        for _ in range(count):
            try:
                callback = self._idle_callbacks.popleft()
            except IndexError:  # After the exit, `call_when_idle` takes callbacks too.
                return
            callback()

    def _start_blocking_op(self, run_kernel: BlockingOp) -> None:
        def run() -> None:
            self.inbox.append(run_kernel())
            self.wake()

        threading.Thread(target=run, name="eagerly-blocking-op", daemon=True).start()
