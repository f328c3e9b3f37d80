"""The engine's queue, and the loop that works through it."""

import contextvars
import functools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from eagerly_core.bells import Bell
from eagerly_core.errors import ResourceExhaustedError
from eagerly_core.execution.programs import WINDOW
from eagerly_core.execution.transfers import Key
from eagerly_core.tallies import Tally
from eagerly_protos.worker_pb2 import Abandon, Batch, Cancel, Description
from eagerly_server.engine import limits
from eagerly_server.engine.budgets import Budget
from eagerly_server.engine.interpreter import Interpreter, StoppedError, Surroundings
from eagerly_server.engine.memory import MemoryCounter


class Engine:
    """Any thread may call any method, and none but `serve`, `await_event` and `drain` blocks.

    After `submit` or `arrive`, call `attend`.
    """

    def __init__(
        self,
        task: str,
        surroundings: Surroundings,
        budget: Budget | None = None,
        batch_times: Tally | None = None,
        pull: Callable[[], Batch | None] = lambda: None,
        every_s: float | None = None,
    ) -> None:
        """`pull` is asked for a batch whenever there is nothing else to do, and at least every `every_s` seconds."""
        self.bell = Bell(every_s)
        self._surroundings = surroundings
        self._batch_times = batch_times or Tally()
        self._pull = pull
        self._interpreter = Interpreter(task, surroundings, budget, self)
        self._actions = deque[Callable[[], object]]()
        self._batches = deque[tuple[Batch, int]]()
        self._running = threading.Lock()
        self._has_heavy_work = False  # Some may be parked, and any arrival may set it going.
        self._ending: Exception | None = None
        self._issued = self._reported = self._submitted_bytes = self._started_bytes = 0
        self._idle: threading.Event | None = None
        self._in_own_context = contextvars.Context().run  # So that kernels see nothing of the thread that runs them.
        self._in_own_context(np.seterr, all="ignore")

    @property
    def ops(self) -> int:
        return self._interpreter.ops

    @property
    def open_transfers(self) -> int:
        return len(self._interpreter.receives)

    def counters(self) -> Counter[str]:
        it = self._interpreter
        return Counter(ops=it.ops, sent=it.bytes_sent, received=it.bytes_received)

    def cached(self) -> Counter[str]:
        return Counter(
            kernels=len(self._interpreter.scope.definitions.all), functions=len(self._interpreter.scope.parts)
        )

    def submit(self, batch: Batch, size_bytes: int) -> None:
        """From one thread at a time."""
        self._submitted_bytes += size_bytes
        if self._submitted_bytes - self._started_bytes > limits.MAX_QUEUED_BYTES:
            raise ResourceExhaustedError("The client has sent far more than its credit")
        self._batches.append((batch, size_bytes))

    def arrive(self, source: int, key: Key, value: Any) -> None:
        self._actions.append(functools.partial(self._interpreter.receives.arrive, source, key, [value]))

    def attend(self) -> None:
        """Has the work begun. If it is light, this thread does it, which is quicker than waking the engine's own."""
        if self._running.acquire(blocking=False):
            try:
                if not self._ending and self._in_own_context(self._work, True):
                    return
            except Exception as error:
                self._ending = error
            finally:
                self._running.release()
        self.bell.ring()

    def post(self, action: Callable[[], object]) -> None:
        self._actions.append(action)
        self.bell.ring()

    def await_event(self) -> None:
        while not self._actions:
            self.bell.wait()
        self._actions.popleft()()

    def abandon(self, notice: Abandon) -> None:
        self.post(functools.partial(self._interpreter.receives.abandon, notice))

    def cancel(self, notice: Cancel) -> None:
        self._interpreter.cancel(notice)

    def drain(self, timeout_s: float) -> None:
        """Waits until nothing is queued or parked."""
        self._idle = threading.Event()
        self.bell.ring()
        self._idle.wait(timeout_s)

    def stop(self) -> None:
        self._interpreter.stop()
        self.post(_stop)
        if self._idle is not None:
            self._idle.set()

    def describe(self, memory: MemoryCounter) -> Description.Context:
        interpreter = self._interpreter
        values = interpreter.scope.stored_values()
        description = Description.Context(tensors=len(values), bytes=memory.add(values))
        if activity := interpreter.running or interpreter.errand:
            description.op, description.op_age = activity[0].label, time.monotonic() - activity[1]
        elif waiting_since := interpreter.receives.waiting_since():
            description.op, description.op_age = "receive", time.monotonic() - waiting_since
        return description

    def serve(self) -> None:
        """Runs until stopped, and raises if a program is malformed."""
        try:
            while True:
                with self._running:
                    if self._ending:
                        raise self._ending
                    self._in_own_context(self._work, False)
                self.bell.wait()
        except StoppedError:
            pass
        finally:
            with self._running:
                self._ending = StoppedError()
                self._interpreter.clear()
                self._batches.clear()
                self._actions.clear()

    def _work(self, only_light: bool) -> bool:
        """Returns whether it has done all that there is."""
        interpreter, batches = self._interpreter, self._batches
        while not (only_light and self._has_heavy_work):
            if not batches and (pulled := self._pull()) is not None:
                batches.append((pulled, 0))
            if not (self._actions or batches):
                self._has_heavy_work &= not interpreter.scheduler.is_idle
                if self._idle is not None and interpreter.scheduler.is_idle:
                    self._idle.set()
                return True
            for _ in range(len(self._actions)):  # Not those that they add, or a loop would starve the batches.
                if self._actions:
                    self._actions.popleft()()
            self._has_heavy_work |= bool(batches) and not batches[0][0].is_light
            if batches and not (only_light and self._has_heavy_work):
                self._run(*batches.popleft())
            interpreter.running = None
            finished = self._issued - interpreter.scheduler.parked_weight
            if finished - self._reported >= WINDOW // 4:
                self._reported = finished
                self._surroundings.report_finished(finished)
        return False

    def _run(self, batch: Batch, size_bytes: int) -> None:
        self._started_bytes += size_bytes
        began = time.monotonic()
        self._interpreter.run_batch(batch)
        self._batch_times.add(time.monotonic() - began)
        self._issued = batch.issued


def _stop() -> None:
    raise StoppedError
